"""Flower's protobuf, and what both ends of the stream agree on. A frame is one Flower Message.

Flower does not list the functions imported here as public, so no other module uses them.
"""

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import Message as Frame
from flwr.supercore import telemetry
from google.protobuf.message import DecodeError

from fedgd.errors import FedgdError

SERVICE, METHOD = "fedgd.Stream", "Serve"
INVITATION = "query.stream"
"""The type of the Flower message that tells a node how to open its stream."""
CERTIFIED_NAME = "stream.fedgd.invalid"
"""The name in the stream's certificate, which comes with the invitation and suits any address."""
TOKEN_HEADER = "fedgd-token"
MAX_NODES = 1000
MAX_FRAME_BYTES = 2**31 - 1

KEEPALIVE = (
    # A frozen or cut-off peer is noticed within 20 s, even while nothing is being sent.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)


class FrameError(FedgdError):
    """The bytes are not a Flower Message."""


def encode(message: Message) -> bytes:
    return bytes(message_to_proto(message).SerializeToString())


def decode(frame: bytes) -> Message:
    try:
        return message_from_proto(Frame.FromString(frame))
    except Exception as error:  # Flower's records raise all kinds on bad fields
        raise FrameError("it is not a Flower message") from error


def is_for_server(push: bytes) -> bool:
    """Whether the body of a node's push-messages call has messages for no one else."""
    try:
        pushed = PushMessagesRequest.FromString(push).messages_list
    except DecodeError:
        return False
    return all(each.metadata.dst_node_id == SUPERLINK_NODE_ID for each in pushed)


def message(metadata: Metadata, payload: RecordDict | Error) -> Message:
    if isinstance(payload, Error):
        return make_message(metadata, error=payload)
    return make_message(metadata, content=payload)


def stop_telemetry() -> None:
    """Flower reads its switch from the environment on import, which has happened by now."""
    telemetry.FLWR_TELEMETRY_ENABLED = "0"
