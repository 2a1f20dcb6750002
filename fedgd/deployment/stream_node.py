"""The node's end of the stream: one invitation from Flower, then every message of the run."""

import logging
from queue import SimpleQueue

import grpc
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgd.deployment import frames
from fedgd.rounds.wire import FAILED

log = logging.getLogger(__name__)


def accept_streams(app: ClientApp) -> ClientApp:
    """Let `app` take its messages from a `StreamGrid` too.

    The stream goes to the node config's "server-host", or else to the host in the invitation.
    """

    @app.query(frames.INVITATION.partition(".")[2])
    def serve(invitation: Message, context: Context) -> Message:
        offer = invitation.content.config_records["stream"]
        server = str(context.node_config.get("server-host") or offer["host"])
        address = (
            f"[{server}]:{offer['port']!s}" if ":" in server else f"{server}:{offer['port']!s}"
        )
        try:
            _serve(app, context, address, str(offer["certificate"]), str(offer["token"]))
        except grpc.RpcError as error:
            # No retry here: while the run lasts, the server invites this node again.
            reason = f"its stream to {address} ended: {error.details()}"
            return Message(Error(FAILED, reason), reply_to=invitation)
        return Message(RecordDict(), reply_to=invitation)

    return app


def _serve(app: ClientApp, context: Context, address: str, certificate: str, token: str) -> None:
    options = (
        *frames.KEEPALIVE,
        ("grpc.ssl_target_name_override", frames.CERTIFIED_NAME),
        ("grpc.max_receive_message_length", frames.MAX_FRAME_BYTES),
    )
    credentials = grpc.ssl_channel_credentials(certificate.encode())
    replies: SimpleQueue[bytes | None] = SimpleQueue()
    with grpc.secure_channel(address, credentials, options) as channel:
        stream: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            f"/{frames.SERVICE}/{frames.METHOD}"
        )
        try:
            for frame in stream(iter(replies.get, None), metadata=((frames.TOKEN_HEADER, token),)):
                replies.put(frames.encode(_answer(app, frames.decode(frame), context)))
        finally:
            replies.put(None)


def _answer(app: ClientApp, request: Message, context: Context) -> Message:
    try:
        return app(request, context)
    except Exception as error:
        log.exception("The ClientApp failed")
        # The exception's text may quote the node's data, so it stays here.
        return Message(Error(FAILED, f"it raised {type(error).__name__}"), reply_to=request)
