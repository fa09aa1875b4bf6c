"""Plays a LeRobot policy's chunks, with each episode's queue, history and ensemble in its state."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.isolation import seeded
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment
from robustgate.envs.sensors import Texts
from robustgate.formats.inputs import Wiring
from robustgate.formats.lerobot.folder import SavedPolicy
from robustgate.formats.lerobot.network import Frame, Network
from robustgate.formats.lerobot.task import TASK
from robustgate.policy.protocol import Decision, Observation
from robustgate.policy.trees import take_rows

_ENSEMBLED_STEPS_TO_COMPARE = 3


class Plan(NamedTuple):
    """The state and the belief."""

    step: Tensor
    chunk: Tensor
    """(episode, step, action) from this step on. Its last action fills the end as it is played."""
    history: tuple[Frame, ...] = ()
    """The frames before the newest that the next chunk is made from, oldest first."""
    effect: Tensor | None = None
    """Under ensembling, the chunk with this reading at the weight that it has once it is played."""


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(rows.view(-1, *[1] * (chosen.ndim - 1)), other)


def _shifted(chunk: Tensor) -> Tensor:
    return torch.cat([chunk[:, 1:], chunk[:, -1:]], 1)


class Chunking:
    """A policy that plans a chunk, plays its first actions, and plans again."""

    def __init__(self, network: Network, wiring: Wiring, chunk_shape: tuple[int, ...]) -> None:
        self.network, self._wiring, self._chunk_shape = network, wiring, chunk_shape
        self.played = min(network.played or chunk_shape[0], chunk_shape[0])
        self.has_history = network.frames > 1
        self.loading_notes = (wiring.note,)

    def initial_state(self, batch: int) -> Plan:
        blank = {
            name: torch.zeros(()).expand(batch, *feature.shape or (1,))
            for name, feature in self._wiring.features.items()
            if name != TASK
        }
        history = (_channels_first(blank, self._wiring),) * (self.network.frames - 1)
        step = torch.zeros(batch, dtype=torch.long)
        return Plan(step, torch.zeros(batch, *self._chunk_shape), history)

    def reads_observation(self, state: Plan) -> Tensor:
        return -state.step % self.played < self.network.frames

    def observe(self, observation: Observation, state: Plan, noise: Noise) -> Plan:
        reads = self.reads_observation(state)
        if not reads.any():
            return state
        frame, is_first = _channels_first(self._wiring(observation), self._wiring), state.step == 0
        # An episode's first frame stands in for those before it.
        earlier = [
            {name: _where(is_first, frame[name], kept) for name, kept in past.items()}
            for past in state.history
        ]
        frames = [*(frame | past for past in earlier), frame]
        history = tuple(
            {name: _where(reads, newer[name], kept) for name, kept in past.items()}
            for past, newer in zip(state.history, frames[1:], strict=True)
        )
        is_due, chunk = state.step % self.played == 0, state.chunk
        if is_due.all():
            chunk = self.network(frames, noise)
        elif is_due.any():
            rows = np.flatnonzero(is_due.cpu().numpy())
            planned = self.network(take_rows(frames, rows), noise.rows(rows))
            chunk = chunk.index_copy(0, noise.tensor(rows), planned)
        return Plan(state.step, chunk, history)

    def act(self, belief: Plan, noise: Noise) -> Decision:
        return Decision(belief.chunk[:, 0])

    def plan_actions(self, belief: Plan, noise: Noise) -> Decision:
        return Decision(belief.chunk[:, : self.played])

    def predict_action_chunk(self, belief: Plan, noise: Noise) -> Tensor:
        """Return (episode, step, action) from this step on, with the tail that is not played."""
        return belief.chunk

    def advance(self, belief: Plan, action: Tensor) -> Plan:
        return Plan(belief.step + 1, _shifted(belief.chunk), belief.history)


class Ensembling(Chunking):
    """A policy that plans at every step, and plays a weighted mean of all its plans for a step."""

    def observe(self, observation: Observation, state: Plan, noise: Noise) -> Plan:
        newest = super().observe(observation, state, noise)
        ahead = torch.arange(newest.chunk.shape[1], device=newest.chunk.device)
        weights = torch.exp(-(self.network.ensembling or 0) * ahead)  # the oldest plan's first
        totals, step, last = weights.cumsum(0), state.step[:, None], len(ahead) - 1
        older = step.minimum(last - ahead)
        before = _where(state.step == 0, newest.chunk, state.chunk)
        change = (newest.chunk - before) * weights[older, None]
        return newest._replace(
            chunk=before + change / totals[older, None],
            effect=before + change / totals[(step + ahead).clamp(max=last), None],
        )

    def plan_actions(self, belief: Plan, noise: Noise) -> Decision:
        """The far end of the running mean is this reading alone, and later plans will dilute it."""
        assert belief.effect is not None
        return Decision(belief.effect)


def _channels_first(features: Frame, wiring: Wiring) -> Frame:
    frame = dict(features)
    for name, given in features.items():
        sensor = wiring.features[name].sensor
        if sensor and sensor.is_image and sensor.channels_last:
            frame[name] = given.permute(0, 3, 1, 2)
        elif isinstance(given, Tensor) and given.ndim == 1:
            frame[name] = given[:, None]
    return frame


def _observations(environment: Environment, noise: Noise) -> Observation:
    """Return a made-up observation of the task's layout."""
    sensors = environment.sensors
    observation = sensors.unflatten(noise.uniform(sensors.size))
    if not sensors.is_dict:
        return observation
    return {
        key: Texts(["Pick it up."] * len(noise)) if isinstance(given, Texts) else given
        for key, given in observation.items()
    }


