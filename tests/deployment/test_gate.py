import asyncio

import httpx
import pytest
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER

from fedgd.deployment.gate import MAX_BODY_BYTES, gate


def through_gate(method, path, body=b"", superlink=None):
    """The gate's response, and the requests that reached a stand-in SuperLink."""
    reached = []

    def record(request):
        reached.append(request)
        return httpx.Response(201, content=b"reply", headers={"x-version": "1"})

    async def call():
        behind = httpx.MockTransport(superlink or record)
        app = gate(
            httpx.AsyncClient(transport=behind, base_url="https://superlink.test"), lambda: 2**40
        )
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="https://gate.test") as node:
            return await node.request(method, path, content=body, headers={"signature": "s"})

    return asyncio.run(call()), reached


def push(*addressees):
    messages = [{"metadata": {"dst_node_id": node}} for node in addressees]
    return PushMessagesRequest(messages_list=messages).SerializeToString()


def test_a_node_can_write_to_the_server_alone():
    path = "/v1/fleet/push-messages"
    assert through_gate("POST", path, push(1))[0].status_code == 201
    for body in (push(12), push(1, 12), push(0), b"\xff"):
        response, reached = through_gate("POST", path, body)
        assert (response.status_code, reached) == (403, [])


def test_a_fleet_call_passes_with_its_body_and_headers():
    response, (request,) = through_gate("POST", "/v1/fleet/pull-messages?x=1", b"body")
    assert str(request.url) == "https://superlink.test/v1/fleet/pull-messages"
    assert (request.content, request.headers["signature"]) == (b"body", "s")
    assert (response.status_code, response.content) == (201, b"reply")
    assert response.headers["x-version"] == "1"


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/docs",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/..%2fcontrol%2fstart-run",
        "/v1/fleet/%252e%252e%252fcontrol",
        "/v1/fleet/%2e%2e",
    ],
)
def test_nothing_else_reaches_the_superlink(path):
    response, reached = through_gate("POST", path)
    assert (response.status_code, reached) == (404, [])


def test_an_oversized_body_is_not_passed_on():
    response, reached = through_gate("POST", "/v1/fleet/push-object", bytes(MAX_BODY_BYTES + 1))
    assert (response.status_code, reached) == (413, [])


def test_a_superlink_that_is_down_gets_a_status_that_nodes_retry():
    def down(request):
        raise httpx.ConnectError("refused")

    assert through_gate("POST", "/v1/fleet/get-run", superlink=down)[0].status_code == 502


def test_the_parts_of_one_reply_count_together_and_only_against_the_node_that_signed_them():
    unsigned = push(1, 1)

    def superlink(request):
        return httpx.Response(401 if request.content.startswith((b"forged", unsigned)) else 200)

    behind = httpx.AsyncClient(transport=httpx.MockTransport(superlink), base_url="https://a.test")
    transport = httpx.ASGITransport(gate(behind, lambda: 100))

    async def post(node, call, body):
        async with httpx.AsyncClient(transport=transport, base_url="https://gate.test") as client:
            headers = {FLEET_HTTP_PUBLIC_KEY_HEADER: node}
            return await client.post(f"/v1/fleet/{call}", content=body, headers=headers)

    for node, call, body, status in [
        ("a", "push-messages", bytes(101), 413),
        ("a", "push-object", b"forged" * 15, 401),
        ("a", "push-object", bytes(60), 200),
        ("b", "push-object", bytes(60), 200),
        ("a", "push-messages", unsigned, 401),
        ("a", "push-object", bytes(41), 413),
        ("a", "push-messages", push(1), 200),
        ("a", "push-object", bytes(100), 200),
    ]:
        assert asyncio.run(post(node, call, body)).status_code == status
