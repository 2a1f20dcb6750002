"""The tables that scikit-learn installs, read without the two seconds that importing it takes.

Their ranges are constants, centred on the typical row and about a standard deviation wide on each
side where the tails say little. Short, centred rows keep ‖w*‖ small and the bounds sharp.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedgd.data.sources import Source, assemble
from fedgd.data.table import Column, Table, Words
from fedgd.errors import FedgdError, InputError
from fedgd.scenario import Data

Range = tuple[float, float]

# The ranges of the mean, the standard error and the worst value.
_NUCLEI: dict[str, tuple[Range, Range, Range]] = {
    "radius": ((11, 18), (0.15, 0.65), (12, 21)),
    "texture": ((15, 24), (0.6, 1.8), (19, 32)),
    "perimeter": ((70, 115), (1, 4.5), (75, 140)),
    "area": ((350, 1000), (10, 60), (400, 1350)),
    "smoothness": ((0.08, 0.11), (0.003, 0.01), (0.11, 0.155)),
    "compactness": ((0.05, 0.16), (0.005, 0.045), (0.1, 0.4)),
    "concavity": ((0.01, 0.17), (0, 0.06), (0.07, 0.48)),
    "concave points": ((0.01, 0.09), (0.005, 0.018), (0.06, 0.18)),
    "symmetry": ((0.15, 0.21), (0.01, 0.03), (0.23, 0.35)),
    "fractal dimension": ((0.055, 0.07), (0.001, 0.006), (0.065, 0.1)),
}
_BREAST_CANCER = {
    pattern.format(name): ranges[i]
    for i, pattern in enumerate(("mean {}", "{} error", "worst {}"))
    for name, ranges in _NUCLEI.items()
}
_WINE: dict[str, Range] = {
    "alcohol": (12, 14),
    "malic_acid": (0.8, 3.8),
    "ash": (2, 2.7),
    "alcalinity_of_ash": (15, 24),
    "magnesium": (80, 120),
    "total_phenols": (1.5, 3.1),
    "flavanoids": (0.7, 3.3),
    "nonflavanoid_phenols": (0.2, 0.5),
    "proanthocyanins": (0.8, 2.4),
    "color_intensity": (2, 8),
    "hue": (0.65, 1.25),
    "od280/od315_of_diluted_wines": (1.7, 3.5),
    "proline": (350, 1150),
}
_DIABETES: dict[str, Range] = {
    "age": (25, 75),
    "sex": (1, 2),
    "bmi": (18, 35),
    "bp": (70, 120),
    "s1": (120, 260),
    "s2": (55, 175),
    "s3": (25, 75),
    "s4": (1.5, 6.5),
    "s5": (3.6, 5.7),
    "s6": (70, 115),
}
# Centred on a blank pixel: most are, and at −1 they would lengthen every row and say nothing.
_DIGITS: dict[str, Range] = {
    f"pixel_{row}_{column}": (-16, 16) for row in range(8) for column in range(8)
}

_UCI = "UCI Machine Learning Repository, CC BY 4.0"
CREDITS = {
    "breast-cancer": f"Wolberg, Street and Mangasarian, Breast Cancer Wisconsin, 1995 ({_UCI})",
    "diabetes": "Efron, Hastie, Johnstone and Tibshirani, Least Angle Regression, 2004",
    "digits": f"Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, 1998 ({_UCI})",
    "wine": f"Aeberhard and Forina, Wine, 1991 ({_UCI})",
}
_CLASSIFIED = {  # the file, its header lines, the ranges and the labels
    "breast-cancer": ("breast_cancer.csv", 1, _BREAST_CANCER, ("malignant", "benign")),
    "wine": ("wine_data.csv", 1, _WINE, ("class_0", "class_1", "class_2")),
    "digits": ("digits.csv.gz", 0, _DIGITS, tuple("0123456789")),
}


def bundled(name: str, data: Data) -> Source:
    if data.test is not None:
        raise InputError(f"{name} has no test file; use data.test_fraction")
    spec = find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise FedgdError(f"{name} comes with scikit-learn, which is not installed")
    folder = Path(spec.origin).parent / "datasets" / "data"
    target: Column
    if name == "diabetes":
        features = [*np.loadtxt(folder / "diabetes_data_raw.csv.gz", unpack=True)]
        target = np.loadtxt(folder / "diabetes_target.csv.gz")
        ranges, categories = {**_DIABETES, "target": (0, 350)}, {}
    else:
        file, header, ranges, labels = _CLASSIFIED[name]
        *features, classes = np.loadtxt(folder / file, delimiter=",", skiprows=header, unpack=True)
        target, categories = Words.indexed(classes, labels), {"target": labels}
    table = Table(name, {**dict(zip(ranges, features, strict=False)), "target": target})
    data = data.model_copy(update={"target": data.target or "target"})
    return assemble([table], data.with_defaults(ranges, categories))
