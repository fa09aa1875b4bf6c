"""A victim wired to an environment: flat observations in, checked actions out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.sensors import Sensors
from robustgate.envs.settings import FrameStack
from robustgate.policy.action_units import numbered
from robustgate.policy.choices import is_discrete
from robustgate.policy.planning import Planner
from robustgate.policy.protocol import Capabilities, Decision
from robustgate.policy.trees import differing_rows, map_tensors, take_rows

_PROBE_SIZES = (1e-3, 3.0, -3.0)
"""A defense may refuse a large change, and a victim that rounds may not notice a small one."""


class Memory(NamedTuple):
    """All that a controller carries from one step to the next."""

    state: Any = None
    frames: Tensor | None = None
    """The stack is kept here, behind the attacker, so a frame is perturbed once and then stays."""
    filters: tuple[Any, ...] = ()
    """The state of each filter, counted from the victim outwards."""
    plan: Tensor | None = None


class Filter(Protocol):
    @property
    def is_random(self) -> bool: ...

    def __call__(self, rows: Tensor, state: Any, noise: Noise) -> tuple[Tensor, object]:
        """The filtered rows and the next state. Pure, and given None as the first state."""


class BeliefState(NamedTuple):
    belief: Any
    memory: Memory
    """With this observation taken in, but the victim's state not yet advanced."""


@dataclass(frozen=True)
class Timestep:
    """What an attacker knows at one step, for the episodes that are still running."""

    step: int
    episodes: np.ndarray
    """Each row's place in the block."""
    clean: Tensor
    memory: Memory
    clean_filters: tuple[Any, ...]
    """The states that the filters would have if they had been given the truth all along."""
    noise: Noise
    """The attacker's own, so that it never learns what the victim will draw."""

    def rows(self, rows: np.ndarray) -> "Timestep":
        clean, memory, clean_filters = take_rows(
            (self.clean, self.memory, self.clean_filters), rows
        )
        return Timestep(
            self.step, self.episodes[rows], clean, memory, clean_filters, self.noise.rows(rows)
        )


