"""The only closed loop: observe, attack, defend, act, step, for a whole batch in lockstep."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.watchdog import Watchdog
from robustgate.policy.action_units import random_actions
from robustgate.policy.controller import Controller, Timestep
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import take_rows
from robustgate.threats.attacker import Attacker


@dataclass(frozen=True)
class Step:
    """One step of the running episodes, for whoever watches a rollout."""

    timestep: Timestep
    received: Tensor
    actions: np.ndarray
    rewards: np.ndarray
    states: Sequence[np.ndarray | None]
    """The simulator's own, before the step; empty unless they were asked for."""
    going: np.ndarray
    stats: Sequence[EpisodeStats]
    batch: EpisodeBatch
    places: Sequence[int]
    """Of each row in the batch, which may have ended by now."""
    attacker: Attacker | None


Watcher = Callable[[Step], None]


class StandIn:
    """A controller that never looks. It holds one action in each episode, or acts at random."""

    def __init__(
        self, space: Space, seeds: Sequence[int], held: np.ndarray | None, handover: Sequence[int]
    ) -> None:
        """The victim acts until each episode's step in `handover`."""
        self._space, self._held = space, held
        self._noise = Noise.from_seeds(seeds).fork("random policy")
        self._handover = np.array(handover or [0] * len(seeds))

    def actions(self, step: int, episodes: np.ndarray) -> np.ndarray:
        if self._held is None:
            return random_actions(self._space, self._noise.rows(episodes).fork(step))
        return self._held[episodes]

    def take_over(self, step: int, episodes: np.ndarray, victims: np.ndarray) -> np.ndarray:
        actions, is_ours = victims.copy(), step >= self._handover[episodes]
        actions[is_ours] = self.actions(step, episodes)[is_ours]
        return actions


@torch.no_grad()
def roll_out(
    environment: Environment,
    controller: Controller,
    seeds: Sequence[int],
    attackers: Sequence[Attacker | None] = (None,),
    watchers: Sequence[Watcher] = (),
    with_states: bool = False,
    leaving: int = 0,
    stand_in: StandIn | None = None,
) -> list[EpisodeStats]:
    """The episodes are split into one lane for each attacker.

    With two, the host simulates one lane while a GPU works through the other's attack. A lane
    stops once no more than `leaving` of its episodes still run.
    """
    parts = np.array_split(np.arange(len(seeds)), len(attackers))
    episode_stats, lanes = list[EpisodeStats](), []
    with ExitStack() as stack, blame("the victim crashed"):
        watchdog = stack.enter_context(Watchdog(environment.spec.step_timeout, environment.spec.id))
        for episodes, attacker in zip(parts, attackers, strict=True):
            batch = EpisodeBatch(environment, [seeds[each] for each in episodes], watchdog)
            episode_stats += stack.enter_context(batch).episode_stats
            lanes.append(
                _lane(
                    batch, episodes, controller, attacker, watchers, with_states, leaving, stand_in
                )
            )
        _take_turns(lanes)
    return episode_stats


def _take_turns(lanes: list[Iterator[None]]) -> None:
    while lanes:
        lanes = [lane for lane in lanes if next(lane, "ended") is None]


def _lane(
    batch: EpisodeBatch,
    episodes: np.ndarray,
    controller: Controller,
    attacker: Attacker | None,
    watchers: Sequence[Watcher],
    with_states: bool,
    leaving: int,
    stand_in: StandIn | None,
) -> Iterator[None]:
    noise = Noise.from_seeds([stats.seed for stats in batch.episode_stats], controller.device)
    memory, step = controller.initial_memory(len(batch)), 0
    clean_filters: tuple[Any, ...] = ()
    while len(batch) > leaving:
        clean, now = noise.tensor(batch.observe()), noise.fork(step)
        timestep = Timestep(step, episodes, clean, memory, clean_filters, now.fork("attacker"))
        received = clean if attacker is None else attacker.perturb(timestep, batch)
        decision, perceived = controller.choose(controller.perceive(received, memory, now), now)
        decided = Transfer(decision)
        yield  # the device has its work queued
        try:
            actions = controller.for_environment(decided.result())
        except GateError as error:
            raise GateError(f"{error} at step {step}") from None
        if stand_in:
            actions = batch.permitted(stand_in.take_over(step, episodes, actions))
        if attacker:
            attacker.witness(received, memory, decision, now)
            batch.intend(actions)
            actions = attacker.actuate(timestep, actions, batch)
        memory = controller.commit(perceived, decision.action)
        clean_filters = (
            controller.filter(clean, clean_filters, timestep.noise)[1]
            if attacker
            else memory.filters
        )
        states = batch.states() if with_states else ()
        places, stats = batch.rows, [batch.episode_stats[row] for row in batch.rows]
        rewards, going = batch.step(actions)
        for watch in watchers:
            watch(
                Step(
                    timestep,
                    received,
                    actions,
                    rewards,
                    states,
                    going,
                    stats,
                    batch,
                    places,
                    attacker,
                )
            )
        if not going.all():
            rows = np.flatnonzero(going)
            episodes, noise = episodes[rows], noise.rows(rows)
            memory, clean_filters = take_rows((memory, clean_filters), rows)
            if attacker:
                attacker.keep(rows)
        step += 1


def roll_out_blind(
    environment: Environment, seeds: Sequence[int], stand_in: StandIn
) -> list[EpisodeStats]:
    """Play a stand-in alone. Nothing is observed, and so nothing is rendered."""
    step = 0
    with EpisodeBatch(environment, seeds) as batch:
        while len(batch):
            batch.step(batch.permitted(stand_in.actions(step, np.array(batch.rows))))
            step += 1
    return batch.episode_stats


class Transfer:
    """A decision on its way to the host. Waiting for it does not wait for work queued later."""

    def __init__(self, decision: Decision) -> None:
        self._decision, self._arrived = decision, None
        if decision.action.is_cuda:
            parts = (decision.action, decision.logits, decision.mean)
            copies = [x if x is None else x.to("cpu", non_blocking=True) for x in parts]
            self._decision = type(decision)(*copies)  # type: ignore[arg-type]
            self._arrived = torch.cuda.current_stream(decision.action.device).record_event()

    def result(self) -> Decision:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._decision
