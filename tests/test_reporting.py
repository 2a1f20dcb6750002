"""What a reader is told: in the terminal, on the page and at Python's prompt."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest

import fedgd
from fedgd.reporting import findings
from fedgd.studies import conclusions
from fedgd.studies.sweeping import conduct

DROWNED = {"privacy.epsilon": 0.05, "rounds": 10, "seed": 0}


@pytest.fixture(scope="module")
def drowned(tmp_path_factory):
    return fedgd.run(None, DROWNED, out=tmp_path_factory.mktemp("reporting") / "run")


def test_a_bound_that_says_nothing_is_named_so_before_and_after(drowned):
    assert "Not informative" in findings.as_text(fedgd.plan(None, DROWNED, forecast=False))
    assert "Not informative" not in findings.as_text(fedgd.plan(forecast=False))
    assert re.search("Guarantee   holds: .* Not informative", repr(drowned))
    assert "server.radius well under" in repr(drowned)
    page = fedgd.report(drowned).read_text(encoding="utf-8")
    assert "holds, but says nothing" in page
    assert "lead holds" not in page


@pytest.mark.parametrize("noise", [{}, {"noise.scale": 0.1}])
def test_separable_classes_get_a_bound_that_says_something(noise):
    summary = fedgd.run({"data": {"source": "wine"}, "rounds": 60, "seed": 0}, noise).summary
    found = summary["guarantee"]
    assert (found["verdict"], found["informative"]) == ("holds", True)
    assert found["bound"] / 5 < found["measured"] < found["bound"]
    assert found["name"].endswith("by a nearer point")


def test_each_figure_can_be_saved_as_a_file(drowned):
    page = (drowned.folder / "report.html").read_text(encoding="utf-8")
    files = re.findall(r'href="data:image/svg\+xml;base64,([^"]*)"', page)
    assert len(files) == page.count("<figure>") > 2
    assert ElementTree.fromstring(base64.b64decode(files[0])).tag.endswith("/2000/svg}svg")


def test_a_comparison_flags_a_violated_second_moment(drowned, tmp_path):
    broken = shutil.copytree(drowned.folder, tmp_path / "broken")
    summary = drowned.summary | {"second_moment": {"verdict": "violated"}}
    (broken / "summary.json").write_text(json.dumps(summary))
    page = fedgd.report(drowned, broken, out=tmp_path / "both").read_text(encoding="utf-8")
    assert "<td>violated" in page
    assert "lead violated" in page


def test_a_ball_that_spoils_a_regression_is_named():
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    data = {"source": (x, 0.9 + x[:, 0] / 20), "ranges": {"y": [-1, 1]}}
    narrow, wide = (
        fedgd.run({"data": data, "rounds": 20, "server": {"radius": radius}}) for radius in (0.5, 2)
    )
    assert "worse than a constant. The ball holds it back" in repr(narrow)
    assert "worse than" not in repr(wide)
    with pytest.raises(fedgd.InputError, match="wrote no folder"):
        fedgd.report(wide)


def test_a_sweep_of_rounds_shows_the_step_and_the_rate_of_the_bound():
    study, _ = conduct("noisy-convex", {"rounds": [4, 16, 64]}, {}, None, False, None)
    header, *rows = conclusions.table(study)
    steps, measured = ([float(row[header.index(n)]) for row in rows] for n in ("η", "measured"))
    assert steps[0] == pytest.approx(4 * steps[2], rel=0.01)
    assert measured == pytest.approx([r.facts["measured"] for r in study.done], rel=0.01)
    assert [row[-1] for row in rows] == [*["holds, not informative"] * 2, "holds"]
    assert any("bound in rounds is -0.50" in note for note in conclusions.notes(study))


def test_predict_takes_rows_as_python_holds_them(tmp_path):
    sizes = np.linspace(-1, 1, 40)
    frame = pandas.DataFrame({"size": sizes, "kind": ["a", "b"] * 20, "big": sizes > 0})
    result = fedgd.run({"data": {"source": frame, "target": "big"}, "rounds": 30})
    records = frame.iloc[[0, -1]].to_dict("records")
    assert fedgd.predict(result, records).tolist() == [False, True]
    for row in (frame.iloc[-1], records[1], {"size": 1, "kind": None}):
        assert fedgd.predict(result, row).tolist() == [True]
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for clients in ({"one": str(tmp_path / "rows.csv")}, [frame], frame.to_dict("list")):
        assert len(fedgd.predict(result, clients)) == 40
    with pytest.raises(fedgd.InputError, match="no column 'size'"):
        fedgd.predict(result, {"kind": "a"})
    with pytest.raises(fedgd.InputError, match="only some rows have 'sise'"):
        fedgd.predict(result, [{"size": 1, "kind": "a"}, {"sise": 1, "kind": "a"}])
