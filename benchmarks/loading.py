"""Loading a CSV file of a million rows and 50 columns, beside DuckDB reading it alone.

    python benchmarks/loading.py [--rows N] [--report]

Each figure is the best of three fresh processes, without their imports. `--report` also takes the
file through `fedgd run` to its report. The exit status is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

TIMED = """
import sys, time
import duckdb, numpy
import fedgd.data.readers.delimited
from fedgd.data import load_federation
from fedgd.scenario import Scenario
path, start = sys.argv[1], time.perf_counter()
{}
print("\\n", time.perf_counter() - start)
"""
BARE = "duckdb.read_csv(path).fetchnumpy()"
LOAD = "load_federation(Scenario(data=dict(source=path, target='label')))"


def write_table(path: Path, rows: int) -> None:
    """46 numeric columns, one of them with gaps, three of text, and a label."""
    numbers = ", ".join(f"round(random() * 100, 4) x{i}" for i in range(45))
    words = ", ".join(f"'kind-' || floor(random() * {k})::INT k{k}" for k in (2, 3, 4))
    with duckdb.connect() as database:
        database.execute("SELECT setseed(0)")
        database.execute(
            f"COPY (SELECT *, CASE WHEN x0 + x1 + 50 * random() > 125 THEN 'yes' ELSE 'no' END"
            f" AS label FROM (SELECT {numbers}, CASE WHEN random() > 0.05 THEN random() END gaps,"
            f" {words} FROM range({rows}))) TO '{path}'"
        )


def measure(*arguments: str) -> tuple[str, float]:
    """A fresh Python's output, and its peak memory in GB."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def best(statement: str, path: Path) -> tuple[float, float]:
    runs = [measure("-c", TIMED.format(statement), str(path)) for _ in range(3)]
    return min(float(output.split()[-1]) for output, _ in runs), max(memory for _, memory in runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        whole, tenth = Path(name, "whole.csv"), Path(name, "tenth.csv")
        write_table(whole, options.rows)
        write_table(tenth, options.rows // 10)
        bare, _ = best(BARE, whole)
        loading, memory = best(LOAD, whole)
        small, _ = best(LOAD, tenth)
        print(f"{options.rows:,} rows, {whole.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores")
        print(f"DuckDB alone {bare:.2f} s; loading {loading:.2f} s; a tenth {small:.2f} s")
        figures = [
            ("loading / DuckDB alone", loading / bare, 2),
            ("loading / a tenth of the rows", loading / small, 12),
            ("peak GB while loading", memory, 3),
        ]
        if options.report:
            scenario = Path(name, "scenario.toml")
            scenario.write_text('[data]\nsource = "whole.csv"\ntarget = "label"\n')
            start = time.perf_counter()
            _, memory = measure("-m", "fedgd", "run", str(scenario), "--out", f"{name}/run")
            print(f"CSV to report {time.perf_counter() - start:.0f} s")
            figures.append(("peak GB from CSV to report", memory, 3))
    for what, value, most in figures:
        print(f"{what:32} {value:6.2f}  (at most {most}){'' if value <= most else '  MISSED'}")
    return int(any(value > most for _, value, most in figures))


if __name__ == "__main__":
    sys.exit(main())
