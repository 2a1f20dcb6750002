"""torch's recurrent layers, written in linear ones so that vmap and the fast rules cover them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the input's and the hidden state's linear parts, and the state, to the next state."""


def _lstm(given: Tensor, hidden: Tensor, state: State) -> State:
    admit, keep, fresh, show = (given + hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * fresh.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, hidden: Tensor, state: State) -> State:
    width = 2 * state[0].shape[-1]
    reset, keep = (given[..., :width] + hidden[..., :width]).sigmoid().chunk(2, -1)
    fresh = (given[..., width:] + reset * hidden[..., width:]).tanh()
    return (fresh + keep * (state[0] - fresh),)


def _unrolled(
    cell: Cell,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    parameters: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    starts = [first] if isinstance(first, Tensor) else first
    ways = 1 + bidirectional
    each = len(parameters) // (layers * ways)
    time = int(batch_first)
    ends: list[State] = []
    for layer in range(layers):
        x = F.dropout(x, dropout, training and layer > 0)
        outputs = []
        for order in (1, -1)[:ways]:
            from_input, from_hidden, *rest = parameters[len(ends) * each : (len(ends) + 1) * each]
            input_bias, hidden_bias = rest[:2] if biased else (None, None)
            projections = rest[2 * biased :]
            state, steps = tuple(start[len(ends)] for start in starts), []
            for given in F.linear(x, from_input, input_bias).unbind(time)[::order]:
                state = cell(given, F.linear(state[0], from_hidden, hidden_bias), state)
                for projection in projections:
                    state = (F.linear(state[0], projection), *state[1:])
                steps.append(state[0])
            outputs.append(torch.stack(steps[::order], time))
            ends.append(state)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*ends, strict=True))


RECURRENT: dict[Any, Callable[..., tuple[Tensor, ...]]] = {
    torch.lstm: partial(_unrolled, _lstm),
    torch.gru: partial(_unrolled, _gru),
    torch.rnn_tanh: partial(_unrolled, lambda given, hidden, _: ((given + hidden).tanh(),)),
    torch.rnn_relu: partial(_unrolled, lambda given, hidden, _: ((given + hidden).relu(),)),
}
