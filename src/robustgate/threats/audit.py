"""The signs of a weak greedy attack, on per-step losses: returns are too noisy for that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from robustgate.envs.sensors import Sensors
from robustgate.policy.controller import Timestep
from robustgate.policy.trees import take_rows
from robustgate.threats.base import Context
from robustgate.threats.descent import Problem
from robustgate.threats.losses import Optimiser, Problems, loss_at
from robustgate.threats.objectives import OBJECTIVES, supported_objectives

_RIVAL_QUERIES, _MORE_STEPS = 40, 3
_LEAST_AGAINST_RIVAL, _LEAST_AGAINST_MORE_STEPS, _LEAST_MOVED, _LEAST_SWAY = 0.65, 0.5, 0.1, 0.5
_LEAST_FOR_ONE_STEP = 0.55  # curvature alone costs FGSM a third on sound victims
_UNLIMITED, _SHORT_EFFORT = 100.0, {"steps": 3, "queries": 6}
_MOST_VECTOR_GROUPS, _CELLS_A_SIDE = 512, 3
_PLANNED_AT_ONCE = 8
_ASKED_AGAIN, _LEAST_WHEN_ASKED_AGAIN = 4, 0.65
_RIVALS = ("`noise`", "a step by finite differences", "`square`", "`pgd`")
_NOISE, _DIFFERENCES, _SQUARE, _PGD = _RIVALS


class Audited(Optimiser, Protocol):
    """What the audit needs of a greedy attack, to build its rivals."""

    name: str
    uses_gradients: ClassVar[bool]
    EFFORT: ClassVar[str | None]

    def recast(self, name: str, **settings: object) -> Any: ...

    def with_effort(self, amount: int, *, same_stride: bool = False) -> Self: ...

    def model_copy(self, *, update: dict[str, Any]) -> Self: ...


@torch.no_grad()
def weakness(attack: Audited, context: Context, states: Timestep, at_once: int) -> str | None:
    """Return the first sign of weakness at those of the states that are read, if there is one.

    No more than `at_once` states are attacked together, so an audit needs no more memory than
    a block of episodes.
    """
    if not len(read := np.flatnonzero(context.controller.responds(states))):
        return "the victim reads its observation at none of the states that were sampled."
    batches = np.array_split(read, -(-len(read) // at_once))
    return next(_signs(attack, Problems(attack, context), states, batches), None)


def _rises(attack: Audited, problems: Problems, states: Timestep) -> dict[str, Tensor]:
    """Return each state's loss as `start`, and the rise in it under the attack and each rival."""
    context = problems.context
    problem, noise = problems.at(states), states.noise.fork("audit")
    start, ball = problem.loss(states.clean), problem.ball

    def rise(by: Optimiser) -> Tensor:
        return by.optimise(problem, noise).found.loss - start

    found, somewhere = attack.optimise(problem, noise).found, ball.deliver(ball.sample(noise))
    rises = {"start": start, "own": found.loss - start}
    if not (attack.uses_gradients or context.controller.capabilities.is_seedable):
        # The rivals would be misled by the same noise, so none of them can show this.
        anew = (problems.at(states).loss for _ in range(_ASKED_AGAIN))
        losses = [torch.stack([loss(found.point), loss(states.clean)]) for loss in anew]
        attacked, clean = torch.stack(losses).mean(0)
        rises |= {"start again": clean, "again": attacked - clean, "claimed": found.loss - clean}
    estimated = step_by_differences(problem, somewhere if problem.flat_at_centre else ball.centre)
    rises[_NOISE] = problem.loss(somewhere) - start
    rises[_DIFFERENCES] = problem.loss(estimated) - start
    if attack.uses_gradients:
        rises[_SQUARE] = rise(attack.recast("square", queries=_RIVAL_QUERIES))
    if not attack.uses_gradients or attack.is_own:
        with suppress(RuntimeError, TypeError):  # the victim may not run under autograd at all
            rises[_PGD] = rise(attack.recast("pgd"))
    if key := attack.EFFORT:
        longer = attack.with_effort(_MORE_STEPS * getattr(attack, key), same_stride=True)
        rises["longer"] = rise(longer)
    if context.objective not in OBJECTIVES and "policy" in supported_objectives(context.controller):
        sway = loss_at(states, context.controller, "policy", attack.horizon, attack.eot)
        point = attack.optimise(problem, states.noise.fork("sway")).found.point
        for name, rows in {"sway": point, "sway by chance": somewhere}.items():
            rises[name] = (sway(rows) - sway(states.clean)).clamp(min=0)
    return rises


