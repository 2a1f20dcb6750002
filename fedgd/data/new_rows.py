"""Reading rows to predict for: a run's columns, with or without its target."""

from dataclasses import replace

from fedgd.data.coding import Category, Coding
from fedgd.data.header import POSITION, WidthError
from fedgd.data.sources import read_parts
from fedgd.data.table import Table, stack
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
    try:
        parts = read_parts(data.source, reading, "the new rows")
    except WidthError:
        unlabelled = tuple(name for name in columns or () if name != coding.target.name)
        reading = reading.model_copy(update={"columns": unlabelled})
        parts = read_parts(data.source, reading, "the new rows")
    shared = [name for name in marks if all(name in part.table.columns for part in parts)]
    tables = [
        replace(
            part.table, columns={name: part.table.column(name) for name in (*shared, *features)}
        )
        for part in parts
    ]
    return stack(tables, "the new rows")
