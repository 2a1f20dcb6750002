"""The only door to the SuperLink: a reverse proxy that passes the nodes' calls and no others.

Flower serves its Control API, which takes no credentials and runs code on every node, on the same
port as the nodes' Fleet API. So the SuperLink listens on loopback, behind this.
"""

import re
import ssl
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

MAX_BODY_BYTES = 16 * 2**20
"""Flower sends arrays in pieces of 5 MiB."""
HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "content-encoding"}


def gate(superlink: httpx.AsyncClient) -> Starlette:
    async def forward(request: Request) -> Response:
        call = request.path_params["call"]
        # The path that is passed on is built from plain letters, never taken from the request.
        if not re.fullmatch("[a-z-]+", call):
            return Response(status_code=404)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                return Response(status_code=413)
        headers = [pair for pair in request.headers.raw if pair[0].decode() not in HOP_HEADERS]
        try:
            reply = await superlink.post(f"/v1/fleet/{call}", content=bytes(body), headers=headers)
        except httpx.TransportError:
            return Response(status_code=502)  # which a SuperNode retries
        passed = {name: value for name, value in reply.headers.items() if name not in HOP_HEADERS}
        return Response(reply.content, reply.status_code, passed)

    return Starlette(routes=[Route("/v1/fleet/{call}", forward, methods=["POST"])])


def gate_server(
    superlink_port: int, listen: str, port: int, certificate: Path, key: Path
) -> uvicorn.Server:
    superlink = httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{superlink_port}",
        verify=ssl.create_default_context(cafile=certificate),
        timeout=60,
        trust_env=False,
    )
    config = uvicorn.Config(
        gate(superlink),
        host=listen,
        port=port,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        server_header=False,
        date_header=False,
    )
    return uvicorn.Server(config)
