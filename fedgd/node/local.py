"""Local steps (FedAvg, FedProx): every client of a chunk trains its own copy of w, in lockstep."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from fedgd.errors import InputError
from fedgd.gradient.batches import Batches, Picks
from fedgd.gradient.perturbations import Perturbation
from fedgd.models.vectors import Vectors
from fedgd.node.hosted import Clip, Hosted
from fedgd.node.layout import Selection, envelope
from fedgd.node.summing import gathered
from fedgd.node.tiers import Tiers
from fedgd.randomness import Floats, Ints, Stream, Streams
from fedgd.rounds.stack import Stack

MAX_DRAWN_ROWS = 250_000_000


def _draw(
    batches: Batches, stream: Stream, clients: Ints, steps: Ints, epochs: int | None
) -> tuple[Picks, Ints]:
    """The batch and the divisor of every local step, one trainee after another."""
    each = np.repeat(clients, steps)
    divisors = batches.divisors[each]
    if batches.full or epochs is None or batches.scheme != "fixed":
        return batches.draw(stream, each), divisors
    # An epoch deals a shuffled client out in batches, of which the last may be short.
    passes = np.repeat(clients[steps > 0], epochs)
    sizes, size = batches.sizes[passes], batches.divisors[passes]
    order = stream.shuffles(sizes)
    length = -(-sizes // size)
    done = divisors * (np.arange(len(each)) - np.repeat(length.cumsum() - length, length))
    counts = np.minimum(divisors, batches.sizes[each] - done)
    return Picks(counts, counts.cumsum() - counts, order), counts


class LocalTraining:
    """One round's local steps. A trainee is one client in one run; they lie as [units, runs]."""

    def __init__(
        self,
        stack: Stack,
        hosted: Hosted,
        streams: Streams,
        clients: Ints,
        present: Ints,
        firsts: Ints,
        tiers: Tiers | None,
    ) -> None:
        """`clients`, `present` and `firsts` are [runs, units], with the largest clients first."""
        estimator, self._hosted, self._streams = stack.first.estimator, hosted, streams
        self._runs, self._firsts = len(clients), firsts.T.ravel()
        steps = estimator.local_steps[clients] * present
        self._longest, self._steps = envelope(steps), steps.T.ravel()
        self._tiers, divisors = tiers, estimator.batches.divisors[clients]
        self.lengths = tiers.rows if tiers else envelope(divisors * present)
        """[units]: about how many rows a step takes."""
        rows = 1 if estimator.batches.full else divisors
        drawn = int((steps * rows).sum())
        if drawn > MAX_DRAWN_ROWS:
            raise InputError(
                f"one round's local steps would draw {drawn:,} rows, and the limit is "
                f"{MAX_DRAWN_ROWS:,}. Lower the local steps, clients.per_round or repeats."
            )
        epochs = stack.first.scenario.clients.local_epochs
        self._visits, self._divisors = _draw(
            estimator.batches, streams("batch"), clients.T.ravel(), self._steps, epochs
        )
        self._first_visit = self._steps.cumsum() - self._steps
        settings = stack.each(
            lambda p: [
                p.scenario.clients.local_step_size,
                p.scenario.model.l2,
                p.scenario.clients.proximal,
            ]
        )
        self._settings = np.broadcast_to(settings, (self._runs, 3)).T
        self._keys = hosted.keys(partial(streams, "dropout"), len(self._visits.counts))
        self._noise: dict[int, Stream] = {}

    def updates(
        self, w: Tensor, units: slice, clip: Clip | None, noise: tuple[Perturbation, Floats] | None
    ) -> Vectors:
        """[runs, units]: w minus where each trainee ends.

        `clip` is on each record, and `noise`, with its scales[runs, units], on each step.
        """
        hosted, runs, longest = self._hosted, self._runs, self._longest[units]
        copies = hosted.copies(w, len(longest))
        least = self._tiers.rows[units.start] if self._tiers else 1
        for step in range(int(longest[0])):
            live = int((longest > step).sum())
            trainees = slice(units.start * runs, (units.start + live) * runs)
            active = self._steps[trainees] > step
            visit = np.where(active, self._first_visit[trainees] + step, 0)
            size, l2, proximal = np.tile(self._settings, live)
            rate = size * active
            rows, weights = self._batches(visit, active, self._firsts[trainees], -rate, least)
            each = clip and replace(clip, bound=clip.bound.expand(runs, 1).repeat(live, 1))
            keys = None if self._keys is None else self._keys[visit]
            pieces = hosted.pieces(rows, weights, len(rate))
            steps = gathered(partial(hosted.gradients, copies.first(len(rate)), each, keys), pieces)
            if not active.all():  # Weights of 0 would not hold back a row that overflows.
                steps = steps.erasing(hosted.tensor(active)[:, None])
            if noise is not None:
                # Added to a large w on its own, the noise could be rounded away and the step not.
                perturbation, scales = noise
                scale = hosted.tensor(scales[:, units][:, :live].T.ravel() * rate)[:, None, None]
                # A stream for each step is read in the units' order, whatever the chunks are.
                if step not in self._noise:
                    self._noise[step] = self._streams("step noise", step)
                noisy = perturbation.apply(steps.dense(), scale, self._noise[step])
                steps = Vectors.of(noisy, steps.places)
            if l2.any() or proximal.any():
                copies.pull(*(hosted.tensor(rate * pull)[:, None] for pull in (l2, proximal)))
            copies.add(steps)
            del steps  # It holds the step's working memory.
        if self._tiers:
            copies.rest(int(longest[0]), int(self._tiers.steps[units.start]))
        return copies.changes()

    def _batches(
        self, visit: Ints, active: Ints, firsts: Ints, rate: Floats, least: int
    ) -> tuple[Ints, Floats]:
        """Each trainee is a group with one unit, whose rows weigh `rate` over its divisor."""
        counts, starts, positions = self._visits
        picks = Picks(counts[visit], starts[visit], positions)
        selection = Selection.of(picks, active[:, None], firsts[:, None])
        return selection.padded((rate / self._divisors[visit])[:, None], slice(None), least)
