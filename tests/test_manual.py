"""The manual's examples run, its links lead somewhere, and a built wheel works elsewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import HOSPITALS

from fedgd.scenario.files import load_scenario, shipped

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=os.environ | environment,
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, f"{arguments}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    return done.stdout


def test_the_scenario_reference_is_the_schemas():
    page = runpy.run_path(ROOT / "docs/make_scenario_page.py")["page"]()
    assert page == (ROOT / "docs/scenario.md").read_text(encoding="utf-8")
    assert "|  |\n" not in page, "a key has no docstring"


@each_page
def test_links_and_scenarios(page):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for language, text in blocks(page):
        if language == "toml" and "source" in (values := tomllib.loads(text)).get("data", {}):
            load_scenario(values)


def save_the_readers_files(folder):
    """The hospitals' rows are not shipped, so where they are missing, made-up ones stand in."""
    rows = [
        f"{'ab'[i % 2]},{'test' if i % 5 == 0 else 'train'},{30 + i % 47},{i % 2},{1 + i % 4},"
        f"{100 + i % 61},{150 + i % 151},{i % 2},{i % 3},{90 + i % 83},{i % 2},{i % 7 / 2},"
        f"{int(i % 47 > 23)}"
        for i in range(400)
    ]
    header = "hospital,split,age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,disease"
    for name in ("patients.csv", "new-patients.csv", HOSPITALS.name):
        (folder / name).write_text("\n".join([header, *rows]))
    if HOSPITALS.exists():
        shutil.copy(HOSPITALS, folder)


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path):
    save_the_readers_files(tmp_path)
    for language, text in blocks(page):
        if language == "python":
            python("-c", text, cwd=tmp_path)
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] in (["fedgd"], [".venv/bin/fedgd"]):
                python("-m", "fedgd", *words[1:], cwd=tmp_path)


@pytest.mark.slow
def test_a_wheel_installed_elsewhere_runs_the_shipped_scenarios(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    unbuilt = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unbuilt)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    python(
        "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path
    )
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "fedgd"}
    elsewhere = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert str(site) in python("-c", "import fedgd; print(fedgd.__file__)", **elsewhere)
    listed = python("-m", "fedgd", "list", **elsewhere)
    assert all(name in listed for name in shipped())
    for name in ("default", "exact-convex"):
        assert "holds" in python("-m", "fedgd", "run", name, **elsewhere)
