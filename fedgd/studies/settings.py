"""From `--over` and the [sweep] table to the scenario of each setting. It imports no torch."""

import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from fedgd.errors import InputError
from fedgd.scenario import Scenario
from fedgd.scenario.files import Source, load_scenario, parse_value
from fedgd.scenario.sweep import Sweep

EPSILON = "privacy.epsilon"
MAX_SETTINGS = 10_000
EXAMPLE = "such as --over privacy.epsilon=0.5,1,2"
Over = dict[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Setting:
    labels: dict[str, str]
    """Each varied key's value, as text."""
    values: dict[str, Any]
    scenario: Scenario | InputError
    asked: bool = True
    """False for a baseline without noise that the sweep adds by itself."""


def parse_over(options: Iterable[str]) -> Over:
    """From KEY=V1,V2,... texts. A comma inside brackets, braces or quotes separates nothing."""
    over: Over = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        parts: list[str] = []
        for part in text.split(","):
            if parts and _is_open(parts[-1]):
                parts[-1] += f",{part}"
            elif part.strip():
                parts.append(part)
        if not (key and equals and parts):
            raise InputError(f'"{option}" is not KEY=V1,V2,..., {EXAMPLE}')
        if key in over:
            raise InputError(f"--over names {key} twice; list all its values in one")
        values = [parse_value(part) for part in parts]
        whole_list = len(values) == 1 and isinstance(values[0], list)
        over[key] = tuple(values[0] if whole_list else values)
    return over


def _is_open(text: str) -> bool:
    opened = sum(map(text.count, "[{")) - sum(map(text.count, "]}"))
    return opened > 0 or text.count('"') % 2 == 1


def expand(
    source: Source, over: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any]
) -> tuple[Scenario, list[Setting]]:
    """A scenario that holds the whole sweep, and its settings. Only some of them may be wrong.

    `over` adds to the scenario's [sweep] table, and a key in `fixed` leaves that table.
    """
    given = {key: _plain(key, values) for key, values in over.items()}
    if both := given.keys() & fixed.keys():
        raise InputError(f"{min(both)} is in both --set and --over; keep one")
    _check_count(given)
    first = _first_valid(_load(source, fixed, values) for values in _combinations(given))
    own = first.sweep.over if first.sweep else {}
    varied = {key: _plain(key, values) for key, values in own.items() if key not in fixed} | given
    if not varied:
        raise InputError(f"say what to vary, {EXAMPLE}, or add a [sweep] table to the scenario")
    _check_count(varied)

    names = {key: _labels(key, values) for key, values in varied.items()}
    settings = [
        Setting(labels, values, _load(source, fixed, values))
        for labels, values in zip(_combinations(names), _combinations(varied), strict=True)
    ]
    # A title that was written for one run would misdescribe its sweep.
    title = first.title if own or "title" in fixed else None
    first = _first_valid(setting.scenario for setting in settings)
    if main_key(names) == EPSILON and math.inf not in varied[EPSILON]:
        for setting in [s for s in settings if s.labels[EPSILON] == names[EPSILON][0]]:
            values = setting.values | {EPSILON: math.inf}
            noiseless = _load(source, fixed, values | {"privacy.noise_multiplier": None})
            settings.append(Setting(setting.labels | {EPSILON: "inf"}, values, noiseless, False))
    table = Sweep(over=varied).anchored(Path.cwd())
    return first.model_copy(update={"title": title, "sweep": table}), settings


def main_key(labels: Mapping[str, Collection[str]]) -> str:
    """The key that runs along the figures: ε, unless it has too few values to make a curve."""
    budgets = [text for text in labels.get(EPSILON, ()) if text != "inf"]
    first = next((key for key in labels if key != EPSILON), EPSILON)
    return EPSILON if len(budgets) >= min(3, len(labels[first])) else first


def _plain(key: str, values: Any) -> tuple[Any, ...]:
    """As TOML can hold them."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"give {key} a list of values, such as [1, 2]")
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    if not listed:
        raise InputError(f"give {key} at least one value")

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return (
            "none" if value is None else value.item() if getattr(value, "ndim", 1) == 0 else value
        )

    return tuple(map(plain, listed))


def _check_count(over: Over) -> None:
    if (count := math.prod(map(len, over.values()))) > MAX_SETTINGS:
        raise InputError(f"this sweep has {count:,} settings, and the limit is {MAX_SETTINGS:,}")


def _combinations(over: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(over, values, strict=True)) for values in itertools.product(*over.values()))


def _load(
    source: Source, fixed: Mapping[str, Any], values: dict[str, Any]
) -> Scenario | InputError:
    # "none" leaves a key out, except the one key that has it as a value.
    left_out = {key: None for key, v in values.items() if _is_none(v) and key != "data.scale"}
    try:
        return load_scenario(source, {**fixed, **values, **left_out})
    except InputError as error:
        return error


def _is_none(value: Any) -> bool:
    return isinstance(value, str) and value == "none"


def _first_valid(loaded: Iterable[Scenario | InputError]) -> Scenario:
    errors = []
    for scenario in loaded:
        if isinstance(scenario, Scenario):
            return scenario
        errors.append(scenario)
    raise errors[0]


def label(value: Any) -> str:
    """A scenario's value as a short text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(label, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    return value if isinstance(value, str) else type(value).__name__


def _labels(key: str, values: tuple[Any, ...]) -> list[str]:
    """Each differs from the others. Files go by their names where those differ."""
    labels = [
        label(value) + ("" if isinstance(value, str | int | float | list | dict) else f" {place}")
        for place, value in enumerate(values, 1)
    ]
    if len(set(labels)) < len(labels):
        raise InputError(f"{key} has the value {max(labels, key=labels.count)} twice; keep one")
    short = [PurePath(text).name if PurePath(text).is_absolute() else text for text in labels]
    return short if len(set(short)) == len(labels) else labels
