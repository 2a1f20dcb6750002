"""The names of the built-in data sets."""

BUILT_IN = {
    "breast-cancer": "569 breast masses, 30 measurements of their cells: malignant or benign",
    "diabetes": "442 patients, 10 measurements: the disease's progress after a year (regression)",
    "digits": "1,797 handwritten digits of 8 × 8 pixels: 10 classes",
    "wine": "178 wines, 13 chemical measurements: 3 cultivars",
    "quadratic": "a synthetic bowl with known answers; set its dimension, condition and start",
}


def built_in_name(source: object) -> str | None:
    """The built-in data set that `source` names, if it names one."""
    name = source.replace("_", "-") if isinstance(source, str) else None
    return name if name in BUILT_IN else None
