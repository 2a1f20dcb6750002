"""The in-memory DuckDB that files are read through, and Parquet files."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from fedgd.data.cells import Notation, notation
from fedgd.data.table import Column, Table, Words, unreadable
from fedgd.scenario import Data

Database = duckdb.DuckDBPyConnection

_NUMERIC = ("int", "integer", "float", "double", "decimal")


def connect() -> Database:
    """A database that fetches no extension and spills no row to disk."""
    offline = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
    database = duckdb.connect(config={**offline, "temp_directory": ""})
    database.execute("SET enable_progress_bar = false")
    # The queries are plain scans, and optimising one over thousands of columns takes minutes.
    database.execute("PRAGMA disable_optimizer")
    return database


def literal(text: str) -> str:
    # Bound parameters would be simpler, but DuckDB imports pandas to look at them.
    return "'" + text.replace("'", "''") + "'"


def only(path: Path) -> str:
    """The literal that makes DuckDB read this one file, whatever characters its name has."""
    return literal(glob.escape(str(path.absolute())))


def fetch(database: Database, expressions: Sequence[str], rows: str) -> list[NDArray[Any]]:
    if not expressions:
        return []
    select = ", ".join(f"{expression} AS v{i}" for i, expression in enumerate(expressions))
    return [
        *map(np.asarray, database.execute(f"SELECT {select} FROM {rows}").fetchnumpy().values())
    ]


def fetch_words(
    database: Database, fields: Sequence[str], rows: str, marks: Notation
) -> Iterator[Words]:
    """Columns of text, without making a Python string for every cell."""
    if not fields:
        return
    texts = [f"coalesce({field}::VARCHAR, '')" for field in fields]
    cells = f"SELECT unnest([{', '.join(texts)}]) AS cell FROM {rows}"
    database.execute(f"CREATE TYPE word AS ENUM (SELECT DISTINCT cell FROM ({cells}))")
    words = database.execute("SELECT unnest(enum_range(NULL::word))").fetchall()
    for codes in fetch(database, [f"enum_code({text}::word)" for text in texts], rows):
        used = np.unique(codes)
        yield Words.indexed(used.searchsorted(codes), [words[i][0] for i in used.tolist()], marks)


def read_parquet(path: Path, data: Data) -> Table:
    marks, labels = (
        notation(data.decimal, "", ()),
        (data.client_column, *data.ignore, *data.categories),
    )
    rows = f"read_parquet({only(path)}, hive_partitioning = false)"
    try:
        with connect() as database:
            relation = database.sql(f"FROM {rows}")
            fields = {
                name: (f"#{i + 1}", kind.id.endswith(_NUMERIC) and name not in labels)
                for i, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True))
                if not name.startswith("__index_level_")  # a DataFrame's index, saved with it
            }
            doubles = [f"coalesce({f}::DOUBLE, 'nan')" for f, numeric in fields.values() if numeric]
            numbers = iter(fetch(database, doubles, rows))
            texts = [field for field, numeric in fields.values() if not numeric]
            words = fetch_words(database, texts, rows, marks)
            columns: dict[str, Column] = {
                name: next(numbers) if numeric else next(words)
                for name, (_, numeric) in fields.items()
            }
    except duckdb.Error as error:
        raise unreadable(path, error) from None
    return Table(path.name, columns)
