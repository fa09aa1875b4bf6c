"""From a victim's spec to a controller on its device, with its environment."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from gymnasium import Space, spaces
from torch import Tensor

from robustgate.core.errors import GateError, blame
from robustgate.core.isolation import seeded
from robustgate.core.project import digest, sha256
from robustgate.envs.batch import Environment, open_simulator
from robustgate.envs.generators import with_own_generators
from robustgate.envs.settings import EnvSpec
from robustgate.envs.simulator import Simulator
from robustgate.envs.watchdog import Watchdog
from robustgate.formats.base import VictimSpec
from robustgate.formats.candidates import on_task_of, require_task_declared, with_own_companions
from robustgate.formats.files import on_disk
from robustgate.formats.python import (
    PythonSpec,
    behaviour_on_decoy,
    behaviour_on_other,
    ignored,
    partly_random,
    unchanged,
)
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.behaviour import answers_digest, behaviour_of, weights_of
from robustgate.policy.controller import Controller
from robustgate.policy.inspection import inspect_controller
from robustgate.policy.planning import Planner
from robustgate.policy.protocol import Capabilities, HasReward, WorldModel
from robustgate.policy.trees import prepare_modules

_GLOBAL_GENERATORS = (
    "the environment draws from a global random generator, so each episode got its own, seeded "
    "as the episode is. Drawing from `self.np_random` is faster."
)


@dataclass(frozen=True)
class LoadedVictim:
    """What is under test."""

    spec: VictimSpec
    environment: Environment
    controller: Controller
    """Without defenses: the runner adds those."""
    hashes: dict[str, str]
    """The SHA-256 of each of the spec's files."""
    examples: Tensor
    """A few real observations, as flat rows."""


def load_victim(
    spec: VictimSpec,
    device: torch.device,
    simulator: Callable[[EnvSpec], Simulator] = open_simulator,
) -> LoadedVictim:
    return load_completed(completed_victim(spec), device, simulator)


def completed_victim(spec: VictimSpec) -> VictimSpec:
    """With all that its format fills in. A candidate is on the task of the one it replaces."""
    completed = _completed(spec)
    if spec.replaces:
        completed = with_own_companions(spec.replaces, completed)
        try:
            released = _completed(spec.replaces)
        except GateError as error:
            require_task_declared(spec.replaces, completed, error)
        else:
            completed = on_task_of(released, completed)
    return completed


def _completed(spec: VictimSpec) -> VictimSpec:
    with blame("cannot load the victim"):
        return on_disk(on_disk(spec).complete())  # completing can name more files


def load_completed(
    spec: VictimSpec,
    device: torch.device,
    simulator: Callable[[EnvSpec], Simulator] = open_simulator,
) -> LoadedVictim:
    """For the spec of another `LoadedVictim`."""
    with blame("cannot load the victim"):
        with Watchdog(spec.env.step_timeout, f"the environment {spec.env.id}"):
            environment = Environment.around(simulator(spec.env), spec.env, spec.TAKES_TEXT)
        if spec.env.instruction and not spec.TAKES_TEXT:
            spec = spec.noting(
                f"A {spec.format} victim takes no text, so it is not given env.instruction."
            )
        spec = spec.noting(*environment.simulator.notes, *environment.sensors.notes)
        if separate := with_own_generators(environment):
            environment, spec = separate, spec.noting(_GLOBAL_GENERATORS)
        hashes = {key: sha256(path) for key, path in spec.files().items()}
        hashes |= {f"data[{index}]": sha256(path) for index, path in enumerate(spec.data)}
        hashes |= {path.name: sha256(path) for path in spec.companions}
        if built_from := environment.simulator.data_files:
            hashes["env"] = digest(list(map(sha256, built_from)))
    with Watchdog(spec.env.step_timeout, "the victim") as watchdog:
        if isinstance(spec, PythonSpec) and spec.checkpoint:
            controller, examples = _from_factory(
                spec, spec.checkpoint, environment, device, watchdog
            )
        else:
            controller, examples = load_controller(spec, environment, device)
    spec = spec.noting(*getattr(controller.victim, "loading_notes", ()))
    return LoadedVictim(spec, environment, controller, hashes, examples)


def load_controller(
    spec: VictimSpec, environment: Environment, device: torch.device
) -> tuple[Controller, Tensor]:
    """With the observations on which it was tried."""
    try:
        return _tried(spec, environment, device)
    except GateError as error:
        if (layout := environment.sensors.layout) is None:
            raise
        raise GateError(
            f"{error}\nThe observation's terms add up to {layout.described}."
        ) from error


def _tried(
    spec: VictimSpec, environment: Environment, device: torch.device
) -> tuple[Controller, Tensor]:
    with blame("cannot load the victim"):
        victim = spec.load(environment.as_network_sees)
        prepare_modules(victim, device)
        planner = _planner(spec, victim, environment.actions, device)
    controller = Controller(
        victim, environment.sensors, environment.actions, device, environment.frame_stack, planner
    )
    return controller, inspect_controller(controller, environment)[0]


def _from_factory(
    spec: PythonSpec,
    checkpoint: Path,
    environment: Environment,
    device: torch.device,
    watchdog: Watchdog,
) -> tuple[Controller, Tensor]:
    """The real checkpoint comes last, since a factory may load every one into the same module."""

    def load(path: Path) -> tuple[Controller, Tensor]:
        watchdog.restart()
        return load_controller(spec.model_copy(update={"checkpoint": path}), environment, device)

    def behaviour(path: Path) -> str:
        with torch.random.fork_rng(devices=[]):  # weights that it never loads come out the same
            return behaviour_of(*load(path))

    released = spec.replaces.checkpoint if spec.replaces else None
    on_decoy = behaviour_on_decoy(checkpoint, behaviour)
    on_released = behaviour_on_other(checkpoint, released, behaviour)
    with seeded(1):
        reseeded, rows = load(checkpoint)
    answers = answers_digest(reseeded, rows)
    del reseeded  # two large victims may not fit the device
    controller, examples = load(checkpoint)
    own = behaviour_of(controller, examples)
    # Two policies can make the same few choices, so those alone tell nothing.
    if weights_of(controller.victim) or not controller.is_discrete:
        if own == on_decoy:
            raise ignored(spec.factory, checkpoint)
        if released and own == on_released:
            raise unchanged(spec.factory, checkpoint, released)
    elif on_decoy:
        raise ignored(spec.factory, checkpoint)
    if answers != answers_digest(controller, rows):
        raise partly_random(spec.factory, checkpoint)
    return controller, examples


def _planner(
    spec: VictimSpec, victim: object, actions: Space, device: torch.device
) -> Planner | None:
    has_policy = Capabilities.of(victim).has_policy
    if spec.planner is None:
        if not has_policy and not isinstance(victim, WorldModel):
            raise GateError("the victim needs `act`, or `latent` and `predict` for a planner")
        return None
    if not isinstance(actions, spaces.Box):
        raise GateError("a planner needs continuous actions")
    scores = hasattr(victim, "cost") or isinstance(victim, HasReward)
    if not (isinstance(victim, WorldModel) and scores):
        raise GateError(
            "a planner needs a victim with `latent` and `predict`, and with either `cost` or "
            "`reward` and `discount`"
        )
    if spec.planner.policy_samples and not has_policy:
        raise GateError("planner.policy_samples needs a victim with `act`, its policy prior")
    return Planner(spec.planner, victim, ActionUnits(actions).to(device))
