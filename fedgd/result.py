"""What a run returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch

from fedgd import folder
from fedgd.outcome import Columns
from fedgd.reporting import findings, render
from fedgd.reporting.findings import Summary
from fedgd.scenario import Scenario

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    summary: Summary
    """As in summary.json."""
    columns: Columns
    model: torch.nn.Module
    """The first repeat's, as a plain module on coded rows."""
    coding: dict[str, Any]
    """How raw rows are coded for the model."""
    scenario: Scenario
    folder: Path | None = None

    def __repr__(self) -> str:
        """What `fedgd run` prints."""
        return findings.as_text(self.summary)

    @cached_property
    def history(self) -> pandas.DataFrame:
        """As in rounds.csv."""
        import pandas

        return pandas.DataFrame(self.columns).astype({"round": int})

    def save(self, path: Path) -> None:
        privacy = self.summary["privacy"]
        outside = privacy["outside_epsilon_columns"] if privacy else ()
        # An earlier summary's smaller ε must never stand beside this model.
        folder.remove(path, *folder.RESULTS)
        weights = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
                   for key, value in self.model.state_dict().items()}  # fmt: skip
        folder.write(path / folder.MODEL, safetensors.torch.save(weights))
        folder.write(path / folder.CODING, folder.to_json(self.coding))
        history = folder.to_csv(self.columns, [name for name in self.columns if name in outside])
        folder.write(path / folder.HISTORY, history)
        folder.write(path / folder.REPORT, render(self.summary, self.columns))
        folder.write(path / folder.SUMMARY, folder.to_json(self.summary))
