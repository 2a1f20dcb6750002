"""Reading rows to predict for: a run's columns, with or without its target."""

from dataclasses import replace

from fedgd.data.cells import listing
from fedgd.data.coding import Category, Coding, Image
from fedgd.data.readers import read_tables
from fedgd.data.readers.arrays import MATRIX_COLUMN
from fedgd.data.readers.header import POSITION, WidthError
from fedgd.data.table import Table, stack
from fedgd.errors import InputError, count
from fedgd.scenario import Data


def read_new_rows(data: Data, coding: Coding) -> Table:
    """The features of data.source, and any of the run's other columns that say which row it is."""
    features = [feature.name for feature in coding.features]
    marks = [name for name in (*data.ignore, *coding.left_out, data.client_column) if name]
    texts = [*marks, *(f.name for f in coding.features if isinstance(f, Category))]
    columns = data.columns
    positions = [POSITION.fullmatch(name) for name in (*features, *marks, *data.roles)]
    if columns is None and all(positions):
        width = max(int(position[1]) for position in positions if position)
        columns = tuple(f"column{i + 1}" for i in range(width))
    # Readers know a header by the columns that a scenario names, and read categories as text.
    layout = {
        "ranges": {name: (0.0, 0.0) for name in features if name not in texts},
        "categories": dict.fromkeys(texts, ()),
        "columns": columns,
        **dict.fromkeys(("target", "client_column", "split_column")),
        "ignore": (),
    }
    reading = data.model_copy(update=layout)
    notes: tuple[str, ...] = ()
    try:
        parts = read_tables(data.source, reading, "the new table")
    except WidthError:
        unlabelled = tuple(name for name in columns or () if name != coding.target.name)
        reading = reading.model_copy(update={"columns": unlabelled})
        notes = (
            f"With no header and one column fewer, the rows are read as {listing(unlabelled)}.",
        )
        parts = read_tables(data.source, reading, "the new table")
    known = {*features, *marks, *data.roles}
    for part in parts:
        # A matrix's columns are named by position, so one more would shift them all.
        extra = [n for n in part.columns if MATRIX_COLUMN.fullmatch(n) and n not in known]
        if extra and "x0" in known:
            raise InputError(f"the new rows have {count(len(extra), 'more column')} than the run's")
        for image in (f for f in coding.features if isinstance(f, Image) and f.range == (0, 255)):
            pixels = image.read(part)
            if pixels.dtype.kind == "f" and 0 < pixels.max() <= 1:
                raise InputError("the run's images went from 0 to 255, and these from 0 to 1")
    shared = [name for name in marks if all(name in part.columns for part in parts)]
    table = stack([part.keeping((*shared, *features)) for part in parts], "the new table")
    return replace(table, notes=table.notes + notes)
