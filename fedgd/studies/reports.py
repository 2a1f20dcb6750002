"""The verb `report`: a run's page, a sweep's page, or a page that compares runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedgd import checkpoint, folder
from fedgd.errors import InputError, count
from fedgd.reporting import findings
from fedgd.reporting.page import fill, render
from fedgd.studies import comparison, conclusions, plots
from fedgd.studies.study import RECORDS, TABLE, Study, describe, read_records, short

if TYPE_CHECKING:
    from fedgd.result import Result


def report(
    *folders: "str | os.PathLike[str] | Result",  # noqa: UP037 (as in sweep)
    out: str | os.PathLike[str] | None = None,
) -> Path:
    """Write one run's or sweep's report again, or compare runs. Returns the page's path.

    A comparison goes into `out`, a new folder. Left out, that is under runs/.
    """
    places = [getattr(given, "folder", given) for given in folders]
    if None in places:
        raise InputError("this run wrote no folder to report on; run it with out=FOLDER")
    paths = [Path(place) for place in places]  # type: ignore[arg-type]
    if not paths:
        raise InputError("give a run folder, a sweep's folder, or several runs to compare")
    if len(paths) > 1:
        return _compare(paths, folder.unused("comparison") if out is None else Path(out))
    if out is not None:
        raise InputError("--out is for comparing runs; one folder's report goes into that folder")
    (path,) = paths
    if not (path / RECORDS).exists():
        page = render(folder.read_summary(path), folder.read_history(path))
        folder.write(path / folder.REPORT, page)
    else:
        records = [record for _, record in sorted(read_records(path).items())]
        if all(record.error for record in records) or not (path / TABLE).exists():
            raise InputError(f"this sweep is unfinished; try fedgd sweep --resume --out {path}")
        write_study(Study(checkpoint.stored_scenario(path).get("title"), records), path)
    return path / folder.REPORT


def write_study(study: Study, path: Path) -> None:
    facts = [record.facts for record in study.done]
    pictures = [plots.frontier(study, path), plots.convergence(study, path)] if study.lines else []
    page = fill(
        "study.html",
        title=study.title or f"A sweep of {' and '.join(map(short, study.keys))}",
        headline=conclusions.headline(study),
        findings=conclusions.findings(study),
        violated=[describe(r) for r in study.done if r.facts["verdict"] == "violated"],
        failures=[(describe(record), record.error) for record in study.failed],
        notes=conclusions.notes(study),
        pictures=pictures,
        table=conclusions.table(study),
        private=study.private,
        credits={fact["credit"]: None for fact in facts},
    )
    folder.write(path / folder.REPORT, page)
    folder.write(path / TABLE, study.to_csv())


def _compare(paths: list[Path], out: Path) -> Path:
    runs = comparison.read_runs(paths)
    summaries = [run.summary for run in runs]
    with folder.held(out, resume=False):
        page = fill(
            "study.html",
            title=f"{count(len(runs), 'run')} compared",
            headline=", ".join(run.name for run in runs),
            findings=comparison.findings(runs),
            violated=[r.name for r in runs if findings.verdict(r.summary) == "violated"],
            failures=[(run.name, run.summary["stopped"]) for run in runs if run.summary["stopped"]],
            notes=comparison.notes(runs),
            pictures=list(filter(None, [comparison.curves(runs, out)])),
            table=comparison.table(runs),
            private=any(summary["privacy"] for summary in summaries),
            credits={summary["data"]["credit"]: None for summary in summaries},
        )
        folder.write(out / folder.REPORT, page)
    return out / folder.REPORT
