"""A server as a victim: observations become requests, and each reply a plan of actions."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from robustgate.core.errors import GateError
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.sensors import PIXEL_LEVELS
from robustgate.formats.inputs import Feature, Wiring, sensors_by_key
from robustgate.formats.server.client import NO_QUESTIONS, Client, Request
from robustgate.formats.server.keys import ServerKeys
from robustgate.formats.server.memory import probe_memory
from robustgate.formats.server.wire import PROTOCOLS, Connection, LineFault, protocol_at
from robustgate.policy.choices import is_discrete, sizes_of
from robustgate.policy.protocol import Decision, Observation

_SECONDS_TO_GREET = 10
_SCRIPT = (3.0, 0.0, -3.0, 0.3, 1.0, 3.0)
"""How far each observation of the memory probe lies from a real one, relative to its size."""


def _default_inputs(protocol: str, environment: Environment) -> dict[str, tuple[str, ...]]:
    """Name each sensor as the protocol's own examples do."""
    sensors = {key: x for key, x in sensors_by_key(environment).items() if not x.is_text}
    inputs: dict[str, tuple[str, ...]] = {}
    for key, sensor in sensors.items():
        is_only = sum(other.is_image == sensor.is_image for other in sensors.values()) == 1
        name = ("image" if sensor.is_image else "state") if is_only else key
        if protocol == "openpi":
            name = f"observation/{name}"
        elif sensor.is_image:
            name = f"images[{key.partition('.')[2] or name}]"
        inputs[name if name not in inputs else key] = (key,)
    return inputs


def _wiring(spec: ServerKeys, environment: Environment) -> Wiring:
    inputs = dict(spec.inputs or _default_inputs(spec.protocol, environment))
    texts = [key for key, sensor in sensors_by_key(environment).items() if sensor.is_text]
    prompts = ["instruction"] if "instruction" in texts else texts
    if len(prompts) == 1 and tuple(prompts) not in inputs.values():
        inputs.setdefault(PROTOCOLS[spec.protocol].PROMPT, tuple(prompts))
    return Wiring(inputs, environment)


class Translator:
    """Writes a task's observations as requests, and reads replies as its actions."""

    def __init__(self, spec: ServerKeys, environment: Environment) -> None:
        self._spec, self.wiring = spec, _wiring(spec, environment)
        self.space: Space = environment.actions
        self.size = math.prod(self.space.shape or ())
        self.length = 0
        """The number of actions in a reply, once there has been one."""

    def requests(self, observation: Observation, rows: Sequence[int]) -> list[Request]:
        requests: list[dict[str, Any]] = [{} for _ in rows]
        for name, values in self.wiring(observation).items():
            *outer, last = name.removesuffix("]").split("[", 1) if name.endswith("]") else [name]
            for request, row in zip(requests, rows, strict=True):
                holder = request.setdefault(outer[0], {}) if outer else request
                holder[last] = self._as_sent(self.wiring.features[name], values[row])
        return list(requests)

    def _as_sent(self, feature: Feature, value: Any) -> np.ndarray | str:
        sensor = feature.sensor
        if feature.is_text:
            return value
        if sensor is None or not sensor.is_image:
            array = value.detach().cpu().numpy()
            return array.astype(np.int64) if sensor and sensor.is_discrete else array
        levels = (value.detach() * PIXEL_LEVELS).round().clamp(0, PIXEL_LEVELS).to(torch.uint8)
        if levels.ndim == 2:
            levels = levels[..., None]
        elif not sensor.channels_last:
            levels = levels.movedim(-3, -1)
        if levels.shape[-1] == 1:
            levels = levels.expand(*levels.shape[:-1], 3)
        return (levels.movedim(-1, -3) if self._spec.channels_first else levels).cpu().numpy()

    def chunk(self, reply: np.ndarray) -> np.ndarray:
        """Return a reply's actions as (step, action), or say what is wrong with them."""
        server, played = f"the server at {self._spec.url}", self._spec.n_action_steps
        shape, own = reply.shape or (1,), self.space.shape or (1,)
        steps = next(
            (shape[: -len(one)] for one in (own, (self.size,)) if shape[-len(one) :] == one), None
        )
        if steps is None or not reply.size or math.prod(steps[:-1]) != 1:
            raise GateError(
                f"{server} answered with actions of the shape {reply.shape}, and the environment "
                f"takes {self.space}. Send the shape ({self.size},), or (steps, {self.size})."
            )
        with np.errstate(over="ignore"):
            chunk = reply.astype(np.float32).reshape(-1, self.size)
        if not np.isfinite(chunk).all():
            raise GateError(f"{server} answered with NaN or infinity")
        if is_discrete(self.space):
            choices = chunk - np.ravel(getattr(self.space, "start", 0))
            if ((choices % 1 != 0) | (choices < 0) | (choices >= sizes_of(self.space))).any():
                raise GateError(f"{server} answered with an action that is not in {self.space}")
        if played is None and len(chunk) > 1:
            raise GateError(
                f"{server} answers with {len(chunk)} actions at a time. Set `n_action_steps` to "
                f"the number that your robot plays before it asks again, from 1 to {len(chunk)}."
            )
        if len(chunk) < (played or 1):
            raise GateError(f"`n_action_steps` is {played}, and {server} sent only {len(chunk)}")
        self.length = self.length or len(chunk)
        if len(chunk) != self.length:
            raise GateError(f"{server} sent {self.length} actions at first, and now {len(chunk)}")
        return chunk


