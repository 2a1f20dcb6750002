"""`fedgd init`: a commented scenario file for one's own data."""

import glob
import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedgd.data.draft import Draft, draft
from fedgd.errors import InputError
from fedgd.scenario import Scenario
from fedgd.scenario.data import plain
from fedgd.scenario.files import load_scenario
from fedgd.scenario.section import Section

_WIDTH = 100
_DRAFTED = (
    "The ranges and categories below were read off the rows, so a private run would leak them and"
    " is refused. Once each is what you would state without the rows, set this to false."
)
_PRIVACY = """
# For differential privacy, uncomment this table and confirm the ranges: see `drafted` above.
# [privacy]
# epsilon = 1.0
# unit = "record"  # or "client"
# trust = "local"  # each client adds its own noise; or "central"
# clip = "unbiased"  # keeps the guarantee; "accurate" often gives a better model
"""


def init(
    data: Any,
    target: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Scenario:
    """Draft a scenario for `data`, and write it to `out` with comments if that is given.

    `data` is anything that data.source takes. `keys` are other keys of [data], such as
    client_column, and `set` takes any dotted key.
    """
    given = {"source": data, "target": target, **keys}
    return write_draft(given, set or {}, None if out is None else Path(out)).scenario


def write_draft(data: Mapping[str, Any], overrides: Mapping[str, Any], out: Path | None) -> Draft:
    if out is not None and os.path.lexists(out):
        raise InputError(f"{out} exists already; choose another name with --out")
    keys = {key: value for key, value in data.items() if value is not None}
    drafted = draft(load_scenario({"data": keys}, overrides))
    if out is not None:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            text = render(drafted, out.parent.resolve())
            with out.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}") from None
    return drafted


def render(drafted: Draft, folder: Path) -> str:
    """The scenario as TOML, with its paths relative to `folder`."""
    scenario = drafted.scenario
    lines = ["# Drafted by `fedgd init`, which assumed:"]
    for note in drafted.notes:
        lines += _comment(note, "# - ")
    lines += ["", *_keys(scenario, {"rounds": scenario.rounds})]

    data = scenario.data
    origins = {key: _relative(getattr(data, key), folder) for key in ("source", "test")}
    lines += ["", "[data]", *_keys(data, origins, skip=("ranges", "categories", "drafted"))]
    if drafted.likely_client_column is not None:
        lines.append(f"# {_line('client_column', drafted.likely_client_column)}")
    lines += ["", *_comment(_DRAFTED), _line("drafted", data.drafted)]
    for name, meaning in (
        ("ranges", "Values are clamped to these bounds, and a missing one takes the middle."),
        ("categories", "A feature's other levels count as missing."),
    ):
        lines += ["", f"# {meaning}", f"[data.{name}]"]
        lines += [_line(*entry) for entry in getattr(data, name).items()]
    for name, table in scenario:
        if isinstance(table, Section) and name != "data":
            keys = _keys(table, {})
            if keys or name in ("noise", "privacy"):
                lines += ["", f"[{name}]", *keys]
    return "\n".join(lines) + "\n" + (_PRIVACY if scenario.privacy is None else "")


def _keys(table: Section, shown: Mapping[str, Any], skip: Iterable[str] = ()) -> list[str]:
    """The keys that differ from their defaults, and those of `shown`, each with its meaning."""
    lines = []
    for key, field in type(table).model_fields.items():
        value = shown.get(key, getattr(table, key))
        if value is None or isinstance(value, Section) or key in skip:
            continue
        if key in shown or value != field.default:
            lines += [*_comment(field.description or ""), _line(key, value)]
    return lines


def _relative(origin: object, folder: Path) -> object:
    """Relative, so that data and scenario can move together, unless they share only the root."""
    if isinstance(origin, tuple):
        return tuple(_relative(path, folder) for path in origin)
    if not isinstance(origin, str):
        return origin
    exists = os.path.lexists(origin)
    path = Path(origin).parent.resolve() / Path(origin).name if exists else Path(origin)
    base = folder if exists else Path(glob.escape(str(folder)))
    if path.parts[:2] != base.parts[:2]:
        return origin
    relative = Path(os.path.relpath(path, base)).as_posix()
    return relative if "." in relative or "/" in relative else f"./{relative}"


def _comment(text: str, start: str = "# ") -> list[str]:
    text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent="#".ljust(len(start))
    )


def _line(key: str, value: object) -> str:
    """As TOML, but with a short list on one line."""
    text = tomli_w.dumps({key: plain(value)}).rstrip()
    short = text.replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")
    return short if len(short) <= _WIDTH else text
