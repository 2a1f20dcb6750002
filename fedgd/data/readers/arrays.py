"""Arrays as tables: NPZ files and folders of IDX files."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.cells import fold
from fedgd.data.table import Column, Table, Words, unreadable
from fedgd.errors import InputError
from fedgd.scenario import Data

TARGET = "y"
"""What the target of arrays is called."""
MATRIX_COLUMN = re.compile(r"x\d+")
IDX_LABELS = tuple("0123456789")
"""The labels of MNIST and its kin, which a private run takes unless it lists others."""
_ALIASES = {"x": "x", "images": "x", "y": TARGET, "labels": TARGET}
_PART = re.compile(r"^(train|test)_|_(train|test)$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (ValueError, EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile)


def array_table(
    name: str, arrays: Mapping[str, NDArray[Any]], ignore: Container[str] = ()
) -> Table:
    """A vector is a column; a matrix x is the columns x0, x1, ...; anything deeper is an image."""
    columns: dict[str, Column] = {}
    ignored = [key for key in arrays if key in ignore]  # these need not have an entry for each row
    arrays = {key: array for key, array in arrays.items() if key not in ignore}
    for key, array in arrays.items():
        if array.ndim == 0 or array.dtype.kind not in "biufOUS" + "M" * (array.ndim == 1):
            raise InputError(f"{name}: {key!r} must be numbers or text, with an entry for each row")
        if len(array) != len(first := next(iter(arrays.values()))):
            raise InputError(
                f"{name}: {key!r} has {len(array):,} rows, but"
                f" {next(iter(arrays))!r} has {len(first):,}. Mend it, or put it in data.ignore"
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
    unread = np.broadcast_to(np.nan, len(Table(name, columns)))
    return Table(name, columns | dict.fromkeys(ignored, unread))


def _column(values: NDArray[Any]) -> Column:
    if values.dtype.kind in "biuf":
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    return Words.of((values if values.dtype == object else values.astype(str)).tolist())


def split_tables(name: str, arrays: Mapping[str, NDArray[Any]], data: Data) -> list[Table]:
    """The training rows, and the test rows if the keys say so, as x_test and test_x do."""
    keys = {key: _PART.sub("", key, count=1) for key in arrays}
    usual = {*_ALIASES, *map(fold, data.roles)}
    is_split = any(key != bare and fold(bare) in usual for key, bare in keys.items())
    parts: dict[bool, dict[str, NDArray[Any]]] = {False: {}, True: {}}
    for key, array in arrays.items():
        bare = keys[key] if is_split else key
        part = parts[bare != key and "test" in key.replace(bare, "", 1).lower()]
        column = bare if bare in data.named else _ALIASES.get(fold(bare), bare)
        if column in part:
            raise InputError(f"{name} has two arrays that stand for {column!r}; rename {key!r}")
        part[column] = array
    tables = [array_table(name, parts[False], data.ignore)]
    if parts[True]:
        tables += [replace(array_table(f"{name} (test)", parts[True], data.ignore), is_test=True)]
    return tables


def read_npz(path: Path, data: Data) -> list[Table]:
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
    return split_tables(path.name, arrays, data)


def read_idx_folder(folder: Path, data: Data) -> list[Table]:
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
    return split_tables(folder.name, arrays, data)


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
