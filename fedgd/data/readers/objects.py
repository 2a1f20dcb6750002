"""Python objects as tables: DataFrames, arrays, torch Datasets and Flower Datasets."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.cells import spell
from fedgd.data.readers.arrays import TARGET, array_table, split_tables
from fedgd.data.table import Column, Table, Words
from fedgd.errors import InputError
from fedgd.scenario import Data

_FORMS = (
    "a path, a DataFrame, a pair (x, y), a dict of arrays, a torch Dataset of (x, y) pairs,"
    " a list or dict of these with one for each client, or a Flower Datasets partitioner"
)


def _is(value: object, module: str, name: str) -> bool:
    """isinstance, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return not value or np.isscalar(value[0]) or isinstance(value[0], list)
    return hasattr(value, "__array__") and not hasattr(value, "columns")


def _is_pair(value: Any) -> bool:
    """Whether this is (x, y), and not two clients or two rows of numbers."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        return False
    if _is(value[1], "pandas", "DataFrame"):
        return bool(value[1].shape[1] == 1)
    if not _is_array(value[1]):
        return False
    return isinstance(value, tuple) or not _is_array(value)


def clients_of(value: Any) -> dict[str, Any] | None:
    """Each client's own rows, if `value` holds clients and not rows."""
    if _is(value, "flwr_datasets", "FederatedDataset"):
        if len(partitioners := value.partitioners) > 1 and "train" not in partitioners:
            raise InputError(f"pass one of the FederatedDataset's partitioners: {[*partitioners]}")
        value = partitioners.get("train", next(iter(partitioners.values())))
    if _is(value, "flwr_datasets.partitioner", "Partitioner"):
        if not value.is_dataset_assigned():
            raise InputError("the partitioner has no rows: set partitioner.dataset first")
        return {f"client-{i}": value.load_partition(i) for i in range(value.num_partitions)}
    if isinstance(value, Mapping) and not any(map(_is_array, value.values())):
        return {spell(name): rows for name, rows in value.items()}
    if isinstance(value, tuple | list) and not _is_pair(value) and not _is_array(value):
        return {f"client-{i}": rows for i, rows in enumerate(value)}
    return None


def read_object(name: str, value: Any, data: Data) -> list[Table]:
    """The rows of one object, and its test rows if it marks some."""
    if _is(value, "datasets", "Dataset"):
        return [array_table(name, _hub_arrays(name, value), data.ignore)]
    if _is(value, "torch.utils.data", "Dataset"):
        value = _dataset_pair(name, value)
    elif hasattr(value, "to_pandas") and not _is_array(value):  # Polars and Arrow
        value = value.to_pandas()
    if _is(value, "pandas", "DataFrame"):
        return [_frame_table(name, value)]
    if isinstance(value, Mapping):
        return split_tables(name, {spell(key): _array(name, v) for key, v in value.items()}, data)
    if _is_pair(value):
        x, y = value[0], _array(name, value[1])
        if not _is(x, "pandas", "DataFrame"):
            return [array_table(name, {"x": _array(name, x), TARGET: y})]
        if y.shape not in ((len(x),), (len(x), 1)) or TARGET in x.columns:
            raise InputError(f"{name}: y must have one value for each row, and x no column 'y'")
        return [_frame_table(name, x.assign(**{TARGET: y.reshape(-1)}))]
    if _is_array(value):
        return [array_table(name, {"x": _array(name, value)})]
    raise InputError(f"{name} has the type {type(value).__name__}; it must be {_FORMS}")


def _array(name: str, value: Any) -> NDArray[Any]:
    if _is(value, "torch", "Tensor"):
        value = value.detach().cpu()
        return np.asarray((value.float() if value.dtype.itemsize == 2 else value).numpy())
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        return np.asarray(value.toarray())
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"{name}: the rows do not all have the same shape") from None


def _frame_table(name: str, frame: Any) -> Table:
    columns: dict[str, Column] = {}
    for label, series in frame.items():
        if (key := spell(label)) in columns:
            raise InputError(f"{name} has two columns called {key!r}; rename one")
        if series.dtype.kind in "iuf":
            complete = series.dtype.kind != "f" and not series.hasnans
            columns[key] = (
                series.to_numpy() if complete else series.to_numpy(float, na_value=np.nan)
            )
            continue
        try:
            codes, cells = series.factorize()
        except TypeError:
            raise InputError(f"{name}: the column {key!r} must hold one value a row") from None
        # factorize marks a missing value with −1, which becomes the word "".
        columns[key] = Words.indexed(codes + 1, ["", *cells.tolist()])
    return Table(name, columns)


def _dataset_pair(name: str, dataset: Any) -> tuple[Any, ...]:
    if type(dataset).__name__ == "TensorDataset" and len(dataset.tensors) == 2:
        return tuple(dataset.tensors)
    streamed = _is(dataset, "torch.utils.data", "IterableDataset")
    if not (streamed or hasattr(dataset, "__len__")):
        raise InputError(f"{name}: a Dataset needs __len__, unless it is an IterableDataset")
    items = list(dataset) if streamed else [dataset[i] for i in range(len(dataset))]
    if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        raise InputError(f"{name}: each item of a Dataset must be a pair (x, y)")
    return tuple(_array(name, [_array(name, item[part]) for item in items]) for part in (0, 1))


def _hub_arrays(name: str, dataset: Any) -> dict[str, NDArray[Any]]:
    """The columns of a Hugging Face Dataset, which is what Flower's partitioners return."""
    columns = dataset.with_format(None)[:]
    arrays = {}
    for key, cells in columns.items():
        if names := getattr(dataset.features[key], "names", None):
            cells = [names[i] if i is not None and i >= 0 else "" for i in cells]
        arrays[key] = _array(name, cells)
    return arrays
