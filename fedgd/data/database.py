"""The in-memory DuckDB that files are read through, and Parquet files."""

import glob
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from fedgd.data.cells import Notation
from fedgd.data.table import Column, Table, Words, unreadable
from fedgd.scenario import Data

Database = duckdb.DuckDBPyConnection

_NUMERIC = ("int", "integer", "float", "double", "decimal")


def connect() -> Database:
    """A database that fetches no extension and spills no row to disk."""
    offline = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
    database = duckdb.connect(config={**offline, "temp_directory": ""})
    database.execute("SET enable_progress_bar = false")
    return database


def literal(text: str) -> str:
    # Bound parameters would be simpler, but DuckDB imports pandas to look at them.
    return "'" + text.replace("'", "''") + "'"


def only(path: Path) -> str:
    """The literal that makes DuckDB read this one file, whatever characters its name has."""
    return literal(glob.escape(str(path.absolute())))


def fetch(database: Database, expression: str, rows: str) -> NDArray[Any]:
    return np.asarray(database.execute(f"SELECT {expression} v FROM {rows}").fetchnumpy()["v"])


def fetch_words(database: Database, expression: str, rows: str, notation: Notation) -> Words:
    """A column of text, without making a Python string for every row."""
    text = f"coalesce(({expression})::VARCHAR, '')"
    database.execute(f"CREATE TYPE word AS ENUM (SELECT DISTINCT {text} FROM {rows})")
    codes = fetch(database, f"enum_code({text}::word)", rows)
    words = database.execute("SELECT unnest(enum_range(NULL::word))").fetchall()
    database.execute("DROP TYPE word")
    return Words.indexed(codes, [word for (word,) in words], notation)


def read_parquet(path: Path, data: Data) -> Table:
    notation = Notation(data.decimal or ".", grouped=data.decimal is not None)
    rows = f"read_parquet({only(path)}, hive_partitioning = false)"
    columns: dict[str, Column] = {}
    try:
        with connect() as database:
            relation = database.sql(f"FROM {rows}")
            for i, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
                if name.startswith("__index_level_"):  # a DataFrame's index, saved with it
                    continue
                if kind.id.endswith(_NUMERIC) and name != data.client_column:
                    columns[name] = fetch(database, f"coalesce(#{i}::DOUBLE, 'nan')", rows)
                else:
                    columns[name] = fetch_words(database, f"#{i}", rows, notation)
    except duckdb.Error as error:
        raise unreadable(path, error) from None
    return Table(path.name, columns)
