"""The [noise] and [privacy] tables: what is done to a message before it leaves a client."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedgd.scenario.section import Count, NonNegative, Positive, PositiveOrInfinite, Section


class Noise(Section):
    kind: str = "gaussian"
    """gaussian, laplace, uniform, sphere, rand-k or qsgd. None of them claims any privacy."""
    scale: NonNegative = 0.1
    """Gaussian: the standard deviation. Laplace: the scale. Uniform, sphere: the radius."""
    k: Count | None = None
    """The coordinates that rand-k keeps. Left out: a quarter of them."""
    levels: Count = 4
    """QSGD's number of levels."""


class Privacy(Section):
    epsilon: PositiveOrInfinite | None = None
    """The most that one repeat may spend. inf is the baseline: no noise, all else equal."""
    noise_multiplier: NonNegative | None = None
    """Noise over sensitivity. With `epsilon` too, the run stops before it passes the budget."""
    delta: Annotated[float, Field(strict=True, ge=1e-12, lt=1)] | None = None
    """Left out: 1e-5, or past 10,000 protected units, the power of ten under 0.1/units."""
    unit: Literal["record", "client"] = "record"
    """What is protected: one row, or all of one client's rows."""
    trust: Literal["local", "central", "distributed"] = "local"
    """Who adds the noise: each client, a trusted server, or the clients in shares."""
    mechanism: Literal["gaussian", "laplace", "duchi"] = "gaussian"
    """Laplace and Duchi's randomiser are for local noise only."""
    clip: Literal["unbiased", "accurate"] | Positive = "unbiased"
    """"unbiased" clips at the certified G; "accurate" clips lower and gives up the guarantee."""
    min_clients: Count | None = None
    """Distributed noise: the honest clients that a round is sure to have, or it is called off."""
    backend: Literal["native", "opacus"] = "native"
    """What computes the clipped per-example gradients."""

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("give privacy.epsilon (such as 1.0), privacy.noise_multiplier or both")
        if self.epsilon is not None and not (
            1e-4 <= self.epsilon <= 1e5 or self.epsilon == math.inf
        ):
            raise ValueError("epsilon must be between 0.0001 and 100000, or inf for no noise")
        return self
