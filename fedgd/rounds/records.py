"""Flower's records, filled directly. That is private API.

Their constructors check each type again, in a way that takes a tenth of a small round.
"""

from flwr.app import Array, ArrayRecord, RecordDict


def array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    made = object.__new__(Array)
    vars(made).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return made


def arrays(**entries: Array) -> ArrayRecord:
    made = ArrayRecord()
    vars(made)["_data"] = entries
    return made


def content(name: str, record: ArrayRecord) -> RecordDict:
    made = RecordDict()
    vars(made)["_data"] = {name: record}
    return made