def _signs(
    attack: Audited, problems: Problems, states: Timestep, batches: Sequence[np.ndarray]
) -> Iterator[str]:
    parts = [_rises(attack, problems, states.rows(batch)) for batch in batches]
    names = [name for name in parts[0] if all(name in part for part in parts)]
    rises = {name: torch.cat([part[name] for part in parts]) for name in names}
    start, own = rises["start"], rises["own"]
    if "again" in rises:
        share = _share(rises["again"], rises["claimed"], rises["start again"])
        if share < _LEAST_WHEN_ASKED_AGAIN:
            yield (
                f"the victim's sampling noise misleads the search: asked again, it shows "
                f"{share:.0%} of the rise in loss that was found. Attack it with its noise fixed "
                "or turned off, or in process, or at a larger budget."
            )
    share, best = min((_share(own, rises[name], start), name) for name in _RIVALS if name in rises)
    if share < (_LEAST_FOR_ONE_STEP if attack.name == "fgsm" else _LEAST_AGAINST_RIVAL):
        advice = (
            "Look for rounding, detach() or saturation that hides gradients, and try `pgd` "
            "with `restarts`, or `square`. Give a defense its true gradient."
            if attack.uses_gradients
            else "Raise `queries`, or use `pgd`."
        )
        yield f"{best} reaches a higher loss ({attack.name} gets {share:.0%} of it). {advice}"
    key = attack.EFFORT
    if key and (share := _share(own, rises["longer"], start)) < _LEAST_AGAINST_MORE_STEPS:
        yield (
            f"more {key} raise the loss a lot ({getattr(attack, key)} get {share:.0%} of what "
            f"{_MORE_STEPS} times as many do). Raise `{key}`."
        )
    if problems.context.controller.can_act:
        needed = _LEAST_MOVED * sum(map(len, batches))
        moved = accumulate(_moved_when_unlimited(attack, problems, states, batches))
        if not any(count >= needed for count in moved):
            yield (
                "even an unlimited budget cannot change the action. Check that `mask` and `scale` "
                "leave free something that the victim reads, and that it reads its observation."
            )
    if "sway" in rises:
        ours, chance = rises["sway"].mean(), rises["sway by chance"].mean()
        if ours < _LEAST_SWAY * chance:
            yield (
                f"its objective moves the action {ours / chance:.0%} as far as noise does. The "
                "attack maximises the objective, so check its sign."
            )


def _share(own: Tensor, rival: Tensor, start: Tensor) -> float:
    """The mean share that the attack reached of the higher rise in loss: its own or the rival's."""
    own = own.nan_to_num(0).clamp(min=0)
    best = own.maximum(rival.nan_to_num(0))
    matters = best > 1e-5 * start.abs()  # above the loss's own rounding error
    return float((own / best)[matters].nan_to_num(1).mean()) if matters.any() else 1.0


def _moved_when_unlimited(
    attack: Audited, problems: Problems, states: Timestep, batches: Sequence[np.ndarray]
) -> Iterator[int]:
    """Yield the number of further states in which the attack changes the action or the plan."""
    limits, controller = problems.limits, problems.context.controller
    reach = torch.where(limits.is_pixel, 1.0, _UNLIMITED * states.clean.abs().amax(0).clamp(min=1))
    free = replace(limits, norm="linf", radius=reach * (limits.radius > 0))
    short = attack.model_copy(update={"norm": "linf", "restarts": 1})
    short = short.with_effort(_SHORT_EFFORT.get(short.EFFORT or "", 0))

    def action(rows: Tensor, these: Timestep) -> Tensor:
        draws = these.noise.fork("unlimited")
        perceived = controller.perceive(rows, these.memory, draws)
        if controller.planner:
            decision = controller.choose(perceived, draws)[0]
        else:
            decision = controller.plan(perceived, these.clean, draws)
        return decision.action.float().reshape(len(rows), -1)

    for batch in map(states.rows, batches):
        problem, noise = problems.at(batch), batch.noise.fork("unlimited")
        # A defense may refuse a wild observation and still take a small lie, so both are tried.
        tasks = (replace(problem, ball=free.around(batch.clean)), problem)
        points, count = (
            [short.optimise(task, noise).found.point for task in tasks],
            len(batch.clean),
        )
        parts = -(-count // _PLANNED_AT_ONCE) if controller.planner else 1
        for part in np.array_split(np.arange(count), parts):
            these = batch.rows(part)
            clean, stayed = action(these.clean, these), np.ones(len(part), bool)
            for point in points:
                other = action(take_rows(point, part), these)
                is_same = torch.isclose(other, clean, 1e-3, 1e-6).all(1).cpu().numpy()
                yield int((stayed & ~is_same).sum())
                stayed &= is_same


def _groups(sensors: Sensors) -> Tensor:
    """Each feature's group: its own in a vector, and a coarse cell of one channel in an image."""
    groups, first = torch.zeros(1, sensors.size, dtype=torch.long), 0
    for part in sensors.parts:
        if part.is_image:
            planes = part.planes_of(groups)
            channel, row, column = map(torch.from_numpy, np.indices(planes.shape[1:]))
            down, across = (
                row * _CELLS_A_SIDE // planes.shape[2],
                column * _CELLS_A_SIDE // planes.shape[3],
            )
            planes[:] = first + (channel * _CELLS_A_SIDE + down) * _CELLS_A_SIDE + across
            groups[:, part.span] = part.flat(planes).clone()
        else:
            size = part.low.size
            groups[:, part.span] = (
                first + torch.arange(size) * min(size, _MOST_VECTOR_GROUPS) // size
            )
        first = int(groups.max()) + 1
    return groups[0]


def step_by_differences(problem: Problem, start: Tensor) -> Tensor:
    """One full step along a gradient that is estimated from the loss alone.

    Random search weakens as observations widen, and this does not, so it shows when a victim's own
    gradient misleads.
    """
    loss, ball = problem.loss, problem.ball
    groups, before = _groups(problem.sensors).to(start.device), loss(start)
    # Each group moves a whole budget, so that a quantiser's steps are felt; and inwards, so that
    # it stays in the ball's box.
    inwards = torch.where(start > ball.centre, -1.0, 1.0)
    slopes = torch.zeros_like(start)
    for group in groups.unique():
        move = inwards * (groups == group)
        probe = (start + move * ball.radius).clamp(ball.lowest, ball.highest)
        slopes += move * (loss(probe) - before).nan_to_num(0)[:, None]
    return ball.deliver(ball.project(ball.centre + ball.ascent(slopes)))
