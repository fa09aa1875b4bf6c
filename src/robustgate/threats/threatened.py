"""A batch of episodes under a threat, which is itself a batch.

It applies the threat's hooks on schedule, and keeps the evidence that the threat happened.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.lens import Lens
from robustgate.envs.physics import Start
from robustgate.policy.controller import Controller, Memory, Timestep
from robustgate.policy.player import Player
from robustgate.policy.trees import take_rows
from robustgate.threats.base import Aimable, Context, Hooks, Threat
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.twins import NEGLIGIBLE, CleanTwin, NoisyTwin

_MOST_RECORDED = 256  # numbers in one draw. A bias on a picture has one for each pixel.

Draws = dict[str, float | list[float]]
"""What was drawn for one episode, under keys such as `push.direction`."""


@dataclass(frozen=True)
class _Stage:
    """One part of the threat, at one level."""

    hooks: Hooks
    part: int
    """Its place among those under `after`. The outer threat comes last."""
    episodes: np.ndarray
    """For each episode, whether it has this level."""

    def uses(self, *names: str) -> bool:
        return any(getattr(type(self.hooks), name) is not getattr(Hooks, name) for name in names)


@dataclass(frozen=True)
class Blow:
    """Parts of a threat that strike at one moment of each episode."""

    stages: Sequence[_Stage]
    onsets: np.ndarray
    step_seconds: float


@dataclass
class _Progress:
    """All that changes as the episodes go on."""

    stages: list[_Stage]
    twin: CleanTwin | NoisyTwin | None
    counts: Tensor
    """By part and episode, the steps that were scheduled, changed, and without a gradient."""
    began: np.ndarray
    steps: int = 0
    has_begun: bool = False
    has_acted: bool = False
    clean_filters: tuple[Any, ...] = ()
    due: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))


class Threatened:
    def __init__(
        self,
        batch: EpisodeBatch,
        threat: Threat,
        levels: float | Sequence[float] | np.ndarray,
        schedule: Schedule,
        victim: Player | None = None,
        *,
        draws: Sequence[Mapping[str, Any]] | None = None,
        context: Context | None = None,
        outer: Callable[[Callable[[], Hooks]], Hooks] = lambda build: build(),
    ) -> None:
        """`levels` has a budget or severity for each episode, and 0 leaves that episode clean.

        With a row for each episode, it also has those of the parts under `after`, which come first.
        `draws` replaces what would be drawn for each episode. `context` has what an attacker knows
        of its victim. `outer` may wrap or replace the hooks of the threat itself.
        """
        if victim is None:
            require_no_victim(threat, schedule.temporal)
        environment, cpu = batch.environment, torch.device("cpu")
        unmanned = Controller(None, environment.sensors, environment.actions, cpu)
        controller = victim.controller if victim else unmanned
        seeds = [stats.seed for stats in batch.episode_stats]
        self._batch, self._schedule, self._victim = batch, schedule, victim
        self._noise, self._outer = Noise.from_seeds(seeds, controller.device), len(threat.earlier)
        self.draws: list[Draws] = [{} for _ in seeds]
        context = context or Context(0, None, controller)
        context = replace(context, environment=environment, timetable=schedule.timetable)
        self._parts, self._context = [*(part for part, _ in threat.earlier), threat], context
        table = np.asarray(levels, float)
        if table.ndim < 2:
            own = np.broadcast_to(table, len(seeds))
            table = np.column_stack([*(level * (own > 0) for _, level in threat.earlier), own])
        self._shared: list[object] = [controller, context.controller, controller.sensors]
        stages = self._stages(table, draws, outer)
        shape = (self._outer + 1, len(seeds))
        # On the victim's device, so that counting reads nothing back.
        counts = torch.zeros(*shape, 3, dtype=torch.int64, device=controller.device)
        kind = CleanTwin if controller.capabilities.is_seedable else NoisyTwin
        twin = kind(controller) if victim and not threat.rewrites_text else None
        self._now = _Progress([], twin, counts, np.full(shape, np.inf))
        self._acts = self._remembers = False
        self._begin(stages)

    def _stages(
        self,
        levels: np.ndarray,
        draws: Sequence[Mapping[str, Any]] | None,
        outer: Callable[[Callable[[], Hooks]], Hooks] = lambda build: build(),
    ) -> list[_Stage]:
        stages = []
        for index, (part, column) in enumerate(zip(self._parts, levels.T, strict=True)):
            for level in np.unique(column[column > 0]).tolist():
                context = replace(self._context, budget=level)
                own = self._with_draws(part, context, column == level, draws)

                def build(part: Threat = part, own: Context = own) -> Hooks:
                    return part.reset(own, self._noise)

                hooks = build() if index < self._outer else outer(build)
                stages.append(_Stage(hooks, index, column == level))
                self._shared.append(own)
        return stages

    def _begin(self, stages: Sequence[_Stage]) -> None:
        self._now.stages = sorted([*self._now.stages, *stages], key=lambda stage: stage.part)
        self._acts |= any(stage.uses("action", "dispatch", "physics") for stage in stages)
        self._remembers |= any(stage.uses("remember") for stage in stages)

    def blow(self, levels: np.ndarray, draws: Sequence[Mapping[str, Any]]) -> Blow | None:
        """Prepare parts that have had the level 0, for `add` to bring in later.

        Return None unless each of them does nothing before one moment.
        """
        stages, onsets, seconds = self._stages(levels, draws), np.full(len(levels), np.inf), 0.0
        for stage in stages:
            if stage.hooks.timing is None:
                return None
            steps, seconds = stage.hooks.timing()
            onsets = np.minimum(onsets, np.where(stage.episodes, steps, np.inf))
        return Blow(stages, onsets.astype(int), seconds) if np.isfinite(onsets).all() else None

    def add(self, blow: Blow) -> None:
        """It must come before any of the blow's onsets."""
        self._begin(blow.stages)

    def _with_draws(
        self,
        part: Threat,
        context: Context,
        episodes: np.ndarray,
        given: Sequence[Mapping[str, Any]] | None,
    ) -> Context:
        drawn = part.drawn(context, self._noise)
        for name, values in drawn.items():
            key = f"{part.short_name}.{name}"
            for episode in np.flatnonzero(episodes).tolist():
                if given and key in given[episode]:
                    values[episode] = given[episode][key]
                if values[episode].size <= _MOST_RECORDED:
                    self.draws[episode][key] = values[episode].tolist()
        return replace(context, draws=drawn)

    def __len__(self) -> int:
        return len(self._batch)

    @property
    def rows(self) -> list[int]:
        return self._batch.rows

    @property
    def episode_stats(self) -> list[EpisodeStats]:
        return self._batch.episode_stats

    @property
    def counts(self) -> np.ndarray:
        """By part and episode, the steps that were scheduled, changed, and without a gradient."""
        return self._now.counts.cpu().numpy()

    def evidence(self) -> list[dict[str, Any]]:
        """Return what the threat did in each episode, as the fields of its record."""
        now, counts = self._now, self.counts
        told = {episode: text for stage in now.stages for episode, text in stage.hooks.told.items()}
        swayed = now.has_acted or bool(now.twin and now.twin.has_parted)
        return [
            {
                "scheduled_steps": int(counts[-1, episode, 0]),
                "changed_steps": int(counts[-1, episode, 1]),
                "blind_steps": int(counts[-1, episode, 2]),
                "changed_by_after": counts[:-1, episode, 1].tolist(),
                "onset": int(onset) if np.isfinite(onset) else None,
                "swayed": swayed,
                "draws": self.draws[episode],
                "instruction": told.get(episode),
            }
            for episode, onset in enumerate(now.began.max(0))
        ]

    def sit_out(self) -> bool:
        """Pass over a step if no part would act in it, for a caller that steps the task itself."""
        is_idle = all(stage.hooks.is_idle(self._now.steps) for stage in self._now.stages)
        self._now.steps += is_idle
        return is_idle

    def drop_twin(self) -> None:
        """Stop asking what the victim would decide unharmed, which doubles the first steps."""
        self._now.twin = None

    def save(self) -> object:
        """Return the state between two steps, with the victim's memory and the threat's own."""
        return self._batch.save(), self._victim and self._victim.save(), self._copied(self._now)

    def restore(self, saved: object) -> None:
        assert isinstance(saved, tuple)
        batch, victim, progress = saved
        self._batch.restore(batch)
        if self._victim:
            self._victim.restore(victim)
        self._now = self._copied(progress)

    def _copied(self, progress: _Progress) -> _Progress:
        return copy.deepcopy(progress, {id(shared): shared for shared in self._shared})

    def observe(self, reading: np.ndarray | None = None) -> Any:
        """Return what the victim receives: a tensor on its device, or with no victim an array.

        Rows that are not `reading` are neither rendered nor attacked.
        """
        now, victim = self._now, self._victim
        if not now.has_begun:
            now.has_begun = True
            self._rearrange([stage for stage in now.stages if stage.uses("start")])
        episodes = np.array(self.rows)
        paused = self._pause(episodes)
        reading = reading if reading is None else reading & ~paused
        rows = self._noise.tensor(self._batch.observe(None if self._remembers else reading))
        memory = victim.memory if victim else Memory()
        noise = self._noise.rows(episodes).fork(now.steps).fork("attacker")
        self.timestep = timestep = Timestep(
            now.steps, episodes, rows, memory, now.clean_filters, noise
        )
        now.due = self._schedule.due(timestep, victim.controller if victim else None)
        if victim and reading is None:  # a filmed episode renders what its victim does not read
            reading = victim.controller.reads(memory)
            reading = ~paused if reading is None else reading & ~paused
        lenses: dict[int, Lens] = {}
        self._spared: Tensor | None = None
        # A picture is rendered before anything corrupts it.
        for stage in sorted(now.stages, key=lambda stage: not stage.uses("lens")):
            # The twin is spared the outer threat alone, which no other part may stand in for.
            if stage.part == self._outer and self._spared is None:
                self._spared = timestep.clean
            is_due = now.due & stage.episodes[episodes]
            if reading is not None and stage.uses("observation", "lens"):
                is_due &= reading
            delivered = self._perturbed(stage, timestep, np.flatnonzero(is_due), lenses)
            stage.hooks.remember(timestep, delivered)
            timestep = replace(timestep, clean=delivered)
        self._received = timestep.clean
        return self._received if victim else self._received.numpy()

    def _pause(self, episodes: np.ndarray) -> np.ndarray:
        """Stop the victim's clock in the episodes that wait for a plan, and return those."""
        paused = np.zeros(len(episodes), bool)
        for stage in self._now.stages:
            paused |= stage.episodes[episodes] & stage.hooks.paused(self._now.steps, episodes)
        if self._victim:
            self._victim.paused, self._victim.last_turn = paused, None
        return paused

    def _rearrange(self, stages: Sequence[_Stage]) -> None:
        """All parts that change an episode's start make one change together."""
        now, temporal = self._now, self._schedule.temporal
        if temporal.name != "full" and any(stage.part == self._outer for stage in stages):
            name = self._parts[-1].short_name
            raise GateError(f"{name} acts once, before the first step, so leave out `temporal`")
        for row, episode in enumerate(self.rows if stages else ()):
            start, own = Start(), [stage for stage in stages if stage.episodes[episode]]
            for stage in own:
                start = stage.hooks.start(start, episode)
            if own and self._batch.begin(row, start):
                parts = [stage.part for stage in own]
                now.counts[parts, episode, 1] += 1
                now.began[parts, episode] = 0
                now.has_acted |= self._outer in parts

    def _perturbed(
        self, stage: _Stage, timestep: Timestep, due: np.ndarray, lenses: dict[int, Lens]
    ) -> Tensor:
        if not len(due):
            return timestep.clean
        hooks, noise = stage.hooks, timestep.noise
        targets = timestep if len(due) == len(timestep.episodes) else timestep.rows(due)
        if not hooks.waits:
            np.minimum.at(self._now.began[stage.part], targets.episodes, timestep.step)
        if stage.uses("lens"):
            episodes = targets.episodes.tolist()
            lenses |= {place: hooks.lens(lenses.get(place, Lens()), place) for place in episodes}
            pictures = self._batch.observe_through(due.tolist(), [lenses[x] for x in episodes])
            perturbed = noise.tensor(pictures)
        else:
            perturbed = hooks.observation(targets)
        changed = (perturbed != targets.clean).any(1)
        blind = torch.zeros_like(changed) if hooks.blind is None else hooks.blind
        seen = torch.stack([torch.ones_like(changed), changed, blind], 1).long()
        self._now.counts[stage.part].index_add_(0, noise.tensor(targets.episodes), seen)
        if targets is timestep:
            return perturbed
        return timestep.clean.index_copy(0, noise.tensor(due), perturbed)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Act on the last observation. Return each reward, and whether each episode goes on."""
        now, timestep, victim = self._now, self.timestep, self._victim
        if victim and victim.last_turn and now.twin and self._spared is not None:
            now.twin.follow(self._spared, self._received, victim.last_turn)
            for stage in now.stages:
                spared = replace(timestep, clean=self._spared)
                stage.hooks.follow(spared, victim.last_turn.decision.action)
        self._batch.intend(actions)
        self.actions = self._actuated(actions) if self._acts else actions
        """What the environment received."""
        if victim:
            filters = victim.controller.filter(timestep.clean, now.clean_filters, timestep.noise)
            now.clean_filters = filters[1]
        rewards, going = self._batch.step(self.actions)
        now.steps += 1
        if not going.all():
            now.clean_filters = take_rows(now.clean_filters, np.flatnonzero(going))
            if now.twin:
                now.twin.keep(np.flatnonzero(going))
        return rewards, going

    def _actuated(self, decided: np.ndarray) -> np.ndarray:
        """Return the actions that the environment gets, after any change to its physics."""
        now, timestep, batch, actions = self._now, self.timestep, self._batch, decided
        for stage in reversed(now.stages):  # two may have changed the same thing
            left_out = np.flatnonzero(~now.due & stage.episodes[timestep.episodes])
            if len(left_out):
                stage.hooks.release(timestep, batch, left_out)
        for stage in sorted(now.stages, key=lambda stage: not stage.uses("dispatch")):
            is_own = stage.episodes[timestep.episodes]
            due = np.flatnonzero(now.due & is_own)
            intended, actions = actions, actions.copy()
            is_moved: np.ndarray | bool = False
            if stage.uses("dispatch"):  # what it has delayed outlasts the schedule
                turn, due = self._victim.last_turn if self._victim else None, np.flatnonzero(is_own)
                actions[due] = stage.hooks.dispatch(timestep, turn, intended, now.due & is_own)[due]
            elif len(due):
                targets = timestep if len(due) == len(actions) else timestep.rows(due)
                actions[due] = _checked(stage.hooks.action(targets, intended[due]), intended[due])
                is_moved = stage.hooks.physics(targets, batch, due)
            if len(due):
                changed = timestep.episodes[due][_differing(actions, intended)[due] | is_moved]
                now.counts[stage.part, timestep.noise.tensor(changed), 1] += 1
                np.minimum.at(now.began[stage.part], changed, timestep.step)
                if stage.part == self._outer and not now.has_acted:
                    now.has_acted = bool(np.any(is_moved)) or _matters(actions[due], intended[due])
            stage.hooks.recall(timestep, intended, actions)
        if (is_changed := _differing(actions, decided)).any():  # a stale choice may be masked now
            actions[is_changed] = batch.permitted(actions)[is_changed]
        return actions


def require_applicable(threat: Threat, context: Context) -> None:
    """Raise whatever can be found wrong with a threat before an episode runs."""
    noise = Noise.from_seeds([0], context.controller.device)
    searching = f"the attack {threat.short_name}, nor any other that searches"
    if threat.adapts and (why := context.controller.refuse_queries(searching)):
        raise GateError(why)
    for part, budget in [*threat.earlier, (threat, context.budget)]:
        part.reset(replace(context, budget=budget), noise)
        if isinstance(part, Aimable) and part.is_aimed and not part.searched_draws(context):
            raise GateError(part.nothing_to_aim)


def require_no_victim(threat: Threat, temporal: Temporal) -> None:
    """Refuse a threat that cannot act without a victim."""
    needs = {
        f"the attack {threat.short_name}": threat.adapts,
        "`aim: worst`": threat.has_aimed_part,
        "`aim: learned`": threat.is_trained,
        "`temporal: strategic`": temporal.name == "strategic",
        "`scale: std`": getattr(threat, "scale", None) == "std",
    }
    for what, is_needed in needs.items():
        if is_needed:
            raise GateError(f"{what} needs a victim, and there is none here")


def _checked(actions: np.ndarray, intended: np.ndarray) -> np.ndarray:
    if np.shape(actions) != intended.shape or not np.isfinite(actions).all():
        raise GateError(f"the threat's `action` must give finite actions of shape {intended.shape}")
    return actions


def _differing(actions: np.ndarray, intended: np.ndarray) -> np.ndarray:
    return (actions != intended).reshape(len(actions), -1).any(1)


def _matters(actions: np.ndarray, intended: np.ndarray) -> bool:
    gap = np.abs(actions.astype(float) - intended).max()
    return bool(gap > NEGLIGIBLE * np.abs(intended).max())
