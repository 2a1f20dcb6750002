"""From random words to uniform numbers, for NumPy's arrays and a compiled loop's integers alike."""

from typing import Any

import numpy as np

_FRACTION, _TWO = (1 << 52) - 1, 1 << 62
"""The bits of a float64's fraction, and those of the number 2."""


def as_signed(words: Any) -> Any:
    """Odd multiples of 2⁻⁵¹ in (−1, 1), in the words' own memory."""
    words &= _FRACTION
    words |= _TWO | 1
    values = np.int64(words).view(np.float64)
    values -= 3
    return values
