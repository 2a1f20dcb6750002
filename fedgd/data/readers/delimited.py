"""CSV and TSV files.

DuckDB reads the rows, but is told the dialect: left to guess, it takes decimal commas for
separators, and skips rows or reads one column when a line is ragged.
"""

import csv
import gzip
import math
import re
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from fedgd.data.cells import AMBIGUOUS, MISSING, Notation, fold, notation, spell
from fedgd.data.readers.database import Database, connect, fetch, fetch_words, literal, only
from fedgd.data.readers.header import HEAD_ROWS, Header, common_width, find_header, names_in
from fedgd.data.table import Column, Table, unreadable
from fedgd.errors import InputError, count
from fedgd.scenario import Data

_SEPARATORS = "\t;,|"
"""In order of precedence: a comma may be a decimal mark, which a semicolon never is."""
_HEAD_CHARACTERS = 1 << 18
_MIN_HEAD_ROWS = 30
_SPARE_FIELDS = 6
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
    _check_line_ends(path)
    separator, head = _head(path, data)
    header = find_header(path.name, head, data)
    sample = head[header.start :]
    marks = notation(data.decimal, separator, header.cells(head, data))
    read = header.read(data)
    numeric = _likely_numeric({i: fold(header.names[i]) for i in read}, sample, marks, data)
    kept = f"cells WHERE rowid >= {header.start} AND NOT blank"
    with connect() as database:
        while True:
            _load(database, path, separator, header, marks, set(numeric))
            records, ragged, *numbers = fetch(
                database, ["rowid", "ragged", *_fields(numeric)], kept
            )
            # Text further down: read that column as words, which can say what is wrong and where.
            sound = [i for i, v in zip(numeric, numbers, strict=True) if not np.isinf(v).any()]
            if sound == numeric:
                break
            numeric = sound
        _check_quotes(database, path, separator, len(header.names), set(numeric))
        if ragged.any():
            line, row = _record(path, separator, int(records[ragged.argmax()]))
            if len(row) == len(header.names):
                raise InputError(f"{path.name}, row {line} has extra spaces between its fields")
            raise InputError(
                f"{path.name}, row {line} has {count(len(row), 'field')}, but the table has"
                f" {len(header.names)}. Is the file cut off, or a {separator!r} out of place?"
            )
        text = sorted(set(read) - set(numeric))
        words = fetch_words(database, _fields(text), kept, marks)
        found: dict[int, Column] = dict(zip(numeric + text, [*numbers, *words], strict=True))
    notes = header.notes
    # Answers for new rows go by position, so a row that gets none must be mentioned.
    if data.target is None and len(records) and (gaps := int(np.ptp(records)) + 1 - len(records)):
        notes += (f"{path.name}: skipped {count(gaps, 'row')} whose cells are all empty.",)
    unread = np.broadcast_to(np.nan, len(records))  # an ignored column is only looked for
    columns = {name: found.get(i, unread) for i, name in enumerate(header.names) if name}

    def locate(row: int) -> str:
        return f"{path.name}, row {_record(path, separator, int(records[row]))[0]}"

    return Table(path.name, columns, locate, notes)


def _fields(indices: Iterable[int]) -> list[str]:
    return [f"c{i}" for i in indices]


def _likely_numeric(
    names: dict[int, str], sample: list[list[str]], marks: Notation, data: Data
) -> list[int]:
    """The columns that are worth reading as numbers. A wrong guess costs only time."""
    labels = {fold(n) for n in (data.client_column, data.split_column, *data.categories) if n}

    def is_numeric(i: int, name: str) -> bool:
        cells = [row[i] for row in sample if i < len(row)]
        if name == fold(data.target or "") and any(map(_CODE.fullmatch, cells)):
            return False  # labels such as 007 keep their zeros
        return math.inf not in map(marks.value, cells[:_MIN_HEAD_ROWS])

    return [i for i, name in names.items() if name not in labels and is_numeric(i, name)]


def _opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _check_line_ends(path: Path) -> None:
    """After one CR LF, DuckDB takes the character that follows any CR for its LF."""
    with _opener(path)(path, "rb") as file:
        if not file.readline(1 << 20).endswith(b"\r\n"):
            return
        while text := file.read(1 << 24) + file.readline(1 << 24):
            if text.removesuffix(b"\r").count(b"\r") != text.count(b"\r\n"):
                raise InputError(f"{path.name} mixes two kinds of line end; save it again")


def _records(path: Path, separator: str, strict: bool = False) -> Generator[tuple[int, list[str]]]:
    """Each record that DuckDB would count, with the line on which it starts."""
    with _opener(path)(path, "rt", encoding="utf-8-sig", newline="") as file:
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

    def rows(separator: str, most: int) -> list[list[str]]:
        head, size = [], 0
        with closing(_records(path, separator)) as records:
            for _, row in islice(records, most):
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
    """Make the table `cells`, with a row for each record. A number that cannot be read is inf."""
    width = len(header.names)
    last = max(i for i, name in enumerate(header.names) if name)
    # A short row is padded with NULL, an empty cell stays '', and a long row fills a spare field.
    fields = _fields(range(width + _SPARE_FIELDS))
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
        f" c{last} IS NULL OR trim(concat({', '.join(fields[width:])})) <> '' AS ragged,"
        " CASE WHEN c0 BETWEEN '!' AND '~' THEN false"  # the quick answer, for most rows
        f" ELSE trim(concat({', '.join(fields)}), {_BLANK}) = '' END AS blank FROM {reader}"
    )
    try:
        database.execute(f"{select})")
    except duckdb.Error as error:
        if "parallel=false" not in str(error):  # as it asks when a quoted cell has a line break
            raise
        database.execute(f"{select}, parallel = false)")


def _number(field: str, marks: Notation) -> str:
    """`marks.value` for plain numbers. Any other cell is inf here, and so is left to Python."""
    text, lax = field, f"contains({field}, '_') OR prefix({field}, '+-')"  # DuckDB reads 1_2 as 12
    if marks.decimal == ",":
        text = f"replace({field}, ',', '.')"
        unclear = (
            f"{marks.declared} OR regexp_matches({field}, '(^|\\s){AMBIGUOUS.pattern}(\\s|$)')"
        )
        lax += f" OR contains({field}, '.') AND ({unclear})"
    number = f"CASE WHEN NOT ({lax}) THEN try_cast({text} AS DOUBLE) END"
    missing = f"lower(trim({field})) IN ({', '.join(map(literal, MISSING))})"
    otherwise = f"CASE WHEN {field} IS NULL OR {missing} THEN 'nan' ELSE 'inf' END::DOUBLE"
    return f"coalesce({number}, {otherwise}) AS {field}"


def _check_quotes(
    database: Database, path: Path, separator: str, width: int, numeric: set[int]
) -> None:
    """An open quotation mark swallows the rows below it, so line breaks in cells are checked."""
    text = set(range(width)) - numeric
    breaks = " OR ".join(f"contains(concat({', '.join(_fields(text))}), chr({c}))" for c in b"\r\n")
    if text and fetch(database, ["1"], f"cells WHERE {breaks} LIMIT 1")[0].size:
        for line, row in _records(path, separator, strict=True):
            # The line on which a stray mark closes has the rest of its row outside the cell.
            for field, cell in enumerate(row):
                first, *others = cell.splitlines() or [""]
                counts = [first.count(separator), *(part.count(separator) for part in others)]
                if others and counts == [
                    width - 1 - field,
                    *[width - 1] * (len(others) - 1),
                    field,
                ]:
                    raise InputError(
                        f"{path.name}, row {line}: a quotation mark swallows the next"
                        f" {count(len(others), 'row')}. Delete it, or double it in a quoted cell"
                    )
