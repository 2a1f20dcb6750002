"""Choosing the coding: from what the scenario declares and, unless it is private, from the rows."""

from collections.abc import Sequence

import numpy as np

from fedgd.data import inference
from fedgd.data.cells import listed_level, listing, spell
from fedgd.data.coding import LARGEST, Category, Classes, Coding, Feature, Image, Number, match
from fedgd.data.sources import Source
from fedgd.data.table import Indices, Mask, Table, Words
from fedgd.errors import InputError, nearest
from fedgd.scenario import Model, Scenario
from fedgd.scenario.data import EVERY_COLUMN

_TORCH_TASKS = {
    **dict.fromkeys(("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"), "regression"),
    **dict.fromkeys(("BCELoss", "BCEWithLogitsLoss"), "binary"),
    **dict.fromkeys(("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"), "classes"),
}
_BYTE = (0.0, 255.0)


class Declared:
    """What a scenario, or a built-in data set, says of its columns without a look at any row."""

    def __init__(self, scenario: Scenario, source: Source) -> None:
        self.data, self.target = source.data, source.target
        self.model = scenario.model.name
        self.loss, self.task = _loss_and_task(scenario.model)
        self.scaled, self.ranges = self.data.scale != "none", self.data.ranges
        self.categories = {k: tuple(map(spell, v)) for k, v in self.data.categories.items()}
        for name, levels in self.categories.items():
            if len(set(map(listed_level, levels))) < len(levels):
                raise InputError(f"data.categories lists a level of {name!r} twice")

    def number(self, name: str, limits: tuple[float, float] | None) -> Number:
        if not self.scaled:
            _check_size(name, limits)
        fill = 0.0 if limits is None else limits[0] / 2 + limits[1] / 2
        return Number(name=name, range=limits, fill=fill, scaled=self.scaled)

    def feature(self, table: Table, name: str) -> Feature | None:
        column = table.columns[name]
        if not isinstance(column, Words) and column.ndim > 1:
            return self._image(name, column.shape[1:], column.dtype == np.uint8)
        if name in self.categories:
            return Category(name=name, levels=self.categories[name])
        limits = self.ranges.get(name, self.ranges.get(EVERY_COLUMN))
        return None if limits is None else self.number(name, limits)

    def _image(self, name: str, stored: tuple[int, ...], is_bytes: bool) -> Image:
        limits = self.ranges.get(name, self.ranges.get(EVERY_COLUMN, _BYTE if is_bytes else None))
        _check_size(name, limits)
        is_picture = is_bytes or self.model == "cnn"
        is_flat = is_picture and len(stored) == 2
        is_last = is_picture and len(stored) == 3 and stored[2] <= 4 < stored[0]
        return Image(
            name=name,
            stored=stored,
            channels="none" if is_flat else "last" if is_last else "as-is",
            range=limits,
            scaled=self.scaled or is_bytes,
        )

    def has_classes(self) -> bool | None:
        """Whether the target is labels, or None if only the rows can tell."""
        if self.task == "regression":
            if self.data.positive is not None:
                raise InputError(
                    f"data.positive makes two classes, but {self.loss} is for numbers;"
                    ' use model.name = "logistic"'
                )
            return False
        listed = self.data.positive is not None or self.target in self.categories
        if listed or self.task:
            return True
        return False if self.target in self.ranges else None

    def classes(self, levels: Sequence[str] | None) -> Classes:
        """`levels` are all that the target takes, or None if only the positive ones are known."""
        name = self.target
        if self.data.positive is None:
            assert levels is not None
            indices = {level: i for i, level in enumerate(levels)}
            return Classes(name=name, labels=tuple(levels), levels=indices)
        yes = list(dict.fromkeys(map(spell, self.data.positive)))
        if levels is None:
            labels = (f"not {' or '.join(yes)}", " or ".join(yes))
            return Classes(name=name, labels=labels, levels=dict.fromkeys(yes, 1), others=0)
        found = match(Words.of(yes), levels).tolist()
        if max(found) < 0 or (min(found) < 0 and name in self.categories):
            word = yes[found.index(-1)]
            raise InputError(
                f"data.positive has {word!r}, which is not a value of {name!r};"
                f" the nearest is {nearest(word, levels)!r}"
            )
        sides = [[level for i, level in enumerate(levels) if (i in found) == s] for s in (0, 1)]
        if not sides[0]:
            raise InputError(f"data.positive lists every value of {name!r}, which leaves one class")
        no = " or ".join(sides[0]) if len(sides[0]) <= 5 else f"not {' or '.join(sides[1])}"
        indices = {level: side for side in (0, 1) for level in sides[side]}
        return Classes(name=name, labels=(no, " or ".join(sides[1])), levels=indices)

    def coding(self, features: Sequence[Feature], target: Number | Classes) -> Coding:
        if not sum(feature.width for feature in features):
            raise InputError(f"there is no column to predict {self.target!r} from")
        if len(features) > 1 and any(isinstance(feature, Image) for feature in features):
            others = [feature.name for feature in features if not isinstance(feature, Image)]
            raise InputError(
                "a model takes one image, or columns, but not both;"
                f" put {listing(others or [features[1].name])} in data.ignore"
            )
        if isinstance(target, Classes):
            self._check_classes(target.labels)
        # A scenario that names every feature also fixes their order, so that a node and a server
        # agree on it whatever their files' order is.
        order = {name: i for i, name in enumerate(self.data.features)}
        if all(feature.name in order for feature in features):
            features = sorted(features, key=lambda feature: order[feature.name])
        unit_rows = self.data.scale == "unit-rows"
        return Coding(features=tuple(features), target=target, unit_rows=unit_rows)

    def _check_classes(self, labels: Sequence[str]) -> None:
        if len(labels) < 2:
            raise InputError(f"{self.target!r} has only one class, {labels[0]!r}: nothing to learn")
        if len(labels) > 2 and self.task == "binary":
            raise InputError(
                f"{self.loss} is for two classes, but {self.target!r} has {len(labels)}"
                f" ({listing(labels)}). Say which mean yes with data.positive,"
                ' or use model.name = "softmax"'
            )