class Plan(NamedTuple):
    chunk: Tensor
    """The last reply, as (batch, step, action)."""
    steps: Tensor
    """How many each episode has taken."""
    episodes: Tensor
    """Each row's place in its first batch, which tells its connection."""


class Served:
    """Answers trial observations. The steps of real episodes go through `open_episodes`."""

    has_gradients = is_seedable = False
    ignores_start = True

    def __init__(self, client: Client, translator: Translator, is_same: Callable[[], bool]) -> None:
        self._client, self._translator, self._is_same = client, translator, is_same
        self._played = client.spec.n_action_steps or 1

    @property
    def max_batch(self) -> int:
        return self._client.max_batch

    @property
    def loading_notes(self) -> list[str]:
        client, length = self._client, self._translator.length
        memory = "remembers its episode" if client.is_stateful else "showed no memory"
        pace = "one at a time" if client.is_exclusive else f"up to {self.max_batch} at a time"
        note = f"The server {memory}. Episodes run {pace}, each on its own connection."
        if length > 1:
            note += f" They play {self._played} of the {length} actions in each reply."
        return [self._translator.wiring.note, note]

    def refuse_queries(self, what: str) -> str | None:
        return NO_QUESTIONS.format(what=what) if self._client.is_stateful else None

    def require_unchanged(self) -> None:
        client = self._client
        if not (client.fault or self._is_same()):
            client.fault = LineFault(
                f"the server at {client.spec.url} no longer answers as it did when this run began, "
                "so the episodes are not those of one policy. It may have been restarted with "
                "other weights."
            )
        if client.fault:
            raise LineFault(str(client.fault))

    def open_episodes(self, count: int) -> "ServedEpisodes":
        return ServedEpisodes(self, count)

    def initial_state(self, batch: int) -> Plan:
        chunk = torch.zeros(batch, self._translator.length, self._translator.size)
        return Plan(chunk, torch.zeros(batch, dtype=torch.long), torch.arange(batch))

    def reads_observation(self, state: Plan) -> Tensor:
        return state.steps % self._played == 0

    def observe(self, observation: Observation, state: Plan, noise: Noise) -> Plan:
        rows = self.reads_observation(state).nonzero()[:, 0]
        if not len(rows):
            return state
        requests = self._translator.requests(observation, rows.tolist())
        chunks = list(map(self._translator.chunk, self._replies(rows.tolist(), requests, state)))
        replies = torch.from_numpy(np.stack(chunks)).to(state.chunk)
        return state._replace(chunk=state.chunk.index_copy(0, rows, replies))

    def _replies(self, rows: list[int], requests: list[Request], state: Plan) -> list[np.ndarray]:
        if state.steps.any() and (why := self.refuse_queries("`temporal: strategic` or `parity`")):
            raise GateError(why)
        return self._client.ask_aside(requests)

    def _ahead(self, belief: Plan, length: int) -> Tensor:
        """Return a reply's first `length` actions from this step on, filled up with the last."""
        ahead = torch.arange(length, device=belief.steps.device)
        places = (belief.steps[:, None] % self._played + ahead).clamp(max=length - 1)
        actions, space = belief.chunk.take_along_dim(places[..., None], 1), self._translator.space
        if is_discrete(space):
            actions = actions.long().reshape(*places.shape, *space.shape or ())
        return actions

    def plan_actions(self, belief: Plan, noise: Noise) -> Decision:
        return Decision(self._ahead(belief, self._played))

    def predict_action_chunk(self, belief: Plan, noise: Noise) -> Tensor:
        """Return the whole of the last reply, with the tail that is not played."""
        return self._ahead(belief, self._translator.length)

    def act(self, belief: Plan, noise: Noise) -> Decision:
        return Decision(self.plan_actions(belief, noise).action[:, 0])

    def advance(self, belief: Plan, action: Tensor) -> Plan:
        return belief._replace(steps=belief.steps + 1)


