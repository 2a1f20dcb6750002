"""Records that are filled directly must be what Flower's constructors build."""

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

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
