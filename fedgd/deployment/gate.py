"""The only door to the SuperLink: a reverse proxy that passes the nodes' calls and no others.

Flower serves its Control API, which takes no credentials and runs code on every node, on the same
port as the nodes' Fleet API. So the SuperLink listens on loopback, behind this. A stock proxy
could not hold a reply to the size that the run expects, and Flower brings all that this one needs.
"""

import re
import ssl
from collections import Counter
from collections.abc import Callable

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fedgd.deployment import frames
from fedgd.deployment.folders import ServerFolder

MAX_BODY_BYTES = 16 * 2**20
"""Flower sends arrays in pieces of 5 MiB."""
SMALL_BODY_BYTES = 2**13
"""Enough for any call that carries no arrays."""
NODE_HEADER = "flwr-public-key"
HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "content-encoding"}


def gate(superlink: httpx.AsyncClient, reply_bytes: Callable[[], int]) -> Starlette:
    """A node announces a reply with one call, and uploads its parts with further ones."""
    uploaded = Counter[str]()

    async def forward(request: Request) -> Response:
        call = request.path_params["call"]
        # The path that is passed on is built from plain letters, never taken from the request.
        if not re.fullmatch("[a-z-]+", call):
            return Response(status_code=404)
        node = request.headers.get(NODE_HEADER, "")
        earlier = uploaded[node] if call == "push-object" else 0
        body, room = bytearray(), min(reply_bytes() - earlier, MAX_BODY_BYTES)
        async for piece in request.stream():
            body += piece
            if len(body) > room:
                return Response(status_code=413)
        # Flower would pass a node's message to another node, which would take it for the server's.
        if call == "push-messages" and not frames.is_for_server(bytes(body)):
            return Response(status_code=403)
        headers = [pair for pair in request.headers.raw if pair[0].decode() not in HOP_HEADERS]
        try:
            reply = await superlink.post(f"/v1/fleet/{call}", content=bytes(body), headers=headers)
        except httpx.TransportError:
            return Response(status_code=502)  # which a SuperNode retries
        # Only a success shows that the SuperLink has checked the node's signature.
        if reply.is_success and call in ("push-messages", "push-object"):
            uploaded[node] = uploaded[node] + len(body) if call == "push-object" else 0
        passed = {name: value for name, value in reply.headers.items() if name not in HOP_HEADERS}
        return Response(reply.content, reply.status_code, passed)

    return Starlette(routes=[Route("/v1/fleet/{call}", forward, methods=["POST"])])


def gate_server(
    folder: ServerFolder, superlink_port: int, listen: str, port: int
) -> uvicorn.Server:

    def reply_bytes() -> int:
        told = folder.reply_limit
        return int(told.read_text()) if told.exists() else SMALL_BODY_BYTES

    superlink = httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{superlink_port}",
        verify=ssl.create_default_context(cafile=folder.certificate),
        timeout=60,
        trust_env=False,
    )
    config = uvicorn.Config(
        gate(superlink, reply_bytes),
        host=listen,
        port=port,
        ssl_certfile=folder.certificate,
        ssl_keyfile=folder.key,
        log_level="warning",
        server_header=False,
        date_header=False,
    )
    return uvicorn.Server(config)
