"""Scenarios from TOML files, shipped names, `--set` and Python, and back to TOML."""

import copy
import os
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedgd.errors import FedgdError, InputError, nearest
from fedgd.scenario import Scenario
from fedgd.scenario.data import plain
from fedgd.scenario.section import Section

DEFAULT = "default"
Source = Scenario | Mapping[str, Any] | str | os.PathLike[str] | None


def linked(*parts: str) -> Path:
    """A folder of the package that is a link in a checkout."""
    folder = Path(str(files("fedgd")), *parts)
    if not folder.is_dir():
        raise FedgdError(
            f"{folder} should be a link to a folder. Install fedgd from a clone that"
            " has its links: git clone -c core.symlinks=true"
        )
    return folder


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(linked("scenarios").rglob("*.toml"))}


def parse_value(text: str) -> Any:
    """As TOML would read it, or else as the text itself, so that words need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """From KEY=VALUE texts."""
    parsed = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f'"{setting}" is not KEY=VALUE, such as privacy.epsilon=1')
        parsed[key.strip()] = parse_value(value)
    return parsed


def load_scenario(source: Source = None, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Overrides have dotted keys; None or "none" for a table removes it.

    A file's paths are relative to it, and all others to the working directory.
    """
    values, folder = _read(DEFAULT if source is None else source)
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    try:
        scenario = Scenario.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(error)) from None
    from_file = scenario.anchored(folder)
    if not overrides or folder == Path.cwd():
        return from_file
    typed_here, values = as_values(scenario.anchored(Path.cwd())), as_values(from_file)
    for key, value in overrides.items():
        if (
            isinstance(value, str | os.PathLike | list | tuple)
            and (found := _lookup(typed_here, key)) is not None
        ):
            _assign(values, key, found)
    return Scenario.model_validate(values)


def as_values(section: Section) -> dict[str, Any]:
    """Plain tables, without the keys that have no value. Python objects stay as they are."""

    def copied(value: Any) -> Any:
        if isinstance(value, Section):
            return as_values(value)
        if isinstance(value, tuple):
            return tuple(map(copied, value))
        return copy.copy(value) if isinstance(value, dict) else value

    return {key: copied(value) for key, value in section if value is not None}


def to_toml(scenario: Scenario) -> str:
    return tomli_w.dumps(plain(scenario))


def scenario_name(source: Source) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else DEFAULT


def _read(source: Source) -> tuple[dict[str, Any], Path]:
    if isinstance(source, Scenario):
        return as_values(source), Path.cwd()
    if isinstance(source, Mapping):
        return dict(source), Path.cwd()
    if not (path := Path(source or "")).is_file():
        if str(source) not in (names := shipped()):
            raise InputError(
                f'"{source}" is neither a file nor a shipped scenario; did you mean '
                f'"{nearest(source, names)}"? `fedgd list` shows them all.'
            )
        path = names[str(source)]
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")), path.absolute().parent
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".", 2)
    for name in path:
        table = values.get(name) or {}
        table = as_values(table) if isinstance(table, Section) else table
        if not isinstance(table, Mapping):
            raise InputError(f"cannot set {key}: {name} is not a table")
        values[name] = dict(table)
        values = values[name]
    field = (None if path else Scenario.model_fields.get(last)) if isinstance(value, str) else None
    if value is None or (field and value == "none" and table_of(field.annotation)):
        values.pop(last, None)
    else:
        values[last] = value


def _lookup(values: Any, key: str) -> Any:
    for name in key.split(".", 2):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _options(annotation: Any) -> list[Any]:
    """The plain types and Literals that an annotation is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType, tuple):
        return [option for argument in arguments for option in _options(argument)]
    return [annotation]


def table_of(annotation: Any) -> type[Section] | None:
    kinds = (option for option in _options(annotation) if isinstance(option, type))
    return next((kind for kind in kinds if issubclass(kind, Section)), None)


def words_of(annotation: Any) -> list[str]:
    """The fixed words that a key takes."""
    literals = (o for o in _options(annotation) if typing.get_origin(o) is typing.Literal)
    return [word for literal in literals for word in typing.get_args(literal)]


def all_keys(section: type[Section] = Scenario, prefix: str = "") -> dict[str, Any]:
    """Each dotted key, tables included, with its pydantic field."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field
        if table := table_of(field.annotation):
            keys |= all_keys(table, f"{prefix}{name}.")
    return keys


def _explain(failure: ValidationError) -> str:
    """One line on the first wrong key. A misspelt key comes first: it explains a missing one."""
    errors, keys = failure.errors(), all_keys()
    first = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    names = [part for part in first["loc"] if isinstance(part, str)]
    if first["type"] == "extra_forbidden":
        key = ".".join(names)
        moved = [known for known in keys if known.rpartition(".")[2] == names[-1]]
        return f"{key} is not a scenario key; did you mean {nearest(key, moved or keys)}?"
    while names and ".".join(names) not in keys:
        names.pop()
    key = ".".join(names)
    if first["type"] == "missing":
        return f"{'data.source' if key == 'data' else key} is required"
    own = [error for error in errors if list(error["loc"][: len(names)]) == names]
    if reason := next((error["msg"] for error in own if error["type"] == "value_error"), None):
        return f"{key or 'scenario'}: {reason.removeprefix('Value error, ')}"
    if first["type"] == "model_type":
        return f"{key} must be a table: write [{key}] with its keys, or --set {key}.KEY=VALUE"
    wants = dict.fromkeys(error["msg"].removeprefix("Input should be ") for error in own)
    words = words_of(keys[key].annotation)
    given = first["input"]
    hint = f'; did you mean "{nearest(given, words)}"?' if words and isinstance(given, str) else ""
    if isinstance(given, str) and isinstance(parse_value(given), int | float):
        hint = "; write it without quotes"
    return f"{key} = {given!r:.60} should be {' or '.join(wants)}{hint}"
