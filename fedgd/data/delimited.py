"""CSV and TSV files.

DuckDB reads the rows, but is told the dialect: left to guess, it takes decimal commas for
separators, and skips rows or reads one column when a line is ragged.
"""

import csv
import gzip
import math
import re
import zlib
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np

from fedgd.data.cells import MISSING, Notation, fold, notation, spell
from fedgd.data.database import Database, connect, fetch, fetch_words, literal, only
from fedgd.data.header import HEAD_ROWS, Header, common_width, find_header, names_in
from fedgd.data.table import Column, Table, unreadable
from fedgd.errors import InputError
from fedgd.scenario import Data

_SEPARATORS = "\t;,|"
"""In order of precedence: a comma may be a decimal mark, which a semicolon never is."""
_HEAD_CHARACTERS = 1 << 18
_MIN_HEAD_ROWS = 30
_CODE = re.compile(r"0\d+")
_BLANK = literal(" \t\N{NO-BREAK SPACE}")


def read_delimited(path: Path, data: Data) -> Table:
    try:
        return _read(path, data)
    except UnicodeDecodeError:
        raise _not_utf8(path) from None
    except (duckdb.Error, csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise (_not_utf8(path) if "utf-8" in str(error) else unreadable(path, error)) from None


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, Excel or Parquet")


def _read(path: Path, data: Data) -> Table:
    separator, head = _head(path, data)
    header = find_header(path.name, head, data)
    sample = head[header.start :]
    marks = notation(data.decimal, separator, (cell for row in sample for cell in row))
    ignored = {fold(name) for name in data.ignore}
    labels = (data.client_column, data.split_column, *data.categories)
    text = ignored | {fold(name) for name in labels if name}
    numeric = {
        i
        for i, name in enumerate(header.names)
        if name
        and fold(name) not in text
        and all(marks.value(row[i]) != math.inf for row in sample[:_MIN_HEAD_ROWS] if i < len(row))
    }
    numeric -= {  # labels such as 007 keep their zeros
        i
        for i, name in enumerate(header.names)
        if fold(name) == fold(data.target or "")
        and any(i < len(row) and _CODE.fullmatch(row[i]) for row in sample)
    }
    with connect() as database:
        while True:
            _load(database, path, separator, header, marks, numeric)
            numbers = {i: fetch(database, f"c{i}", "kept") for i in numeric}
            # Text further down: read that column as words, which can say what is wrong and where.
            if not (mixed := {i for i, values in numbers.items() if np.isinf(values).any()}):
                break
            numeric -= mixed
        records = fetch(database, "record", "kept")
        _check_quotes(database, path, separator, set(range(len(header.names))) - numeric)
        if (ragged := fetch(database, "record", "kept WHERE ragged LIMIT 1")).size:
            line, row = _record(path, separator, int(ragged[0]))
            raise InputError(
                f"{path.name}, row {line} has {len(row)} field(s), but the table has"
                f" {len(header.names)}. Is the file cut off, or a {separator!r} out of place?"
            )
        columns: dict[str, Column] = {
            name: numbers[i] if i in numeric else fetch_words(database, f"c{i}", "kept", marks)
            for i, name in enumerate(header.names)
            if name and fold(name) not in ignored
        }
    for name in header.names:  # an ignored column is only looked for
        if fold(name) in ignored:
            columns[name] = np.broadcast_to(np.nan, len(records))

    def locate(row: int) -> str:
        return f"{path.name}, row {_record(path, separator, int(records[row]))[0]}"

    return Table(path.name, columns, locate, header.notes)


def _records(path: Path, separator: str, strict: bool = False) -> Generator[tuple[int, list[str]]]:
    """Each record that DuckDB would count, with the line on which it starts."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                if row:
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path.name}, row {line}: a quotation mark is not closed properly ({error})"
            ) from None


def _record(path: Path, separator: str, index: int) -> tuple[int, list[str]]:
    return next(islice(_records(path, separator), index, None), (index + 1, []))


def _head(path: Path, data: Data) -> tuple[str, list[list[str]]]:
    """The separator under which the first rows name the scenario's columns, and those rows."""

    def rows(separator: str, count: int) -> list[list[str]]:
        head, size = [], 0
        with closing(_records(path, separator)) as records:
            for _, row in islice(records, count):
                head.append([spell(cell) for cell in row])
                size += len(row) + sum(map(len, row))
                if size > _HEAD_CHARACTERS and len(head) >= _MIN_HEAD_ROWS:
                    break
        return head

    def fit(separator: str) -> tuple[int, bool]:
        head = rows(separator, _MIN_HEAD_ROWS)
        named = max((names_in(row, data) for row in head if len(row) > 1), default=0)
        return named, any(map(any, head)) and common_width(head) > 1

    separator = data.separator or max(_SEPARATORS, key=fit)
    return separator, rows(separator, HEAD_ROWS)


def _load(
    database: Database,
    path: Path,
    separator: str,
    header: Header,
    marks: Notation,
    numeric: set[int],
) -> None:
    """Make the view `kept` of the rows that are not blank. A number that cannot be read is inf."""
    width = len(header.names)
    last = max(i for i, name in enumerate(header.names) if name)
    # A short row is padded with NULL, an empty cell stays '', and a long row fills the spare field.
    fields = [f"c{i}" for i in range(width + 1)]
    reader = (
        f"read_csv({only(path)}, auto_detect = false, header = false, delim = {literal(separator)},"
        " quote = '\"', escape = '\"', comment = '', strict_mode = false, null_padding = true,"
        " nullstr = chr(1), hive_partitioning = false,"
        f" compression = '{'gzip' if path.suffix.lower() == '.gz' else 'none'}',"
        f" columns = {dict.fromkeys(fields, 'VARCHAR')}"
    )
    values = [_number(f, marks) if i in numeric else f for i, f in enumerate(fields[:width])]
    select = (
        f"CREATE OR REPLACE TABLE cells AS SELECT {', '.join(values)},"
        f" c{last} IS NULL OR coalesce(trim(c{width}), '') <> '' AS ragged,"
        f" CASE WHEN trim(c0, {_BLANK}) <> '' THEN false"
        f" ELSE trim(concat({', '.join(fields)}), {_BLANK}) = '' END AS blank FROM {reader}"
    )
    try:
        database.execute(f"{select})")
    except duckdb.Error as error:
        if "parallel=false" not in str(error):  # as it asks when a quoted cell has a line break
            raise
        database.execute(f"{select}, parallel = false)")
    database.execute(
        "CREATE OR REPLACE VIEW kept AS SELECT rowid AS record, * FROM cells"
        f" WHERE rowid >= {header.start} AND NOT blank"
    )


def _number(field: str, marks: Notation) -> str:
    text = f"replace(replace({field}, '.', 'x'), ',', '.')" if marks.decimal == "," else field
    missing = f"lower(trim({field})) IN ({', '.join(map(literal, MISSING))})"
    otherwise = f"CASE WHEN {field} IS NULL OR {missing} THEN 'nan' ELSE 'inf' END::DOUBLE"
    return f"coalesce(try_cast({text} AS DOUBLE), {otherwise}) AS {field}"


def _check_quotes(database: Database, path: Path, separator: str, text: set[int]) -> None:
    """An open quotation mark swallows the rows below it, so line breaks in cells are checked."""
    breaks = " OR ".join(f"contains(c{i}, chr(10)) OR contains(c{i}, chr(13))" for i in text)
    if breaks and fetch(database, "1", f"cells WHERE {breaks} LIMIT 1").size:
        for _ in _records(path, separator, strict=True):
            pass
