"""What server and nodes say to each other, as Flower records."""

from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from fedgd.randomness import Ints
from fedgd.rounds import records

RAW = "raw"
"""Bare bytes: Flower's own NumPy format would take a third of a small round."""
DTYPES: dict[np.dtype[Any], str] = {
    np.dtype(name): name for name in ("float32", "float64", "int64")
}
ROUND = "round "
"""With its number, the name of a round's arrays. A second record would cost as much as theirs.

Metadata will not do: a Grid writes a reply's from the request, whatever the node has answered.
"""

FAILED, UNAVAILABLE = 2, 5
"""Flower's error codes for a ClientApp that raised, and for a node that cannot be reached."""
REFUSED = 100
"""The error code of a node whose terms or ledger do not allow the run."""


def printable(reason: str | None) -> str:
    """A node's own words, made short, and safe for a terminal."""
    return "".join(c if c.isprintable() else " " for c in (reason or "")[:500])


def reply_bytes(numbers: int) -> int:
    """The most that an honest reply of this many numbers takes."""
    return 8 * numbers + 4096


def pack(values: NDArray[Any]) -> Array:
    return records.array(DTYPES[values.dtype], values.shape, RAW, values.tobytes())


def unpack(array: Array) -> NDArray[Any]:
    """Read-only. Raises ValueError if the array is not what it says."""
    if array.stype != RAW or array.dtype not in DTYPES.values():
        raise ValueError(f"an array of type {array.stype} {array.dtype}")
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)


def train_request(round: int, iterate: ArrayRecord, members: Ints | None) -> RecordDict:
    if members is not None:
        iterate = records.arrays(w=iterate["w"], members=pack(members))
    return records.content(f"{ROUND}{round}", iterate)


def read_train_request(message: Message) -> tuple[int, NDArray[Any], Ints | None]:
    round, arrays = _of_round(message)
    return round, arrays["w"], arrays.get("members")


def train_reply(round: int, total: NDArray[Any]) -> RecordDict:
    return records.content(f"{ROUND}{round}", records.arrays(sum=pack(total)))


def read_train_reply(message: Message) -> tuple[int, NDArray[Any]]:
    round, arrays = _of_round(message)
    return round, arrays["sum"]


def hosting_reply(clients: range) -> RecordDict:
    return RecordDict({"config": ConfigRecord({"first": clients.start, "stop": clients.stop})})


def read_hosting_reply(message: Message) -> range:
    return range(_whole(message, "first"), _whole(message, "stop"))


def _of_round(message: Message) -> tuple[int, dict[str, NDArray[Any]]]:
    for key, found in message.content.items():
        if key.startswith(ROUND):
            arrays = _record(key, found, ArrayRecord).items()
            return int(key.removeprefix(ROUND)), {name: unpack(array) for name, array in arrays}
    raise KeyError(ROUND)


def _record(key: str, found: object, kind: type) -> Any:
    if not isinstance(found, kind):
        raise ValueError(f"{key} is not an {kind.__name__}")
    return found


def _whole(message: Message, key: str) -> int:
    value = _record("config", message.content["config"], ConfigRecord)[key]
    if not isinstance(value, int):
        raise ValueError(f"{key} is not a whole number")
    return value
