"""Tries a freshly loaded controller on two real observations, before any episode is scored."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Distribution

from robustgate.core.errors import GateError, blame
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.policy.choices import sizes_of
from robustgate.policy.controller import Controller, Memory
from robustgate.policy.module_policy import ModulePolicy
from robustgate.policy.protocol import Decision, HasPrior, HasValue, WorldModel
from robustgate.policy.trees import differing_rows, map_tensors, tensors_of

_SEEDS = (0, 1)
_STEPS_TO_SHOW_A_PLAN, _LONGEST_PLAN = 8, 256
_PROBES_A_ROW = 8
_FADED = 1e-6
"""The share of its peak, in squared change of the action, below which an effect has died away."""
_LATER_OVER_FIRST = 10
"""In a plain history the older readings together outweigh the newest too, but by less."""
_TWO_ANSWERS = (
    "the victim gave two answers to one observation. Keep memory in its state "
    "(`initial_state` and `advance`), and draw random numbers from `noise`. If they "
    "come from a source that cannot be seeded, give the victim `is_seedable = False`."
)


@torch.no_grad()
def inspect_controller(controller: Controller, environment: Environment) -> tuple[Tensor, int]:
    """Refuse a faulty victim, set `plan_length`, and return the observations used with it."""
    if not (controller.is_discrete or isinstance(controller.actions, spaces.Box)):
        raise GateError(
            f"actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {controller.actions}"
        )
    halves = [hasattr(controller.victim, name) for name in ("initial_state", "advance")]
    if any(halves) and not all(halves):
        raise GateError("a recurrent victim needs both `initial_state` and `advance`")
    declared = controller.capabilities
    if (declared.declares_reading or declared.declares_plan) and not declared.is_recurrent:
        raise GateError(
            "a victim with `reads_observation` or `plan_actions` keeps its plan in its state, so "
            "it needs `initial_state` and `advance`"
        )
    with EpisodeBatch(environment, _SEEDS) as batch:
        rows = torch.from_numpy(batch.observe()).to(controller.device)
        with blame(f"the victim cannot run on the observations of {environment.spec.id}"):
            is_unchanged = _require_purity(controller, rows)
            _require_fresh_answers(controller, rows)
            _require_logits_for_bits(controller, rows)
            has_memory = declared.is_recurrent or controller.frame_stack
            if has_memory and declared.has_policy and not controller.planner:
                controller.plan_length = _plan_length(controller, rows)
                if not is_unchanged():
                    raise GateError(_TWO_ANSWERS)
    return rows, controller.plan_length


def _require_purity(controller: Controller, rows: Tensor) -> Callable[[], bool]:
    """An attack calls the victim many times a step, which must leave no trace in it.

    Return a test of whether it still gives its first answer.
    """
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
    if not controller.capabilities.is_seedable:
        return lambda: True

    def is_unchanged() -> bool:
        return all(map(torch.equal, first, outputs(rows)))

    outputs(rows.where(noise.tensor(controller.sensors.is_text), rows * 0.5 + 0.1).flip(0))
    beside_itself = outputs(rows[[0, 0]])
    if not is_unchanged():
        raise GateError(_TWO_ANSWERS)
    pairs = zip(first, beside_itself, strict=True)
    if not all(torch.allclose(one[0], other[0], 1e-3, 1e-4) for one, other in pairs):
        raise GateError(
            "the victim's answer depends on the other episodes in its batch. If it has batch "
            "normalisation, export it in evaluation mode."
        )
    return is_unchanged


def _plan_length(controller: Controller, rows: Tensor) -> int:
    is_opaque = controller.is_recurrent and not controller.capabilities.is_remote
    observed = _observed_plan_length(controller, rows) if is_opaque else 1
    if not controller.capabilities.declares_plan:
        return observed if observed > 1 else _effect_length(controller, rows)
    noise = Noise.from_seeds(_SEEDS, controller.device)
    belief = controller.perceive(rows, controller.initial_memory(len(rows)), noise).belief
    decision, plan = controller.decide(belief, noise), controller.victim.plan_actions(belief, noise)

    def shapes(given: Decision, first_axis: int) -> list[object]:
        parts = vars(given).values()
        return [None if part is None else (len(part), part.shape[first_axis:]) for part in parts]

    if (
        not isinstance(plan, Decision)
        or plan.action.ndim < 2
        or shapes(plan, 2) != shapes(decision, 1)
    ):
        raise GateError(
            "`plan_actions` must return a robustgate.Decision with the same fields as that of "
            "`act`, each with an axis for the plan's steps after the batch"
        )
    if (length := plan.action.shape[1]) == 1 == observed:
        observed = _effect_length(controller, rows)
    if length < observed:
        raise GateError(
            f"the victim plays {observed} actions after one reading, and `plan_actions` gives "
            f"{length}. It must give them all."
        )
    _require_plan_is_played(controller, rows, plan)
    return length


def _require_plan_is_played(controller: Controller, rows: Tensor, plan: Decision) -> None:
    """Compare a declared plan with what is decided until the next reading."""
    if not controller.capabilities.is_seedable:
        return
    noise = Noise.from_seeds(_SEEDS, controller.device)
    memory = controller.step(rows, controller.initial_memory(len(rows)), noise)[1]
    for step, planned in enumerate(_scores(plan).unbind(1)[1:], 1):
        reading = _declared_reading(controller, memory)
        if reading is None or reading.any():
            return
        redrawn = _scores(controller.step(rows, memory, noise.fork(step))[0])
        decision, memory = controller.step(rows, memory, noise)
        played = _scores(decision)
        if torch.equal(played, redrawn) and not torch.allclose(played, planned, 1e-3, 1e-5):
            raise GateError(
                f"`plan_actions` gives another action for step {step} than `act` then plays. It "
                "must give the actions that will be played."
            )


def _effect_length(controller: Controller, rows: Tensor) -> int:
    """Return how many actions one reading moves, if it mostly moves those after the first.

    This finds a plan in any layout. Its effect ends at once, as it leaves the memory, while that
    of a recurrent network dies away.
    """
    if isinstance(controller.victim, WorldModel) or not controller.capabilities.is_seedable:
        return 1
    rows = rows.repeat(_PROBES_A_ROW, 1)
    noise = Noise.from_seeds(range(len(rows)), controller.device).smoothed()
    memory = controller.initial_memory(len(rows))
    for step in range(_STEPS_TO_SHOW_A_PLAN):
        memory = controller.step(rows, memory, noise.fork(-1 - step))[1]
    *_, shown = controller.probes(rows, noise)
    other_memory, effects = memory, []
    for step in range(_LONGEST_PLAN):
        decision, memory = controller.step(rows, memory, noise.fork(step))
        other, other_memory = controller.step(shown, other_memory, noise.fork(step))
        effects.append(float((_scores(other) - _scores(decision)).nan_to_num().square().sum()))
        if 0 < effects[-1] < _FADED * max(effects):
            return 1
        if not differing_rows(memory, other_memory, len(rows)).any():
            is_later = sum(effects[1:]) > _LATER_OVER_FIRST * effects[0]
            return len(np.trim_zeros(effects, "b")) if is_later else 1
        shown = rows
    return 1


def _scores(decision: Decision) -> Tensor:
    """The part of a decision that no draw has touched, if there is one."""
    parts = (decision.logits, decision.mean, decision.action)
    return next(part for part in parts if part is not None).float()


def _observed_plan_length(controller: Controller, rows: Tensor) -> int:
    """Play the victim on these observations, and return the most actions that one decides.

    A victim plays out a plan at a step where no probe changes its decision, and probes change
    less of it than they did before. An ordinary recurrent victim takes in every observation alike.
    """
    noise = Noise.from_seeds(_SEEDS, controller.device).smoothed()
    memory, longest, steps_read = controller.initial_memory(len(rows)), 1, 0
    most_changed, lengths = np.zeros(len(rows), int), np.ones(len(rows), int)
    for step in range(_LONGEST_PLAN):
        reading, now = _declared_reading(controller, memory), noise.fork(step)
        decision, after = controller.step(rows, memory, now)
        decides, changed = np.zeros(len(rows), bool), np.zeros(len(rows), int)
        for probe in controller.probes(rows, now):
            other, other_after = controller.step(probe, memory, now)
            decides |= differing_rows(decision, other, len(rows))
            pairs = zip(_traces(decision, after), _traces(other, other_after), strict=False)
            changed = np.maximum(changed, sum(differing_rows(*pair, len(rows)) for pair in pairs))
            if not controller.capabilities.declares_plan:
                longest = max(longest, _stored_plan_length(controller, after, other_after))
            if decides.all():
                break
        is_held = ~decides & (changed < most_changed)
        if reading is not None:
            if controller.capabilities.is_seedable and ((decides | (changed > 0)) & ~reading).any():
                raise GateError(
                    f"`reads_observation` is false at step {step}, where the observation still "
                    "changes the victim's action or state. It must be true wherever `observe` "
                    "uses the observation."
                )
            is_held = ~reading
        lengths = np.where(is_held, lengths + 1, 1)
        longest, most_changed = max(longest, lengths.max()), np.maximum(most_changed, changed)
        memory = after
        if (decides.any() or longest > 1) and not is_held.any():
            steps_read += 1
        if steps_read == _STEPS_TO_SHOW_A_PLAN:
            break
    return int(longest)


def _declared_reading(controller: Controller, memory: Memory) -> np.ndarray | None:
    if not controller.capabilities.declares_reading:
        return None
    given = controller.victim.reads_observation(memory.state)
    if not isinstance(given, Tensor) or (given.dtype, given.shape) != (torch.bool, (len(_SEEDS),)):
        raise GateError("`reads_observation` must return a tensor with one bool an episode")
    return given.cpu().numpy()


def _traces(decision: Decision, memory: Memory) -> list[Tensor]:
    """Where a reading can show. A bare choice is left out, since it often stays the same."""
    scores = [tensor for tensor in tensors_of(decision) if tensor.is_floating_point()]
    return [*scores, *tensors_of(memory.state)]


def _stored_plan_length(controller: Controller, memory: Memory, other: Memory) -> int:
    """Find a plan that is revised at every step, as under temporal ensembling.

    It is a sequence of continuous actions in the state, of which one reading changes several. In
    a history of actions or observations, a reading changes only the newest.
    """
    longest = 1
    for first, second in zip(tensors_of(memory.state), tensors_of(other.state), strict=False):
        is_sequence = first.ndim > 2 and first.shape[-1:] == controller.actions.shape
        if is_sequence and first.shape == second.shape and not controller.is_discrete:
            changed = (first.nan_to_num() != second.nan_to_num()).any(-1).sum(-1)
            if changed.max() > 1:
                longest = max(longest, min(first.shape[-2], _LONGEST_PLAN))
    return longest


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
    is_text = noise.tensor(controller.sensors.is_text)
    probes = (rows, rows.where(is_text, 100 * rows + 1), rows.where(is_text, -100 * rows - 1))
    beliefs = [controller.perceive(probe, memory, noise).belief for probe in probes]
    given = torch.cat([tensors_of(belief)[0] for belief in beliefs])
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
