"""Small tables, and short ways to load them."""

import csv
import io

import numpy as np

from fedgd.data import load_federation
from fedgd.scenario import Scenario

HEADER = ["site", "age", "dose", "colour", "outcome"]
PUBLIC = {
    "target": "outcome",
    "client_column": "site",
    "ranges": {"age": [20, 80], "dose": [-5, 5]},
    "categories": {"colour": ["blue", "green", "red"], "outcome": ["no", "yes"]},
}
PRIVATE = {"epsilon": 1.0}


def patients(count=60, seed=0):
    rng = np.random.default_rng(seed)
    rows = []
    for i in range(count):
        age, dose = int(rng.integers(20, 80)), round(float(rng.normal()), 2)
        outcome = "yes" if dose + (age - 50) / 30 > 0 else "no"
        colour = ["red", "green", "blue"][int(rng.integers(3))]
        rows.append([["north", "south"][i % 2], age, dose, colour, outcome])
    return rows


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def save(path, content):
    text = content if isinstance(content, str | bytes) else as_text(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def scenario(source, privacy=None, clients=None, model=None, **data):
    tables = {"privacy": privacy, "clients": clients or {}, "model": {"name": model}}
    return Scenario(data={"source": source, **data}, **tables)


def load(source, **keys):
    return load_federation(scenario(source, **keys))


def public_part(federation):
    facts = {**vars(federation.facts), "sizes": federation.facts.sizes.tolist()}
    return facts, federation.coding, federation.notes
