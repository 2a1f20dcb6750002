"""Flower's records and messages, filled directly. That is private API.

Their constructors check each type again, in a way that takes a fifth of a small round.
"""

import time

from flwr.app import Array, ArrayRecord, Message, MessageType, Metadata, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.supercore.task_identity import TaskIdentity

_NO_ARRAYS, _NO_RECORDS = vars(ArrayRecord()), vars(RecordDict())


def _filled[Made](kind: type[Made], fields: dict[str, object]) -> Made:
    made = object.__new__(kind)
    object.__setattr__(made, "__dict__", fields)
    return made


def array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    return _filled(Array, {"dtype": dtype, "shape": shape, "stype": stype, "data": data})


def arrays(**entries: Array) -> ArrayRecord:
    return _filled(ArrayRecord, _NO_ARRAYS | {"_data": entries})


def content(name: str, record: ArrayRecord) -> RecordDict:
    return _filled(RecordDict, _NO_RECORDS | {"_data": {name: record}})


def request(content: RecordDict, node: int) -> Message:
    """Message(content, node, MessageType.TRAIN)"""
    metadata: dict[str, object] = {
        "_run_id": TaskIdentity.run_id,
        "_message_id": "",
        "_src_node_id": TaskIdentity.node_id,
        "_dst_node_id": node,
        "_src_task_id": TaskIdentity.task_id,
        "_dst_task_id": None,
        "_reply_to_message_id": "",
        "_group_id": "",
        "_created_at": time.time(),
        "_ttl": DEFAULT_TTL,
        "_message_type": MessageType.TRAIN,
    }
    return _unsent(content, metadata)


def reply(content: RecordDict, to: Message) -> Message:
    """Message(content, reply_to=to), but it expires with `to`: Flower would keep a late one."""
    asked, now = vars(to.metadata), time.time()
    metadata = asked | {
        "_message_id": "",
        "_src_node_id": asked["_dst_node_id"],
        "_dst_node_id": asked["_src_node_id"],
        "_src_task_id": asked["_dst_task_id"],
        "_dst_task_id": asked["_src_task_id"],
        "_reply_to_message_id": asked["_message_id"],
        "_created_at": now,
        "_ttl": asked["_created_at"] + asked["_ttl"] - now,
    }
    return _unsent(content, metadata)


def name(message: Message, id: str) -> None:
    """As a Grid does when it takes a message."""
    vars(message.metadata)["_message_id"] = id


def _unsent(content: RecordDict, fields: dict[str, object]) -> Message:
    metadata = _filled(Metadata, fields)
    return _filled(Message, {"_metadata": metadata, "_content": content, "_error": None})
