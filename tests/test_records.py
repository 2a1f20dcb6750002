"""Records and messages that are filled directly must be what Flower's constructors build."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedgd.rounds import records


def test_direct_records_are_flowers_own():
    fields = ("float32", (1, 3), "raw", np.arange(3, dtype=np.float32).tobytes())
    ours = records.content("name", records.arrays(w=records.array(*fields)))
    theirs = RecordDict({"name": ArrayRecord({"w": Array(*fields)})})
    assert ours == theirs
    assert ours.object_id == theirs.object_id
    for part in (lambda r: r, lambda r: r["name"], lambda r: r["name"]["w"]):
        assert type(part(ours)) is type(part(theirs))
        assert vars(part(ours)) == vars(part(theirs))


def assert_same(ours, theirs):
    """But for the moment at which each was made."""
    assert (type(ours), type(ours.metadata)) == (type(theirs), type(theirs.metadata))
    assert vars(ours) | {"_metadata": None} == vars(theirs) | {"_metadata": None}
    got, want = dict(vars(ours.metadata)), dict(vars(theirs.metadata))
    for name in ("_created_at", "_ttl"):
        assert got.pop(name) == pytest.approx(want.pop(name), abs=5)
    assert got == want


def test_direct_messages_are_flowers_own(monkeypatch):
    for name, value in (("_run_id", 11), ("_node_id", 12), ("_task_id", 13)):
        monkeypatch.setattr(TaskIdentity, name, value)
    content = RecordDict()
    assert_same(records.request(content, 7), Message(content, 7, MessageType.TRAIN))

    asked = Message(content, 7, MessageType.TRAIN, ttl=500, group_id="group", dst_task_id=14)
    records.name(asked, "id")
    assert asked.metadata.message_id == "id"
    asked.metadata.created_at -= 100
    assert_same(records.reply(content, asked), Message(content, reply_to=asked, ttl=400))