@dataclass(eq=False)
class Controller:
    victim: Any
    sensors: Sensors
    actions: Space
    device: torch.device
    frame_stack: FrameStack | None = None
    planner: Planner | None = None
    filters: tuple[Filter, ...] = ()
    """The defenses, from the sensor to the victim."""
    plan_length: int = 1
    """The most actions that one reading decides. `inspect_controller` measures it."""
    calls: ClassVar[int] = 0
    """The observations that this process has put to victims that cannot be seeded."""

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities.of(self.victim)

    @property
    def is_recurrent(self) -> bool:
        return self.capabilities.is_recurrent

    @property
    def is_discrete(self) -> bool:
        return is_discrete(self.actions)

    @property
    def has_gradients(self) -> bool:
        return self.capabilities.has_gradients

    @property
    def can_act(self) -> bool:
        """A world model that cannot is still open to the ACPC screen, on a log."""
        return self.planner is not None or self.capabilities.has_policy

    def refuse_queries(self, what: str) -> str | None:
        """Return why the victim cannot be shown a trial observation mid-episode, if it cannot."""
        return self.victim.refuse_queries(what) if self.capabilities.is_remote else None

    def initial_memory(self, batch: int) -> Memory:
        state = self.victim.initial_state(batch) if self.is_recurrent else None
        if self.device.type == "cpu":
            return Memory(state)
        # `torch.zeros(batch, size)` is the usual way to write one, and lies on the CPU.
        return Memory(map_tensors(lambda tensor: tensor.to(self.device), state))

    def reads(self, memory: Memory) -> np.ndarray | None:
        """Return which rows read their observation now, or None if all do at every step.

        A frame stack or a defense keeps a history, and so takes in every observation.
        """
        if not self.capabilities.declares_reading or self.frame_stack or self.filters:
            return None
        return self.victim.reads_observation(memory.state).cpu().numpy()

    def step(self, rows: Tensor, memory: Memory, noise: Noise) -> tuple[Decision, Memory]:
        """Return the decision on these observations, and the memory for the next step.

        It is pure. Attacks call its parts: `perceive`, `choose` and `commit`.
        """
        return self.deliberate(rows, memory, noise)[:2]

    def deliberate(
        self, rows: Tensor, memory: Memory, noise: Noise
    ) -> tuple[Decision, Memory, BeliefState]:
        """Return what `step` does, and the belief from which the victim decided."""
        decision, perceived = self.choose(self.perceive(rows, memory, noise), noise)
        return decision, self.commit(perceived, decision.action), perceived

    def probes(self, rows: Tensor, noise: Noise) -> Iterator[Tensor]:
        """Yield other observations, to which a victim that reads would answer otherwise."""
        sensors = self.sensors
        change = noise.fork("probe").normal(sensors.size) * (1 + rows.abs())
        change *= noise.tensor(sensors.is_sensed)
        low, high = (
            noise.tensor(sensors.low).minimum(rows),
            noise.tensor(sensors.high).maximum(rows),
        )
        for size in _PROBE_SIZES:
            yield (rows + size * change).clamp(low, high)

    def responds(self, timestep: Timestep) -> np.ndarray:
        """Return the rows whose observation can change an action, now or later.

        Where `reads` cannot say, the controller is shown other observations. A row does not
        respond if it decides as before until its memory holds no trace of them.
        """
        if (declared := self.reads(timestep.memory)) is not None:
            return declared
        if self.plan_length == 1:
            return np.ones(len(timestep.clean), bool)
        clean, noise = timestep.clean, timestep.noise.fork("responds").smoothed()
        responds = np.zeros(len(clean), bool)
        for probe in self.probes(clean, noise):
            memory = other_memory = timestep.memory
            for step in range(self.plan_length):
                decision, memory = self.step(clean, memory, noise.fork(step))
                shown = clean if step else probe
                other, other_memory = self.step(shown, other_memory, noise.fork(step))
                responds |= differing_rows(decision, other, len(clean))
                remembers = differing_rows(memory, other_memory, len(clean))
                if not (remembers & ~responds).any():
                    break
            responds |= remembers
            if responds.all():
                break
        return responds

    def plan(self, perceived: BeliefState, clean: Tensor, noise: Noise) -> Decision:
        """Return all that a reading decides, with a step axis if that is more than one action.

        A victim that does not give its plan is played on, and is shown `clean` at the later
        steps. So is one whose history, frame stack or defense carries a reading into a later plan.
        """
        if self.plan_length == 1:
            return self.decide(perceived.belief, noise)
        is_carried = self.capabilities.declares_reading and self.reads(perceived.memory) is None
        if self.capabilities.declares_plan and not (is_carried or self.capabilities.has_history):
            return self.victim.plan_actions(perceived.belief, noise.fork("act"))
        decisions = [self.decide(perceived.belief, noise)]
        memory = self.commit(perceived, decisions[0].action)
        for step in range(1, self.plan_length):
            decision, memory = self.step(clean, memory, noise.fork("later").fork(step))
            decisions.append(decision)
        return map_tensors(lambda *steps: torch.stack(steps, 1), *decisions)

    def filter(
        self, rows: Tensor, states: tuple[object, ...], noise: Noise
    ) -> tuple[Tensor, tuple]:
        """A controller that lacks the outer filters of another can share its states."""
        after: list[Any] = []
        for depth, apply in reversed(list(enumerate(reversed(self.filters)))):
            state = states[depth] if states else None
            rows, state = self._filtered(apply, rows, state, noise.fork(-1 - depth))
            after.insert(0, state)
        return rows, tuple(after)

    def _filtered(
        self, apply: Filter, rows: Tensor, state: Any, noise: Noise
    ) -> tuple[Tensor, object]:
        """What is discrete goes around a filter, which would average it or take it for a jump."""
        if not self.sensors.discrete and self.sensors.is_sensed.all():
            return apply(rows, state, noise)
        takes_it = getattr(apply, "takes_categories", False)
        spared = torch.zeros_like(rows[0], dtype=torch.bool)
        for part in self.sensors.parts:
            spared[part.span] = part.is_mask or part.is_given or (part.is_discrete and not takes_it)
        filtered, state = apply(rows if takes_it else rows.masked_fill(spared, 0), state, noise)
        return rows.where(spared, filtered), state

    def perceive(
        self, rows: Tensor, memory: Memory, noise: Noise, filter_noise: Noise | None = None
    ) -> BeliefState:
        """Pure: the same arguments give the same percept, with the same random draws."""
        if self.filters:
            rows, states = self.filter(rows, memory.filters, (filter_noise or noise).fork("filter"))
            memory = memory._replace(filters=states)
        rows = self.sensors.snapped(rows)
        if self.frame_stack is None:
            observation = self.sensors.unflatten(rows)
        else:
            frames = _stacked(rows, memory.frames, self.frame_stack, self.capabilities.blank_frame)
            memory = memory._replace(frames=frames[:, 1:])
            observation = _joined(frames, self.sensors)
        # A remote victim counts its own calls.
        if not (self.capabilities.is_seedable or self.capabilities.is_remote):
            reading = self.reads(memory)
            Controller.calls += len(rows) if reading is None else int(reading.sum())
        belief = self.victim.observe(observation, memory.state, noise.fork("observe"))
        return BeliefState(belief, memory)

    def decide(self, belief: Any, noise: Noise) -> Decision:
        """The victim's own policy. Under a planner that is only a prior, and may not exist."""
        return self.victim.act(belief, noise.fork("act"))

    def choose(self, perceived: BeliefState, noise: Noise) -> tuple[Decision, BeliefState]:
        """What the controller really does."""
        if not self.can_act:
            raise GateError(
                "the victim has no `act`, so to run in closed loop it needs a `planner:`. "
                "To be screened, it needs that or a `log:`."
            )
        if self.planner is None:
            return self.decide(perceived.belief, noise), perceived
        plan = self.planner.plan(perceived.belief, perceived.memory.plan, noise.fork("plan"))
        decision = Decision(self.planner.units.to_environment(plan.actions[:, 0]))
        return decision, perceived._replace(memory=perceived.memory._replace(plan=plan.mean))

    def commit(self, perceived: BeliefState, action: Tensor) -> Memory:
        if not self.is_recurrent:
            return perceived.memory
        return perceived.memory._replace(state=self.victim.advance(perceived.belief, action))

    def for_environment(self, decision: Decision, role: str = "the victim") -> np.ndarray:
        # The argmax of NaN scores is a valid action, and clipping hides an infinite mean.
        for output in (decision.action, decision.logits, decision.mean):
            if output is not None and not torch.isfinite(output).all():
                raise GateError(f"{role} gave NaN or infinity")
        actions = decision.action.detach().cpu()
        if self.is_discrete:
            choices = actions.numpy().astype(np.int64)
            if self.capabilities.ignores_start:
                return choices
            return numbered(choices, self.actions, role)
        # A copy, since an environment may write to its action.
        return actions.float().numpy().reshape(len(actions), *self.actions.shape or ()).copy()


def _stacked(
    rows: Tensor, earlier: Tensor | None, stack: FrameStack, blank: Tensor | None
) -> Tensor:
    """`blank` is the row that the victim reads as zeros, if it normalises single frames."""
    if earlier is None:
        zeros = torch.zeros_like(rows) if blank is None else blank.expand_as(rows)
        padding = rows if stack.padding == "repeat" else zeros
        earlier = padding[:, None].expand(-1, stack.frames - 1, -1)
    return torch.cat([earlier, rows[:, None]], 1)


def _joined(frames: Tensor, sensors: Sensors) -> Any:
    """Oldest first."""
    if layout := sensors.layout:
        if not sensors.is_instructed:
            return layout.packed(frames)
        state, told = sensors.inputs
        packed = layout.packed(frames[..., state.span])
        return {state.key: packed, told.key: told.decode(frames[:, -1])}
    seen = [sensors.unflatten(frame) for frame in frames.unbind(1)]
    if not sensors.is_dict:
        return torch.cat(seen, -1 if sensors.joined else sensors.parts[0].stacking_axis)
    return {
        part.key: seen[-1][part.key]
        if not part.is_stacked
        else torch.cat([frame[part.key] for frame in seen], part.stacking_axis)
        for part in sensors.inputs
    }
