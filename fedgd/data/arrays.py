"""Arrays as tables: NPZ files and folders of IDX files."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.table import Column, Table, Words, unreadable
from fedgd.errors import InputError

TARGET = "y"
"""What the target of arrays is called."""
IDX_LABELS = tuple("0123456789")
"""The labels of MNIST and its kin, which a private run takes unless it lists others."""
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile)


def array_table(name: str, arrays: Mapping[str, NDArray[Any]]) -> Table:
    """A vector is a column; a matrix x is the columns x0, x1, ...; anything deeper is an image."""
    columns: dict[str, Column] = {}
    for key, array in arrays.items():
        if array.ndim == 0 or array.dtype.kind not in "biufOUS" + "M" * (array.ndim == 1):
            raise InputError(f"{name}: {key!r} must be numbers or text, with an entry for each row")
        if len(array) != len(first := next(iter(arrays.values()))):
            raise InputError(
                f"{name}: {key!r} has {len(array):,} rows, but"
                f" {next(iter(arrays))!r} has {len(first):,}"
            )
        if array.ndim == 2 and key == TARGET and array.shape[1] > 1:
            raise InputError(
                f"{name}: {key!r} has the shape {array.shape}, but a row has one target."
                " Give class indices, not one-hot rows"
            )
        if array.ndim > 2:
            if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
                raise InputError(f"{name}: {key!r} has the shape {array.shape}, and no numbers")
            columns[key] = array
        elif array.ndim == 2 and key != TARGET:
            columns.update({f"{key}{j}": _column(values) for j, values in enumerate(array.T)})
        else:
            columns[key] = _column(array.reshape(-1))
    return Table(name, columns)


def _column(values: NDArray[Any]) -> Column:
    if values.dtype.kind in "biuf":
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    return Words.of((values if values.dtype == object else values.astype(str)).tolist())


def split_tables(name: str, arrays: Mapping[str, NDArray[Any]]) -> tuple[Table, Table | None]:
    """The training rows, and the test rows if the keys say so, as x_test and test_x do."""
    parts: dict[bool, dict[str, NDArray[Any]]] = {False: {}, True: {}}
    for key, array in arrays.items():
        words = key.split("_")
        bare = "_".join(word for word in words if word not in ("train", "test"))
        if bare.lower() in ("x", "images", "y", "labels"):
            parts["test" in words]["x" if bare.lower() in ("x", "images") else TARGET] = array
        elif bare in ("client", "clients"):
            parts["test" in words][bare] = array
        else:
            parts[False][key] = array
    test = array_table(f"{name} (test)", parts[True]) if parts[True] else None
    return array_table(name, parts[False]), test


def read_npz(path: Path) -> tuple[Table, Table | None]:
    if not zipfile.is_zipfile(path):
        raise unreadable(path, ValueError("it is not a whole NPZ file"))
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {key: np.asarray(file[key]) for key in file.files}
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and reading them could run code."
                " Save its text with array.astype(str)"
            ) from None
        raise unreadable(path, error) from None
    return split_tables(path.name, arrays)


def read_idx_folder(folder: Path) -> tuple[Table, Table | None]:
    """Files named as MNIST's are: train-images-idx3-ubyte, t10k-labels-idx1-ubyte.gz and so on."""
    arrays = {}
    for part, marks in (("train", ("train",)), ("test", ("t10k", "test"))):
        for kind in ("images", "labels"):
            found = {
                file.name.removesuffix(".gz"): file
                for mark in marks
                for file in sorted(folder.glob(f"*{mark}-{kind}[-.]idx*"), reverse=True)
                if file.is_file()
            }
            if len(found) > 1:
                raise InputError(f"{folder} has several sets of {part} {kind}: {sorted(found)}")
            if found:
                arrays[f"{part}_{kind}"] = _read_idx(*found.values())
    if not {"train_images", "train_labels"} <= arrays.keys():
        raise InputError(
            f"{folder} is a folder without train-images-idx3-ubyte and train-labels-idx1-ubyte."
            f" For one client a file, give a pattern such as {folder.name}/*.csv"
        )
    return split_tables(folder.name, arrays)


def _read_idx(path: Path) -> NDArray[Any]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        zero, _, kind, dimensions = content[:4]
        if zero or kind not in _IDX_TYPES:
            raise ValueError("it is not an IDX file")
        shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
        values = np.frombuffer(content, _IDX_TYPES[kind], math.prod(shape), 4 + 4 * dimensions)
    except (*_DAMAGE, OverflowError) as error:
        raise unreadable(path, error) from None
    return values.reshape(shape)
