"""ACPC, pair distances and diagnostics for every history of a screen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from robustgate.checks.screen.settings import Screen
from robustgate.core.errors import GateError, blame
from robustgate.core.isolation import isolated
from robustgate.core.noise import Noise
from robustgate.envs.logs.reading import Windows
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.evaluation.runner import Runner
from robustgate.policy.action_units import random_actions
from robustgate.policy.controller import Controller, Timestep
from robustgate.policy.protocol import WorldModel
from robustgate.policy.trees import take_rows
from robustgate.stats import acpc as formulas
from robustgate.stats.acpc import PlanCosts
from robustgate.threats.base import Context, Hooks, Lab, Stored, Threat
from robustgate.threats.objectives import imagine, require_objective

_CANDIDATES, _ELITE_SHARE = 32, 1 / 8


@dataclass
class Exposure:
    """What the shift really did."""

    changed: int = 0
    blind: int = 0
    steps: int = 0
    last: Timestep | None = None


@dataclass
class Histories:
    """One batch of windows, before one controller."""

    controller: Controller
    screen: Screen
    windows: Windows
    rows: np.ndarray
    seed: int
    seen: np.ndarray | None = None
    """Other windows, whose observations take the place of these ones' own."""
    actions: Tensor = field(init=False)
    """Shaped (history, step, ...)."""

    def __post_init__(self) -> None:
        actions = torch.from_numpy(self.windows.action[self.rows]).to(self.controller.device)
        discrete = self.controller.is_discrete
        self.actions = (
            actions.long() if discrete else actions.float().reshape(*actions.shape[:2], -1)
        )

    @property
    def noise(self) -> Noise:
        """The same for a history's clean and shifted copy, so that no shift gives exactly 0."""
        return Noise.from_seeds(self.rows.tolist(), self.controller.device).fork(self.seed)

    def observed(self, step: int) -> Tensor:
        rows, parts = self.rows if self.seen is None else self.seen, []
        for part in self.controller.sensors.parts:
            array = self.windows.array_for(part.key)[rows, step]
            flat = array.reshape(len(array), -1).astype(np.float32)
            parts.append(flat / PIXEL_LEVELS if part.is_image else flat)
        return torch.from_numpy(np.concatenate(parts, 1)).to(self.controller.device)

    def beliefs(
        self, shift: Hooks | None = None, draw: int = 0, exposure: Exposure | None = None
    ) -> Iterator[Any]:
        """After each observation of the window, with the recorded actions in between."""
        controller, places = self.controller, np.arange(len(self.rows))
        memory, clean_filters = controller.initial_memory(len(places)), tuple[Any, ...]()
        for step, action in enumerate(self.actions.unbind(1)):
            rows, now = self.observed(step), self.noise.fork(step)
            if shift and exposure:
                timestep = Timestep(
                    step, places, rows, memory, clean_filters, now.fork(f"attacker {draw}")
                )
                rows, blind = shift.observation(timestep), shift.blind
                shift.remember(timestep, rows)
                clean_filters = controller.filter(timestep.clean, clean_filters, timestep.noise)[1]
                exposure.changed += int((rows != timestep.clean).any(1).sum())
                exposure.blind += 0 if blind is None else int(blind.sum())
                exposure.steps, exposure.last = exposure.steps + len(rows), timestep
            perceived = controller.perceive(rows, memory, now)
            yield perceived.belief
            with self._taking_actions():
                memory = controller.commit(perceived, action)

    def start(self, *shifted: Any) -> Any:
        """The belief at the end of the context."""
        return next(islice(self.beliefs(*shifted), self.screen.context - 1, None))

    def _taking_actions(self) -> Any:
        size = tuple(self.actions.shape[2:])
        return blame(f"the victim cannot take the log's actions, which have the shape {size}")

    def imagined(self, belief: Any) -> np.ndarray:
        """From the end of the context, under the recorded actions."""
        actions = self.actions[:, self.screen.context - 1 : -1].unbind(1)
        with self._taking_actions():
            return finite(imagine(self.controller.victim, belief, actions, self.noise.fork("on")))

    def plan_costs(self, clean: object, shifted: object, goal: np.ndarray) -> PlanCosts:
        """Of random candidates, as a planner's first round draws them."""
        controller, copies = self.controller, np.arange(len(self.rows)).repeat(_CANDIDATES)
        seeds = (self.rows[:, None] * _CANDIDATES + np.arange(_CANDIDATES)).ravel().tolist()
        draws = Noise.from_seeds(seeds).fork(self.seed)
        actions = [
            torch.from_numpy(random_actions(controller.actions, draws.fork(step)))
            .to(self.actions)
            .reshape(len(copies), *self.actions.shape[2:])
            for step in range(self.screen.horizon)
        ]

        def last(belief: Any) -> np.ndarray:
            noise = self.noise.fork("on").rows(copies)
            latents = imagine(controller.victim, take_rows(belief, copies), actions, noise)
            return finite(latents[:, -1]).reshape(len(self.rows), _CANDIDATES, -1)

        return PlanCosts.of(last(clean), last(shifted), goal)

    @property
    def elites(self) -> int:
        planner = self.controller.planner
        share = planner.spec.elites / planner.spec.samples if planner else _ELITE_SHARE
        return int(np.clip(round(share * _CANDIDATES), 1, _CANDIDATES - 1))


def finite(latents: Tensor) -> np.ndarray:
    if not latents.isfinite().all():
        raise GateError("the victim gave NaN or infinity")
    return latents.double().cpu().numpy()


_BATCH, _AUDITED_STATES = 50, 16


@dataclass(frozen=True)
class Measured:
    by_history: dict[str, np.ndarray]
    pairs: np.ndarray
    """Rows of an anchor and its partner."""
    pair_distances: np.ndarray
    exposure: Exposure
    weakness: str | None
    """The audit's sign, where the shift is an attack."""