def _hang_up(client: Client, connections: dict[int, Connection], kept: Sequence[int] = ()) -> None:
    for episode in connections.keys() - set(kept):
        client.playing.discard(connections[episode])
        connections.pop(episode).close()


class ServedEpisodes(Served):
    """The same victim in a batch of real episodes, each of which connects at its first reading."""

    def __init__(self, served: Served, count: int) -> None:
        client = served._client
        super().__init__(client, served._translator, served._is_same)
        self._connections: dict[int, Connection] = {}
        self._shares_a_line = client.is_exclusive and count > 1
        weakref.finalize(self, _hang_up, client, self._connections)

    def _replies(self, rows: list[int], requests: list[Request], state: Plan) -> list[np.ndarray]:
        client = self._client
        if self._shares_a_line:
            if client.is_stateful:
                raise GateError(
                    f"the server at {client.spec.url} can hold only one episode at a time, and "
                    "a search such as `aim: worst` or `fuzz` plays several side by side"
                )
            return client.ask_aside(requests)
        episodes = state.episodes[rows].tolist()
        new = [episode for episode in episodes if episode not in self._connections]
        self._connections.update(zip(new, client.open(len(new)), strict=True))
        client.playing.update(self._connections[episode] for episode in new)
        return client.exchange([self._connections[episode] for episode in episodes], requests)

    def keep(self, state: Plan | None) -> None:
        """End the episodes that are not in this state."""
        _hang_up(self._client, self._connections, state.episodes.tolist() if state else ())


def _probes(translator: Translator, environment: Environment) -> list[Request]:
    """Return a real observation, the script of the memory probe, and one that is not in it."""
    sensors, sizes = environment.sensors, np.array([0, *_SCRIPT, 3], np.float32)[:, None]
    with EpisodeBatch(environment, [0]) as batch:
        real = batch.observe()
    change = np.random.default_rng(0).standard_normal((len(sizes), sensors.size), np.float32)
    change[3] = change[1]  # opposite observations give different replies, if any do
    rows = real + sizes * change * (1 + np.abs(real)) * sensors.is_sensed
    rows = rows.clip(np.minimum(sensors.low, real), np.maximum(sensors.high, real))
    observation = sensors.unflatten(sensors.snapped(torch.from_numpy(rows)))
    return translator.requests(observation, range(len(sizes)))


def _greeted(client: Client) -> Connection:
    """A server of the other protocol is silent, or answers in a way that means nothing."""
    spec = client.spec
    try:
        return client.connect(_SECONDS_TO_GREET)
    except GateError:
        found = spec.protocol
        with suppress(GateError):
            found = protocol_at(spec.url, spec.api_key_env, min(spec.timeout, 2))
        if found != spec.protocol:
            raise GateError(
                f"the server at {spec.url} does not speak {spec.protocol}. Set `protocol: {found}`."
            ) from None
    return client.connect()  # it may only be busy


def load_served(spec: ServerKeys, environment: Environment) -> Served:
    translator = Translator(spec, environment)
    real, *script, other = _probes(translator, environment)
    prompt = real.get(PROTOCOLS[spec.protocol].PROMPT)
    client = Client(spec, prompt if isinstance(prompt, str) else environment.spec.id)
    with client.lock, closing(_greeted(client)) as connection:
        try:
            (reply,) = client.exchange([connection], [real])
        except GateError as error:
            if client.fault:
                raise
            raise GateError(
                f"{error}\n{translator.wiring.note} To send other keys, set `inputs`."
            ) from None
    ends = [0, min(spec.n_action_steps or 1, len(translator.chunk(reply))) - 1]
    is_same = probe_memory(client, script, other, lambda x: translator.chunk(x)[ends].ravel())
    return Served(client, translator, is_same)
