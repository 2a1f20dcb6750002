"""Writes docs/scenario.md from the schema."""

import typing
from pathlib import Path

import tomli_w

from fedgd.scenario.files import all_keys, table_of, words_of

INTRODUCTION = """\
# Scenario reference

Every key of a scenario. Only `data.source`, and a table's `data.target`, are required.
`python docs/make_scenario_page.py` writes this page from the schema.
"""
HEADER = "\n| key | default | meaning |\n|---|---|---|\n"


def page() -> str:
    tables: dict[str, str] = {}
    for key, field in all_keys().items():
        if table_of(field.annotation):
            continue
        table, _, name = key.rpartition(".")
        default: typing.Any = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else ""
        if not field.is_required() and default not in (None, (), {}):
            shown = f"`{' '.join(tomli_w.dumps({'x': default}).split()[2:])}`"
        meaning = " ".join((field.description or "").split()).replace("*", "\\*")
        unnamed = [word for word in words_of(field.annotation) if f'"{word}"' not in meaning]
        if unnamed:
            meaning += (
                " Takes " + ", ".join(f'`"{word}"`' for word in words_of(field.annotation)) + "."
            )
        tables[table] = tables.get(table, HEADER) + f"| `{name}` | {shown} | {meaning} |\n"
    return INTRODUCTION + "".join(
        f"\n## {f'[{table}]' if table else 'Top level'}\n{rows}" for table, rows in tables.items()
    )


if __name__ == "__main__":
    Path(__file__).with_name("scenario.md").write_text(page(), encoding="utf-8")
