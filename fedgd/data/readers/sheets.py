"""Excel and OpenDocument workbooks."""

from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from fedgd.data.cells import notation, spell
from fedgd.data.readers.header import HEAD_ROWS, find_header, names_in
from fedgd.data.table import Column, Table, Words, unreadable
from fedgd.errors import InputError, nearest
from fedgd.scenario import Data


def read_sheet(path: Path, data: Data) -> Table:
    """The sheet that data.sheet names, or the only one that has the scenario's columns."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if data.sheet is not None and data.sheet not in book.sheet_names:
                near = nearest(data.sheet, book.sheet_names)
                raise InputError(f"{path} has no sheet {data.sheet!r}; the nearest is {near!r}")
            merges = path.suffix.lower() != ".ods"
            sheets = {
                name: _cells(book.get_sheet_by_name(name, load_merged_cells=merges), merges)
                for name in ([data.sheet] if data.sheet is not None else book.sheet_names)
            }
    except CalamineError as error:
        raise unreadable(path, error) from None
    heads = {
        name: [[spell(cell) for cell in row] for row in rows[:HEAD_ROWS]]
        for name, rows in sheets.items()
        if rows
    }
    fitting = [name for name, head in heads.items() if any(names_in(row, data) for row in head)]
    if not (candidates := fitting or list(heads)):
        raise InputError(f"{path.name} is empty")
    if len(candidates) > 1:
        raise InputError(f"{path.name} has the sheets {candidates}; choose one with data.sheet")
    head, rows = heads[candidates[0]], sheets[candidates[0]]
    header = find_header(path.name, head, data)
    kept = [i for i in range(header.start, len(rows)) if any(map(spell, rows[i]))]
    marks = notation(data.decimal, "", header.cells(head, data))
    columns: dict[str, Column] = {
        name: Words.of((rows[i][j] for i in kept), marks)
        for j, name in enumerate(header.names)
        if name
    }
    return Table(path.name, columns, lambda row: f"{path.name}, row {kept[row] + 1}", header.notes)


def _cells(sheet: CalamineSheet, merges: bool) -> list[list[Any]]:
    """The sheet's rows. A cell that is merged down a column stands for each of its rows."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if merges else ():
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows
