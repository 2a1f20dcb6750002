"""The failures that fedgd explains to its user in one message, with no traceback."""

import difflib
from collections.abc import Iterable


class FedgdError(Exception):
    """A run could not be finished. The message names the cause and the remedy."""

    exit_status = 1


class InputError(FedgdError, ValueError):
    """A scenario, file or argument cannot be used as it is."""

    exit_status = 2


class BudgetError(FedgdError):
    """The privacy budget does not pay for what was asked."""

    exit_status = 2


class DivergenceError(FedgdError):
    """The iterate stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a run between two rounds, and what was done has been saved."""


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def nearest(word: object, choices: Iterable[object]) -> str:
    """The choice that is spelled most like `word`, or "" when there is none."""
    matches = difflib.get_close_matches(str(word), [str(c) for c in choices], n=1, cutoff=0)
    return matches[0] if matches else ""
