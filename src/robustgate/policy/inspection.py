"""Tries a freshly loaded controller on two real observations, before any episode is scored."""

import hashlib
import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Distribution

from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.policy.choices import sizes_of
from robustgate.policy.controller import Controller
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Decision, HasPrior, HasValue, WorldModel
from robustgate.policy.trees import map_tensors, tensors_of

_SEEDS = (0, 1)


@torch.no_grad()
def inspect_controller(controller: Controller, environment: Environment) -> tuple[Tensor, str]:
    """Returns the observations that it used, and a digest of the answers to them."""
    if not (controller.is_discrete or isinstance(controller.actions, spaces.Box)):
        raise GateError(
            f"actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {controller.actions}"
        )
    halves = [hasattr(controller.victim, name) for name in ("initial_state", "advance")]
    if any(halves) and not all(halves):
        raise GateError("a recurrent victim needs both `initial_state` and `advance`")
    with EpisodeBatch(environment, _SEEDS) as batch:
        rows = torch.from_numpy(batch.observe()).to(controller.device)
        with blame(f"the victim cannot run on the observations of {environment.spec.id}"):
            answers = _require_purity(controller, rows)
            _require_fresh_answers(controller, rows)
            _require_logits_for_bits(controller, rows)
    return rows, hashlib.sha256(repr([each.tolist() for each in answers]).encode()).hexdigest()


def _require_purity(controller: Controller, rows: Tensor) -> list[Tensor]:
    """An attack calls the victim many times a step, which must leave no trace in it."""
    noise = Noise.from_seeds(_SEEDS, controller.device)
    memory = controller.initial_memory(len(rows))
    if any(tensor.shape[:1] != (len(rows),) for tensor in tensors_of(memory)):
        raise GateError("each tensor of the victim's state must have the batch as its first axis")

    def outputs(observation: Tensor) -> list[Tensor]:
        given = observation.clone()
        perceived = controller.perceive(given, memory, noise)
        _require_types(controller.victim, perceived.belief)
        if controller.can_act:
            decision = controller.choose(perceived, noise)[0]
            _require_shapes(controller, decision)
            controller.for_environment(decision)
        if not torch.equal(given, observation):
            raise GateError("the victim writes to its observation; work on a copy")
        answer = decision if controller.can_act else controller.victim.latent(perceived.belief)
        return tensors_of(map_tensors(torch.clone, answer))

    first = outputs(rows)
    outputs(rows.flip(0) * 0.5 + 0.1)
    beside_itself = outputs(rows[[0, 0]])
    if not all(map(torch.equal, first, outputs(rows))):
        raise GateError(
            "the victim gave two answers to one observation. Keep memory in its state "
            "(`initial_state` and `advance`), and draw random numbers from `noise`."
        )
    pairs = zip(first, beside_itself, strict=True)
    if not all(torch.allclose(one[0], other[0], 1e-3, 1e-4) for one, other in pairs):
        raise GateError(
            "the victim's answer depends on the other episodes in its batch. If it has batch "
            "normalisation, export it in evaluation mode."
        )
    return first


def _require_fresh_answers(controller: Controller, rows: Tensor) -> None:
    """A queue of planned actions answers with an earlier batch, which shows in its size."""
    for size in (3, 4) if controller.can_act else ():
        noise = Noise.from_seeds(range(size), controller.device)
        perceived = controller.perceive(rows[[0] * size], controller.initial_memory(size), noise)
        if (answers := len(controller.choose(perceived, noise)[0].action)) != size:
            raise GateError(
                f"the victim gave {answers} actions for {size} observations. If it keeps a queue "
                "of actions, keep that in its state (`initial_state` and `advance`)."
            )


def _require_logits_for_bits(controller: Controller, rows: Tensor) -> None:
    """A probability is always above 0, so read as a logit it would set every bit."""
    is_plain = isinstance(controller.victim, ModulePolicy)
    if not (is_plain and isinstance(controller.actions, spaces.MultiBinary)):
        return
    noise, memory = Noise.from_seeds(_SEEDS, controller.device), controller.initial_memory(2)
    probes = (rows, 100 * rows + 1, -100 * rows - 1)
    beliefs = [controller.perceive(each, memory, noise).belief for each in probes]
    given = torch.cat([tensors_of(each)[0] for each in beliefs])
    one_a_bit = given[0].numel() == len(sizes_of(controller.actions))
    if one_a_bit and ((given >= 0) & (given <= 1)).all() and (given != given.round()).any():
        raise GateError(
            f"the victim's outputs for {controller.actions} look like probabilities. Return "
            "logits, from before the sigmoid, or the bits themselves."
        )


def _require_shapes(controller: Controller, decision: Decision) -> None:
    if not isinstance(decision, Decision):
        raise GateError(f"`act` must return a robustgate.Decision, not {type(decision).__name__}")
    actions, batch = controller.actions, len(_SEEDS)
    if controller.is_discrete:
        chosen, logits = (batch, *(actions.shape or ())), decision.logits
        given = decision.action.shape if logits is None else logits.shape
        fits = decision.action.shape == chosen and (
            logits is None or given == (*chosen, max(sizes_of(actions)))
        )
    else:
        given = decision.action.shape
        fits = given[:1] == (batch,) and math.prod(given[1:]) == math.prod(actions.shape or ())
    if not fits:
        raise GateError(
            f"the victim's output for {batch} observations has shape {tuple(given)}, "
            f"which does not fit the environment's actions, {actions}"
        )


def _require_types(victim: object, belief: Any) -> None:
    expected = {"latent": Tensor, "value": Tensor, "posterior": Distribution, "prior": Distribution}
    offered = {"latent": WorldModel, "value": HasValue, "posterior": HasPrior, "prior": HasPrior}
    for name, kind in expected.items():
        if isinstance(victim, offered[name]):
            given = getattr(victim, name)(belief)
            if not isinstance(given, kind):
                raise GateError(
                    f"`{name}` must return a {kind.__name__}, not a {type(given).__name__}"
                )
