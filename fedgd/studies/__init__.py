"""Questions about many runs: sweeps, comparisons, and a forecast in place of a run."""
