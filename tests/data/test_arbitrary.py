"""Whatever a file holds and a scenario says: sound rows, or an InputError."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from tables import PRIVATE, as_text, save, scenario

from fedgd.data import load_federation
from fedgd.data.coding import Coding
from fedgd.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
floats = st.floats(allow_nan=False, allow_infinity=False)
odd = st.sampled_from(["", "?", "NA", "1,5", "1.234", "inf", "1e999", "=1+1", "²", "Total", "."])
kinds = st.sampled_from(
    [
        st.integers(0, 2),
        floats,
        st.sampled_from(["u", "v", "w", ""]),
        st.one_of(floats, st.just("")),
        st.one_of(st.integers(), odd, st.text(max_size=3)),
    ]
)
features = st.sampled_from(["a", "b", "*", "y"])
levels = st.lists(st.sampled_from([0, 1, 2, "u", "v", "w", ""]), min_size=1, unique=True)
keys = st.fixed_dictionaries(
    {"target": st.just("y")},
    optional={
        "client_column": st.just("c"),
        "positive": st.sampled_from([None, None, [1], ["u", 2]]),
        "ranges": st.dictionaries(features, st.tuples(floats, floats).map(sorted)),
        "categories": st.dictionaries(st.sampled_from("aby"), levels),
        "scale": st.sampled_from(["unit-rows", "none"]),
        "test_fraction": st.sampled_from([0.0, 0.5, 0.99]),
        "missing": st.just([2, "u"]),
        "privacy": st.just(PRIVATE),
        "model": st.sampled_from(["logistic", "softmax", "huber"]),
    },
)


@st.composite
def tables(draw):
    count = draw(st.integers(1, 12))
    columns = [draw(st.lists(draw(kinds), min_size=count, max_size=count)) for _ in range(4)]
    if draw(st.integers(0, 3)) < 3:  # or most tables would be refused for their target
        columns = [[*column, *column] for column in columns[:3]] + [[0, 1] * count]
    return [list("abcy"), *map(list, zip(*columns, strict=True))]


def check(path, **data):
    try:
        ours = load_federation(scenario(path, **data))
    except ValidationError:
        assume(False)
    except InputError:
        return None
    facts, train = ours.facts, ours.train
    assert facts.sizes.min() >= 1
    assert facts.sizes.sum() == len(train)
    for rows in (train, ours.test):
        assert rows.x.shape == (len(rows), *facts.shape)
        assert rows.x.flags.c_contiguous
        assert np.isfinite(rows.x).all()
        assert np.isfinite(rows.y).all()
    assert np.linalg.norm(train.x, axis=1).max() <= facts.row_norm * (1 + 1e-12)
    if facts.labels is None:
        assert np.abs(train.y).max() <= facts.target_bound
    else:
        assert 0 <= train.y.min() <= train.y.max() < len(facts.labels)
    saved = json.loads(json.dumps(ours.coding, allow_nan=False))
    assert Coding.model_validate(saved).shape == facts.shape
    return ours


@seeded
@given(tables(), keys, st.sampled_from(",;\t"))
def test_any_table(tmp_path, rows, keys, separator):
    text = as_text(rows, delimiter=separator, lineterminator="\r\n")
    ours = check(save(tmp_path / "t.csv", text), **keys)
    if ours is not None and not any(note.startswith("Dropped") for note in ours.notes):
        filled = [row for row in rows[1:] if any(str(cell).strip() for cell in row)]
        assert len(ours.train) + len(ours.test) == len(filled)


@seeded
@given(
    st.sampled_from([b"", b"a,y\n", b"a;y\n1;0\n2;1\n", b"\xef\xbb\xbfa,y\r\n1,0\r\n2,1\r\n"]),
    st.lists(st.sampled_from([*(bytes([b]) for b in b'01,;"\n\r y\t\x00\x01\xff'), b"3,1\n"])),
    st.sampled_from(["y", "column2"]),
)
def test_any_bytes(tmp_path, start, pieces, target):
    check(save(tmp_path / "t.csv", start + b"".join(pieces)), target=target)