def _loss_and_task(model: Model) -> tuple[str | None, str | None]:
    """The loss's name, and what it is for if that is known."""
    if (code := model.loss or model.name) is None:
        return None, None
    from fedgd.losses import LOSSES  # here, as `fedgd init` needs no torch

    name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
    return name, LOSSES[name](model).task if name in LOSSES else _TORCH_TASKS.get(name)


def _check_size(name: str, limits: tuple[float, float] | None) -> None:
    if limits is not None and max(map(abs, limits)) > LARGEST:
        raise InputError(f"data.ranges: the range of {name!r} must lie within ±{LARGEST:g}")


def _columns(source: Source) -> list[str]:
    for name in source.data.features:
        source.table.column(name)
    return [name for name in source.table.columns if name != source.target]


def public_coding(scenario: Scenario, source: Source) -> Coding:
    """The coding from declarations alone. Only the names and shapes of columns are read."""
    declared, target = Declared(scenario, source), source.target
    if scenario.data.drafted and scenario.privacy is not None:
        raise InputError(
            "data.ranges and data.categories were drafted from the rows, so a private run would"
            " leak them. Replace each with what is known without the rows, then confirm that"
            " they are public with data.drafted = false"
        )
    features, wanting = [], []
    for name in _columns(source):
        feature = declared.feature(source.table, name)
        features.append(feature or declared.number(name, None))
        if feature is None and declared.scaled:
            wanting.append(name)
    has_classes = declared.has_classes()
    if has_classes:
        is_known = target in declared.categories or scenario.data.positive is not None
    else:
        is_known = target in declared.ranges or (has_classes is False and not declared.scaled)
    needs = []
    if wanting:
        needs.append(f"data.ranges or data.categories for {listing(wanting, 60)} (or data.ignore)")
    if not is_known:
        forms = {True: "labels in data.categories", False: "range in data.ranges", None: ""}
        form = forms[has_classes] or f"{forms[True]}, or its {forms[False]}"
        needs.append(f"the target {target!r} with its {form}")
    if needs:
        reason = "a private run" if scenario.privacy is not None else "a node or server on its own"
        raise InputError(
            f"{reason} cannot take its coding from the rows. Give public values:"
            f" {'; and '.join(needs)}. `fedgd init` drafts them"
        )
    if has_classes:
        return declared.coding(features, declared.classes(declared.categories.get(target)))
    return declared.coding(features, declared.number(target, declared.ranges.get(target)))


def fitted_coding(scenario: Scenario, source: Source, train: Mask) -> tuple[Coding, list[str]]:
    """The coding, with whatever is not declared taken from the training rows, and its notes."""
    declared, table, rows = Declared(scenario, source), source.table, np.flatnonzero(train)
    features, notes, guessed, left_out = [], [], [], []
    # A network of the user's own expects one input for each numeric column.
    may_recode = declared.scaled and not scenario.model.is_network
    for name in _columns(source):
        if feature := declared.feature(table, name):
            features.append(feature)
        elif reason := inference.unusable(table, name, train):
            notes.append(f"Left out {name!r}: {reason}.")
            left_out.append(name)
        elif not inference.holds_numbers(table, name) or (
            may_recode and inference.holds_codes(table, name, train)
        ):
            features.append(Category(name=name, levels=inference.levels_of(table, name, train)))
            guessed.append(name)
        else:
            features.append(inference.number_of(table, name, rows, declared.scaled))
    if guessed:
        notes.append(f"Read as categories: {listing(guessed)}. A range keeps a column numeric.")
    if notes and not features:
        raise InputError(f"there is no column to predict {source.target!r} from. {notes[0]}")
    coding = declared.coding(features, _fitted_target(declared, table, rows))
    return coding.model_copy(update={"left_out": tuple(left_out)}), notes


def _fitted_target(declared: Declared, table: Table, train: Indices) -> Number | Classes:
    name, has_classes = declared.target, declared.has_classes()
    if has_classes is None:
        has_classes = inference.holds_labels(table, name)
    if not has_classes:
        if not inference.holds_numbers(table, name):
            raise InputError(
                f"{name!r} holds labels, but {declared.loss or 'a range'} is for numbers;"
                ' use model.name = "logistic" or "softmax"'
            )
        if name in declared.ranges:
            return declared.number(name, declared.ranges[name])
        return inference.number_of(table, name, train, declared.scaled)
    if name in declared.categories:
        return declared.classes(declared.categories[name])
    if inference.holds_numbers(table, name):
        table.numbers(name)  # a stray word among numbers is a mistake, not a class
    levels = inference.levels_of(table, name, slice(None))
    if declared.data.positive is None and inference.is_varied(len(levels), len(table)):
        raise InputError(
            f"{name!r} has {len(levels):,} different values in {len(table):,} rows, too many for"
            ' classes. If they are amounts, use model.name = "least-squares"'
        )
    return declared.classes(levels)
