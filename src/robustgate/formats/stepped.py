"""Runs many episodes through an export that takes one, with any state that it carries.

A `Call` takes the observation's arrays and then the state's, and returns the output and then the
next state. `one_by_one` and `at_once` take and return the same tensors *stacked*: with a new first
axis for the episodes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.formats.conventions import Trace
from robustgate.formats.graph import Graph, Input
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Decision, Observation

Call = Callable[..., list[Tensor]]
Trial = tuple[list[Tensor], list[Tensor]]
"""Stacked arguments, and what one call for each episode made of them."""

_MOST_LAYOUTS = 16
_ROUNDING = 2e-5


def one_by_one(call: Call, *stacked: Tensor) -> list[Tensor]:
    answers = [call(*row) for row in zip(*stacked, strict=True)]
    return [torch.stack(column) for column in zip(*answers, strict=True)]


def at_once(call: Call, state_axes: Sequence[int], *stacked: Tensor) -> list[Tensor]:
    """In one call, with the episodes along each tensor's own axis of length 1."""
    axes = [0] * (len(stacked) - len(state_axes)) + list(state_axes)
    given = [x.squeeze(axis + 1).movedim(0, axis) for x, axis in zip(stacked, axes, strict=True)]
    answers = zip(call(*given), [0, *state_axes], strict=True)
    return [tensor.movedim(axis, 0).unsqueeze(axis + 1) for tensor, axis in answers]


def layouts(state: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    """Where each tensor of a state might have its batch. An RNN's is after its layers."""
    ones = [[x for x in reversed(range(tensor.ndim)) if tensor.shape[x] == 1] for tensor in state]
    return islice(product(*ones), _MOST_LAYOUTS)


def is_close(given: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Relative to the largest value of each, where that is above 1."""
    return all(
        one.shape == other.shape
        and bool((one.double() - other.double()).abs().max() <= tolerance * _size(other))
        for one, other in zip(given, expected, strict=True)
    )


def _size(values: Tensor) -> float:
    return max(1.0, float(values.double().abs().max()))


@torch.no_grad()
def is_faithful(run: Call, trials: Sequence[Trial]) -> bool:
    """Whether it answers as single calls do, at any batch size and beside any other episodes."""
    try:
        return all(
            is_close(run(*(x[:count] for x in arguments)), [x[:count] for x in answers], _ROUNDING)
            for arguments, answers in trials
            for count in (1, 2, 3, len(answers[0]))
        ) and _keeps_episodes_apart(run, trials[-1][0])
    except Exception:  # each runtime has its own kinds, for a shape that does not fit
        return False


def _keeps_episodes_apart(run: Call, arguments: list[Tensor]) -> bool:
    """Huge values trip a branch that a whole batch shares, and NaN spreads through any sum."""
    usual = run(*arguments)
    for value, row in product((1e6, -1e6, torch.nan), (0, -1)):
        beside = run(*map(partial(_alone_among, value, row), arguments))
        if not all(torch.equal(x[row], y[row]) for x, y in zip(usual, beside, strict=True)):
            return False
    return True


def _alone_among(value: float, row: int, stacked: Tensor) -> Tensor:
    others = torch.full_like(stacked, value) if stacked.is_floating_point() else stacked.flip(0)
    others[row] = stacked[row]
    return others


class Answer(NamedTuple):
    output: Tensor
    state: list[Tensor]


class Stepped(Graph):
    """As a plain module, it gives the first step of an episode."""

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Input],
        keys: Sequence[str] | None,
        start: Sequence[Tensor],
        trace: Callable[..., Trace] | None = None,
    ) -> None:
        """`start` is one episode's first state, in the shapes that `call` takes."""
        super().__init__(lambda *arrays: call(*arrays)[0], inputs, keys, trace)
        self.call, self.state_size = call, len(start)
        for index, tensor in enumerate(start):
            self.register_buffer(f"start_{index}", tensor)
        self.run: Call = partial(one_by_one, call)
        self.state_axes: tuple[int, ...] | None = None
        """Set once the episodes are known to run as well in one call."""

    @property
    def start(self) -> list[Tensor]:
        return [self.get_buffer(f"start_{index}") for index in range(self.state_size)]

    def initial_state(self, batch: int) -> list[Tensor]:
        return [tensor.expand(batch, *tensor.shape).clone() for tensor in self.start]

    def stacked(self, observation: Observation) -> list[Tensor]:
        """A graph that was exported for a larger batch gets it filled with one episode."""
        arrays = [declared.typed(array) for declared, array in self._arrays(observation)]
        if self._has_no_batch(observation):
            return arrays
        arrays = [
            declared.batched(array) for declared, array in zip(self.inputs, arrays, strict=True)
        ]
        return [tensor[:, None].expand(-1, self._batch, *tensor.shape[1:]) for tensor in arrays]

    @property
    def _batch(self) -> int:
        return next(iter(self.inputs[0].shape), None) or 1

    def answers(self, *stacked: Tensor) -> list[Tensor]:
        return self.run(*stacked)

    def step(self, observation: Observation, state: Sequence[Tensor] | None) -> Answer:
        arrays = self.stacked(observation)
        before = state or self.initial_state(len(arrays[0]))
        output, *after = self.answers(*arrays, *before)
        if [tensor.shape for tensor in after] != [tensor.shape for tensor in before]:
            given, taken = (
                [tuple(tensor.shape[1:]) for tensor in side] for side in (after, before)
            )
            raise GateError(f"the network takes a state of the shapes {taken}, and gives {given}")
        batch = 1 if self._has_no_batch(observation) else self._batch
        return Answer(output[:, 0] if output.shape[1:2] == (batch,) else output, after)

    def forward(self, observation: Observation) -> Tensor:
        return self.step(observation, None).output

    def trace(self, observation: Observation) -> Trace | None:
        arrays = (tensor[0] for tensor in self.stacked(observation))
        return self._trace(*arrays, *self.start) if self._trace else None

    @torch.no_grad()
    def trials(self, observations: Iterable[Observation]) -> list[Trial]:
        """Plays these as the steps of some episodes. None, if the network cannot run on them."""
        trials: list[Trial] = []
        try:
            for arrays in map(self.stacked, observations):
                state = trials[-1][1][1:] if trials else self.initial_state(len(arrays[0]))
                trials.append(([*arrays, *state], self.run(*arrays, *state)))
        except Exception:  # inspecting the victim will say why
            return []
        return trials

    def batch_if_faithful(
        self, widened: Callable[[Sequence[int]], Call], trials: list[Trial]
    ) -> None:
        """`widened` gives a call that may take a batch, on these axes of the state."""
        for axes in layouts(self.start) if trials else ():
            if is_faithful(run := partial(at_once, widened(axes), axes), trials):
                self.run, self.state_axes = run, axes
                return


class RecurrentPolicy(ModulePolicy):
    module: Stepped

    def initial_state(self, batch: int) -> list[Tensor]:
        return self.module.initial_state(batch)

    def observe(self, observation: Observation, state: Any, noise: Noise) -> Answer:
        output, after = self.module.step(self.prepared(observation), state)
        return Answer(output.float(), after)

    def act(self, belief: Answer, noise: Noise) -> Decision:
        return super().act(belief.output, noise)

    def advance(self, belief: Answer, action: Tensor) -> list[Tensor]:
        return belief.state


class RecurrentQNetwork(RecurrentPolicy):
    def q_values(self, belief: Answer) -> Tensor:
        return belief.output
