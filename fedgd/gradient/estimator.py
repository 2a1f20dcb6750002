"""How a round's gradient estimate is made, as a value, and the moments that follow from it."""

import math
from dataclasses import dataclass

import numpy as np

from fedgd.gradient.batches import Batches
from fedgd.gradient.cohorts import Cohorts
from fedgd.gradient.moments import Moments
from fedgd.gradient.perturbations import Stage
from fedgd.randomness import Ints


@dataclass(frozen=True, eq=False)
class Estimator:
    """In order: clip records, batch, clip the message, perturb, sum a cohort, add central noise."""

    cohorts: Cohorts
    batches: Batches
    local_steps: Ints
    """For each client."""
    size: int
    """d"""
    record_clip: float = math.inf
    message_clip: float = math.inf
    stages: tuple[Stage, ...] = ()
    """Under record-level privacy, the private stage comes first and is for every local step."""
    central_noise: float = 0.0
    """The standard deviation that the server adds to each coordinate."""

    @property
    def clip(self) -> float:
        return min(self.record_clip, self.message_clip)

    def messages(self, batch: Moments) -> Moments:
        moments = batch.clipped(self.message_clip)
        for stage in self.stages:
            moments = stage.perturbation.moments(moments, stage.scales, self.size)
        return moments

    def worst_messages(self, gradient_bound: float) -> Moments:
        return self.messages(self.batches.worst_moments(min(gradient_bound, self.record_clip)))

    def variance(self, messages: Moments) -> float:
        """σ²"""
        return self.cohorts.variance(messages) + self.size * self.central_noise**2

    def second_moment(self, messages: Moments) -> float:
        """L₀²"""
        return self.cohorts.second_moment(messages) + self.size * self.central_noise**2

    @property
    def sampling_smoothness(self) -> float:
        """(𝓛 − M)/M_rec = max p_i(β_i + ρ(1 − π))/π. inf unless all the noise is additive."""
        additive = all(stage.perturbation.additive for stage in self.stages)
        if not additive or self.clip < math.inf or self.cohorts.quorum:
            return math.inf
        terms = self.cohorts.variance_terms(self.batches.worst_moments(1.0))
        return float(np.max(terms / self.cohorts.shares))
