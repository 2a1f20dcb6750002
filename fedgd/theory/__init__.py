"""What can be certified of the problem, the bounds that follow, and their verdicts."""
