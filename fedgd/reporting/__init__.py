"""Reports, made from a run's summary and history alone."""

import os
from pathlib import Path

from fedgd import folder
from fedgd.errors import InputError
from fedgd.reporting.page import render

__all__ = ["render", "report"]


def report(*folders: str | os.PathLike[str]) -> Path:
    """Write a run folder's report.html again, and return its path."""
    if len(folders) != 1:
        raise InputError("give one run folder")
    path = Path(folders[0])
    page = render(folder.read_summary(path), folder.read_history(path))
    folder.write(path / folder.REPORT, page)
    return path / folder.REPORT