@dataclass(frozen=True)
class Screening:
    """It is also the `Lab` of its shift, as far as a log can stand for episodes."""

    runner: Runner
    screen: Screen
    windows: Windows
    ignores: int = 0
    _exposure: Exposure = field(default_factory=Exposure)

    def measure(self) -> Measured:
        controller, count = self.runner.shipped, len(self.windows.episodes)
        require_dynamics(controller)
        if self.screen.aim:
            require_objective(self.screen.aim, controller)
        exposure = self._exposure
        with isolated(0), torch.no_grad(), blame("the victim crashed"):
            batches = [self._batch(rows, exposure) for rows in _batches(count)]
            futures, figures = zip(*batches, strict=True)
            pairs = self._pairs()
            distances = self._pair_distances(pairs, np.concatenate(futures))
            is_audited = self.screen.budget and self.runner.sampling.audit
            weakness = self._attack.audit(self._context, cast(Lab, self)) if is_audited else None
        by_history = {key: np.concatenate([batch[key] for batch in figures]) for key in figures[0]}
        return Measured(by_history, pairs, distances, exposure, weakness)

    def _histories(self, rows: np.ndarray) -> Histories:
        seed = self.runner.sampling.seed
        return Histories(self.runner.shipped, self.screen, self.windows, rows, seed)

    @cached_property
    def _attack(self) -> Threat:
        attack = self.screen.attack
        return (
            attack.model_copy(update={"horizon": self.screen.horizon})
            if self.screen.aim
            else attack
        )

    @cached_property
    def _context(self) -> Context:
        context = Context(
            self.screen.budget, self.screen.aim, self.runner.controller((), self.ignores)
        )
        return replace(context, prepared=self._attack.prepare(context, cast(Lab, self)))

    @property
    def largest_block(self) -> int:
        return _BATCH

    def deviations(self) -> list[float]:
        everything = self._histories(np.arange(len(self.windows.episodes)))
        return everything.observed(0).std(0).tolist()

    def states(self) -> Timestep:
        last = self._exposure.last
        assert last is not None
        return last.rows(np.arange(min(_AUDITED_STATES, len(last.episodes))))

    def once(self, name: str, measure: Callable[[], Stored], *, scheduled: bool = True) -> Stored:
        return measure()

    def _shift(self, histories: Histories, draw: int) -> Hooks | None:
        noise = histories.noise.fork(f"shift {draw}")
        return self._attack.reset(self._context, noise) if self.screen.budget else None

    def _batch(self, rows: np.ndarray, exposure: Exposure) -> tuple[np.ndarray, dict]:
        histories, screen, protocol = self._histories(rows), self.screen, self.screen.protocol
        start, *later = islice(histories.beliefs(), screen.context - 1, None)
        latents = [histories.controller.victim.latent(each).flatten(1) for each in (start, *later)]
        observed, clean = finite(torch.stack(latents, 1)), histories.imagined(start)
        draws = []
        for draw in range(screen.draws):
            belief = histories.start(self._shift(histories, draw), draw, exposure)
            shifted = histories.imagined(belief)
            errors = [formulas.acpc(each, observed[:, 1:], protocol) for each in (clean, shifted)]
            costs = histories.plan_costs(start, belief, observed[:, -1])
            draws.append(
                {
                    "acpc": formulas.acpc(clean, shifted, protocol),
                    "acpc_by_step": formulas.step_distances(clean, shifted),
                    "error_change": np.abs(errors[1] - errors[0]),
                    "cost_change": np.abs(costs.shifted - costs.clean).mean(1),
                    "cost_bound": costs.bound.mean(1),
                    "winner_certified": costs.certified(1),
                    "elites_certified": costs.certified(histories.elites),
                }
            )
        means = {key: np.mean([sample[key] for sample in draws], axis=0) for key in draws[0]}
        return clean, means | {"motion": formulas.motion_scale(observed)}

    def _pairs(self) -> np.ndarray:
        episodes, states, labels = (
            self.windows.episodes,
            self.windows.end_states,
            self.screen.labels,
        )
        if states is not None and labels is not None:
            if max(labels) >= states.shape[1]:
                raise GateError(f"labels: the state has the coordinates 0 to {states.shape[1] - 1}")
            pairs = formulas.labelled_neighbours(states, labels)
            if not len(pairs):
                raise GateError(
                    "no history has a near neighbour with another label, so SR has no value"
                )
            return pairs
        # Two moments of one episode may well be the same state, so partners come from others.
        owners = episodes if episodes.min() < episodes.max() else np.arange(len(episodes))
        random = np.random.default_rng([self.runner.sampling.seed, 1])
        anchors = np.resize(random.permutation(len(owners)), self.screen.pairs)
        partners = [random.choice(np.flatnonzero(owners != owners[each])) for each in anchors]
        return np.stack([anchors, partners], 1)

    def _pair_distances(self, pairs: np.ndarray, futures: np.ndarray) -> np.ndarray:
        """A partner takes its anchor's actions and random draws, so only what it sees can differ.

        Otherwise a model that ignores its observations would look as if it told states apart.
        """
        distances = []
        for rows in _batches(len(pairs)):
            anchors, partners = np.ascontiguousarray(pairs[rows].T)
            histories = replace(self._histories(anchors), seen=partners)
            other = histories.imagined(histories.start())
            distances.append(formulas.acpc(futures[anchors], other, self.screen.protocol))
        return np.concatenate(distances)


def _batches(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // _BATCH))


def require_dynamics(controller: Controller) -> None:
    if not isinstance(controller.victim, WorldModel):
        raise GateError("acpc_screen needs a victim with dynamics: `latent` and `predict`")
