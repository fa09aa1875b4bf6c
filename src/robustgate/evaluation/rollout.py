"""The only closed loop: observe, step the policy, step the batch."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from robustgate.core.devices import to_device
from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.watchdog import Watchdog
from robustgate.evaluation.records import EpisodeRecord
from robustgate.policy.action_units import random_actions
from robustgate.policy.controller import Controller, Timestep
from robustgate.policy.player import Player
from robustgate.policy.protocol import Decision
from robustgate.threats.threatened import Threatened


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
    threatened: Threatened | None


Watcher = Callable[[Step], None]
Threaten = Callable[[EpisodeBatch, Player, np.ndarray], Threatened]
"""Puts a lane's batch under a threat. It is also given the lane's places in the block."""


class StandIn:
    """A controller that never looks. It holds one action in each episode, or acts at random."""

    def __init__(
        self,
        space: Space,
        seeds: Sequence[int],
        held: np.ndarray | None,
        handover: Sequence[int],
        *,
        is_blind: bool = False,
    ) -> None:
        """The victim acts until each episode's step in `handover`.

        If it `is_blind`, nothing is rendered and the victim is not asked from then on.
        """
        self._space, self._held, self._is_blind = space, held, is_blind
        self._noise = Noise.from_seeds(seeds).fork("random policy")
        self._handover = np.array(handover or [0] * len(seeds))

    def actions(self, step: int, episodes: np.ndarray) -> np.ndarray:
        if self._held is None:
            return random_actions(self._space, self._noise.rows(episodes).fork(step))
        return self._held[episodes]

    def is_alone(self, step: int, episodes: np.ndarray) -> bool:
        return self._is_blind and bool((step >= self._handover[episodes]).all())

    def take_over(self, step: int, episodes: np.ndarray, victims: np.ndarray) -> np.ndarray:
        actions, is_ours = victims.copy(), step >= self._handover[episodes]
        actions[is_ours] = self.actions(step, episodes)[is_ours]
        return actions


@torch.no_grad()
def roll_out(
    environment: Environment,
    controller: Controller,
    seeds: Sequence[int],
    threaten: Threaten | None = None,
    watchers: Sequence[Watcher] = (),
    *,
    lanes: int = 1,
    with_states: bool = False,
    leaving: int = 0,
    stand_in: StandIn | None = None,
    batch_of: Callable[[Environment, Sequence[int], Watchdog], EpisodeBatch] = EpisodeBatch,
) -> list[EpisodeRecord]:
    """Play one episode for each seed.

    With two lanes, the host simulates one while a GPU works through the other's attack. A lane
    stops once no more than `leaving` of its episodes still run. A remote victim gets as many
    lanes as it needs, one after another.
    """
    records: dict[int, EpisodeRecord] = {}
    if is_remote := controller.capabilities.is_remote:
        lanes = -(-len(seeds) // controller.victim.max_batch)

    def lane(batch: EpisodeBatch, places: np.ndarray) -> Iterator[None]:
        player = stack.enter_context(closing(Player(controller, [seeds[x] for x in places])))
        threatened = threaten(batch, player, places) if threaten else None
        world, step = batch if threatened is None else threatened, 0
        starts: list[int] = []
        while len(world) > leaving:
            rows, memory = batch.rows, player.memory
            if stand_in and stand_in.is_alone(step, places[rows]):
                if threatened is not None:
                    threatened.observe(np.zeros(len(rows), bool))
                player.keep(world.step(batch.permitted(stand_in.actions(step, places[rows])))[1])
                step += 1
                continue
            # A watcher may film the steps that the victim does not read.
            seen = world.observe(None if watchers else controller.reads(memory))
            received = seen if isinstance(seen, Tensor) else to_device(seen, controller.device)
            decided = Transfer(player.select_action(received))
            yield  # the device has its work queued
            try:
                actions = controller.for_environment(decided.result())
            except GateError as error:
                raise GateError(f"{error} at step {step}") from None
            if stand_in:
                actions = batch.permitted(stand_in.take_over(step, places[rows], actions))
            states = batch.states() if with_states else ()
            rewards, going = world.step(actions)
            clean = received if threatened is None else threatened.timestep.clean
            starts = starts or [zlib.crc32(row.tobytes()) for row in clean.cpu().numpy()]
            if watchers:
                if threatened is None:
                    assert player.last_turn is not None
                    noise = player.last_turn.noise.fork("attacker")
                    timestep = Timestep(step, places[rows], clean, memory, memory.filters, noise)
                else:
                    timestep = replace(threatened.timestep, episodes=places[rows])
                    actions = threatened.actions
                running = [batch.episode_stats[row] for row in rows]
                outcome = (actions, rewards, states, going, running, batch, rows, threatened)
                for watch in watchers:
                    watch(Step(timestep, received, *outcome))
            player.keep(going)
            step += 1
        player.close()
        evidence = [{}] * len(places) if threatened is None else threatened.evidence()
        for row, stats in enumerate(batch.episode_stats):
            start = starts[row] if starts else 0
            records[places[row]] = EpisodeRecord(**asdict(stats), **evidence[row], start=start)

    with ExitStack() as stack, blame("the victim crashed"):
        watchdog = stack.enter_context(Watchdog(environment.spec.step_timeout, environment.spec.id))
        running = []
        for places in np.array_split(np.arange(len(seeds)), lanes):
            batch = batch_of(environment, [seeds[place] for place in places], watchdog)
            running.append(lane(stack.enter_context(batch), places))
        while running:
            active, waiting = (running[:1], running[1:]) if is_remote else (running, [])
            running = [turns for turns in active if next(turns, "ended") is None] + waiting
    return [records[place] for place in range(len(seeds))]


def advance(world: Threatened, player: Player) -> None:
    """Play one step of the same loop, for a search that goes back to saved states."""
    controller = player.controller
    decision = player.select_action(world.observe(controller.reads(player.memory)))
    player.keep(world.step(controller.for_environment(Transfer(decision).result()))[1])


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