@torch.no_grad()
def load(saved: SavedPolicy, wiring: Wiring, environment: Environment, trust: bool) -> Chunking:
    network, noise = Network(saved, trust), Noise.from_seeds([0, 1])
    frame = _channels_first(wiring(_observations(environment, noise)), wiring)
    with seeded(0):
        before = torch.get_rng_state()
        shape = tuple(network([frame] * network.frames, noise).shape[1:])
        network.is_batched = torch.equal(before, torch.get_rng_state())
    actions = environment.actions
    if not isinstance(actions, spaces.Box) or shape[1:] != (math.prod(actions.shape),):
        raise GateError(
            f"the policy's action is {shape[-1]} numbers, and {environment.spec.id} takes {actions}"
        )
    victim = (Chunking if network.ensembling is None else Ensembling)(network, wiring, shape)
    _require_as_lerobot(victim, saved, wiring, environment)
    return victim


def _require_as_lerobot(
    victim: Chunking, saved: SavedPolicy, wiring: Wiring, environment: Environment
) -> None:
    """Play into the second chunk beside `select_action`, which may keep a memory of its own."""
    steps = max(victim.played + 1, _ENSEMBLED_STEPS_TO_COMPARE)
    noise, state, frames, ours = Noise.from_seeds([0]), victim.initial_state(1), [], []
    # Three observations in turn tell neighbouring steps apart, and take little memory.
    observations = [_observations(environment, noise) for _ in range(3)]
    for step in range(steps):
        observation = observations[step % len(observations)]
        frames.append(_channels_first(wiring(observation), wiring))
        belief = victim.observe(observation, state, noise.fork(step))
        ours.append(victim.act(belief, noise).action)
        state = victim.advance(belief, ours[-1])
    theirs = victim.network.select_actions(frames, [noise.fork(step) for step in range(steps)])
    gap = (torch.stack(ours, 1) - theirs).abs().max()
    if gap > 1e-3 * theirs.abs().max().clamp(min=1):
        raise GateError(
            f"this {saved.kind} policy's `select_action` plays other actions than its chunks give, "
            f"by up to {gap:.2g}, so it keeps a memory that we cannot give each episode. Put it "
            "behind a policy server, and use `format: server`."
        )
