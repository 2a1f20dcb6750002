"""`fedgd sweep` and `fedgd report`, as a user meets them."""

import csv
import shutil
import sys

import numpy as np
import pandas
import pytest
from scipy import stats

import fedgd
from fedgd import InputError, cli
from fedgd.scenario.files import shipped
from fedgd.studies import batch, conclusions, sweeping
from fedgd.studies.settings import expand, parse_over
from fedgd.studies.study import Record, Study

QUICK = {"rounds": 20, "repeats": 3, "seed": 1}
BOWL = {"rounds": 40, "repeats": 2, "seed": 1, "data": {"source": "quadratic"}}
GRID = {"privacy.trust": ["local", "central"], "privacy.epsilon": [0.5, 2, 8]}
STUDIES = [name for name in shipped() if name.startswith("study-")]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedgd", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(sweeping.reports.plots, "FORMATS", {"svg": {}})


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "out"
    return fedgd.sweep(None, GRID, QUICK | {"title": "<b>mine</b>"}, out=path), path


def rows(path):
    with (path / "sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_has_a_row_for_each_setting_and_repeat(swept):
    table, path = swept
    assert table.groupby([*GRID])["repeat"].apply(list).tolist() == [[0, 1, 2]] * 6
    assert (table["epsilon"] <= table["privacy.epsilon"]).all()
    assert (table["epsilon"] > 0.99 * table["privacy.epsilon"]).all()
    assert table["gap"].is_unique
    written = pandas.read_csv(path / "sweep.csv")
    np.testing.assert_allclose(written["gap"], table["gap"])
    assert written["not_private"].str.startswith("outside epsilon").all()


def test_the_baseline_and_a_lone_setting_are_what_run_gives(swept):
    free = fedgd.run(None, QUICK | {"privacy.epsilon": float("inf")}).summary["final"]
    assert swept[0]["baseline_gap"].tolist() == pytest.approx([free["gap"]] * 18)
    summary, table = fedgd.run(None, QUICK).summary, fedgd.sweep(None, {"model.l2": [0.0]}, QUICK)
    assert table["objective"].mean() == pytest.approx(summary["final"]["objective"], rel=1e-9)
    assert table["bound"][0] == summary["guarantee"]["bound"]


def test_the_report_has_its_figures_its_finding_and_its_warning(swept):
    table, path = swept
    page = (path / "report.html").read_text(encoding="utf-8")
    for words in ("trust = central", "theory's bound", "no noise", "is for one run", "spends more"):
        assert words in page
    assert "<b>mine" not in page
    assert "http" not in page
    assert "within a point of the baseline" in table.attrs["findings"][0]
    for name in ("frontier", "convergence"):
        for suffix, start in {"svg": b"<?xml", "pdf": b"%PDF", "png": b"\x89PNG"}.items():
            assert (path / "figures" / f"{name}.{suffix}").read_bytes().startswith(start)


def test_the_folder_repeats_the_sweep_and_its_report(swept, tmp_path):
    table, path = swept
    pandas.testing.assert_frame_equal(fedgd.sweep(path / "scenario.toml"), table)
    copy = shutil.copytree(path, tmp_path / "copy")
    (copy / "report.html").unlink()
    assert fedgd.report(copy).read_bytes() == (path / "report.html").read_bytes()
    with pytest.raises(InputError, match="already has files"):
        fedgd.sweep(None, GRID, QUICK, out=path)


def record(number, epsilon, accuracies):
    facts = {"epsilon": None if epsilon == "inf" else float(epsilon), "optimum": 0.1}
    scores = {"objective": [1.0] * len(accuracies), "test_accuracy": accuracies}
    return Record(number, {"privacy.epsilon": epsilon}, True, None, facts, scores)


def test_the_finding_names_the_smallest_epsilon_within_a_point():
    reached = {"4": 0.9, "0.5": 0.8, "1": 0.889, "2": 0.891, "inf": 0.9}
    records = [record(n, epsilon, [score]) for n, (epsilon, score) in enumerate(reached.items())]
    assert conclusions.findings(Study(None, records))[0].endswith("equal) is 2 (89.1%).")
    none = conclusions.findings(Study(None, [records[1], records[2], records[4]]))[0]
    assert none.startswith("No ε tried")
    assert none.endswith("the nearest is 1 (88.9%).")


def test_a_finding_admits_when_its_interval_straddles_the_line():
    records = [record(0, "1", [0.8, 1.0]), record(1, "inf", [0.9, 0.9])]
    assert "too close to call" in conclusions.findings(Study(None, records))[0]


def test_losses_of_different_problems_are_not_ranked():
    table = fedgd.sweep(BOWL, {"data.source": ["diabetes", "wine"]})
    assert "different objectives" in table.attrs["findings"][0]


@pytest.fixture
def own_network(tmp_path):
    code = tmp_path / "net.py"
    code.write_text("import torch\n\ndef build():\n    return torch.nn.Linear(1, 1)\n")
    frame = pandas.DataFrame({"x": np.linspace(-1, 1, 40), "y": [0] * 20 + [1] * 20})
    data, model = {"source": frame, "target": "y"}, {"name": f"{code}:build"}
    return code, QUICK | {"repeats": 1, "data": data, "model": model, "server": {"step": 0.5}}


def test_each_loss_gets_its_own_coding_of_the_target(own_network):
    scenario, losses = own_network[1], ["MSELoss", "BCEWithLogitsLoss"]
    alone = [fedgd.run(scenario, {"model.loss": loss}).summary["final"] for loss in losses]
    table = fedgd.sweep(scenario, {"model.loss": losses})
    assert table["objective"].tolist() == pytest.approx([final["objective"] for final in alone])


def test_a_sweep_does_not_resume_on_an_edited_model(own_network, tmp_path):
    (code, scenario), over, out = own_network, {"rounds": [5, 6]}, tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        fedgd.sweep(scenario, over, out=out, on_progress=stop_at(1.5, []))
    code.write_text(code.read_text().replace("1, 1)", "1, 1, bias=False)"))
    with pytest.raises(InputError, match="model file have changed"):
        fedgd.sweep(scenario, over, out=out, resume=True)


def test_a_band_is_students_interval():
    values = [0.7, 0.9, 0.8, 0.85]
    low, high = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert record(0, "1", values).margin("test_accuracy") == pytest.approx((high - low) / 2)


@pytest.mark.usefixtures("without_figures")
def test_failed_settings_are_reported_and_the_rest_are_kept(command, tmp_path):
    (tmp_path / "bowl.toml").write_text('rounds = 60\n[data]\nsource = "quadratic"\n')
    status, text = command(
        "sweep", "bowl.toml", "--over", "server.step=0.5,50,=1+1,1", "--out", "o"
    )
    assert status == 1
    assert "step = 50: The run diverged" in text
    assert "diverged" in (tmp_path / "o/report.html").read_text(encoding="utf-8")
    by_step = {row["server.step"]: row for row in rows(tmp_path / "o")}
    assert list(by_step) == ["0.5", "50", "'=1+1", "1"]
    assert [bool(row["error"]) for row in by_step.values()] == [False, True, True, False]
    assert float(by_step["1"]["gap"]) < float(by_step["0.5"]["gap"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "say what to vary"),
        (["--over", "rounds"], "is not KEY=V1,V2"),
        (["--over", "privacy.epsilom=1,2"], "did you mean privacy.epsilon"),
        (["--over", "rounds=5,5"], "5 twice"),
        (["--over", "rounds=5", "--over", "rounds=6"], "names rounds twice"),
        (["--over", "rounds=5,6", "--set", "rounds=7"], "both --set and --over"),
        (["--over", "clients.per_round=8,9", "--out", "o"], "more than the 3 clients"),
        (["--over", "rounds=5,6", "--resume"], "needs --out"),
        ([f"--over={key}={[*range(1, 30)]}" for key in ("rounds", "seed", "repeats")], "the limit"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_file(command, tmp_path, arguments, cause):
    status, text = command("sweep", *arguments)
    assert status == 2
    assert cause in text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_values_are_read_as_toml_or_as_words():
    options = ["a=unbiased, 0.5,inf,", "b=[8, 4],[2]", 'c="x,y",{d = 1, e = 2}', "f=[1,2]"]
    assert parse_over(options) == {
        "a": ("unbiased", 0.5, float("inf")),
        "b": ([8, 4], [2]),
        "c": ("x,y", {"d": 1, "e": 2}),
        "f": (1, 2),
    }


def test_the_command_line_changes_a_studys_own_table():
    _, settings = expand("study-trust", {"privacy.epsilon": np.array([1, 3])}, {})
    assert len([setting for setting in settings if setting.asked]) == 6
    _, settings = expand("study-trust", {"clients.batch": [8, None]}, {"privacy.epsilon": 1})
    assert [setting.scenario.clients.batch for setting in settings] == [8, None] * 3


def test_paths_in_a_sweep_table_are_relative_to_its_file(tmp_path):
    text = '[data]\nsource = "a.csv"\n[sweep.over]\ndata.source = ["a.csv", "wine"]\n'
    (tmp_path / "s.toml").write_text(text)
    _, settings = expand(tmp_path / "s.toml", {}, {})
    assert [s.scenario.data.source for s in settings] == [str(tmp_path / "a.csv"), "wine"]
    assert [s.labels["data.source"] for s in settings] == ["a.csv", "wine"]


def test_settings_share_their_data_their_optimum_and_their_rounds(monkeypatch):
    calls = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    count(sweeping, "load_federation"), count(sweeping, "find_optimum"), count(batch, "descend")
    frame = pandas.DataFrame({"x": np.linspace(-1, 1, 40), "y": np.linspace(0, 1, 40) ** 2})
    scenario = QUICK | {"data": {"source": frame, "target": "y"}, "noise": {}}
    fedgd.sweep(scenario, {"noise.scale": [0.1, 0.2], "server.step": [0.1, 0.2]})
    assert calls == ["load_federation", "find_optimum", "descend"]


def stop_at(limit, told):
    def on_progress(done, total):
        told.append(done)
        if done >= limit:
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.usefixtures("without_figures")
def test_a_sweep_resumes_inside_the_batch_where_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "next_checkpoint", lambda started: 0)
    over, told = {"clients.count": [2, 3], "noise.scale": [0.1, 0.3]}, []
    with pytest.raises(KeyboardInterrupt):
        fedgd.sweep(BOWL, over, out=tmp_path, on_progress=stop_at(3, []))
    with (tmp_path / "settings.jsonl").open("a") as file:
        file.write('\n{"format": 1, "number": 2, "lab')
    with pytest.raises(InputError, match="add --resume"):
        fedgd.sweep(BOWL, over, out=tmp_path)
    with pytest.raises(InputError, match="changed scenario"):
        fedgd.sweep(BOWL, over | {"noise.scale": [0.1, 0.4]}, out=tmp_path, resume=True)
    resumed = fedgd.sweep(out=tmp_path, resume=True, on_progress=stop_at(5, told))
    assert told[0] > 3
    pandas.testing.assert_frame_equal(resumed, fedgd.sweep(BOWL, over))
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_a_sweep_does_not_resume_on_changed_data(tmp_path):
    data, out = tmp_path / "rows.csv", tmp_path / "out"
    data.write_text("x,y\n" + "".join(f"{i},{i * i / 7}\n" for i in range(30)))
    scenario, over = QUICK | {"data": {"source": str(data), "target": "y"}}, {"rounds": [5, 6]}
    with pytest.raises(KeyboardInterrupt):
        fedgd.sweep(scenario, over, out=out, on_progress=stop_at(1.5, []))
    data.write_text(data.read_text().replace("\n3,", "\n4,"))
    with pytest.raises(InputError, match="data or model file have changed"):
        fedgd.sweep(scenario, over, out=out, resume=True)


@pytest.mark.usefixtures("without_figures")
def test_report_compares_runs(command, tmp_path):
    found = {
        name: fedgd.run(None, QUICK | {"privacy.epsilon": epsilon}, out=name).summary["final"]
        for name, epsilon in (("<i>tight", 0.01), ("loose", 8.0))
    }
    assert command("report", *found, "--out", "both")[0] == 0
    page = (tmp_path / "both/report.html").read_text(encoding="utf-8")
    assert f"best in loose ({found['loose']['test_accuracy']:.1%}, ε = 8)" in page
    assert "<td>privacy.epsilon</td><td>0.01</td><td>8</td>" in page
    assert "<td>clients.count</td>" not in page
    assert "<i>" not in page
    assert command("report", *found, "--out", "loose")[0] == 2
    assert "not a run folder" in command("report", "loose", "both")[1]


def test_every_setting_of_the_shipped_studies_is_valid():
    assert len(STUDIES) == 6
    for name in STUDIES:
        assert all(isinstance(s.scenario, fedgd.Scenario) for s in expand(name, {}, {})[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_a_shipped_study_runs_alone(command, name):
    status, text = command("sweep", name)
    assert status == 0
    assert "Finding" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "epsilon"),
    [
        ("study-clip", "privacy.clip", 1),
        ("study-rounds", "rounds", 0.5),
        ("study-local-steps", "clients.local_steps", 1),
    ],
)
def test_a_study_of_a_trade_off_has_its_best_setting_inside(name, key, epsilon):
    gaps = fedgd.sweep(name, set={"privacy.epsilon": epsilon}).groupby(key)["gap"].mean()
    assert 1.3 * gaps.min() < min(gaps.iloc[0], gaps.iloc[-1])
