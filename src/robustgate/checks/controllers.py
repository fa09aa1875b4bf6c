"""Makes one check mean the same for two controllers of one robot, or says why it cannot."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeVar

from robustgate.checks.base import Requirement
from robustgate.checks.returns import CleanReturn, Cvar
from robustgate.config.base import is_import_path
from robustgate.core.errors import GateError
from robustgate.envs.robot.layouts import require_same_unused
from robustgate.envs.robot.task import Split
from robustgate.threats.base import STEPS, Threat

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

Check = TypeVar("Check", bound=Requirement)


def attack_of(measured: Requirement) -> Threat | None:
    return next((threat for threat, _ in measured.threats()), None)


def with_attack(measured: Check, attack: Threat | None) -> Check:
    """A check that wraps another hands its attack on."""
    inner = {key: with_attack(x, attack) for key, x in measured if isinstance(x, Requirement)}
    return measured.model_copy(update={"attack": attack, **inner})


def under(measured: Check, **changes: object) -> Check:
    attack = attack_of(measured)
    return with_attack(measured, attack and attack.model_copy(update=changes))


def _by_key(threat: Threat | None) -> dict[str, float]:
    scale = getattr(threat, "scale", None)
    return dict(scale) if scale and isinstance(scale[0], tuple) else {}


def without_terms(measured: Check, lacked: Collection[str]) -> Check:
    """For a controller that does not observe these, which only the other one does."""
    attack, changes = attack_of(measured), dict[str, Any]()
    if scale := _by_key(attack):
        changes["scale"] = tuple(entry for entry in scale.items() if entry[0] not in lacked)
        if not changes["scale"]:
            raise GateError(
                f"`scale` names only {', '.join(scale)}, which one of the two does not observe"
            )
    if mask := getattr(attack, "mask", ()):
        changes["mask"] = tuple(entry for entry in mask if entry not in lacked)
    return under(measured, **changes) if changes else measured


def require_comparable(measured: Requirement, runner: Runner, ours: Split, theirs: Split) -> None:
    require_same_unused(ours.unused, theirs.unused, "the configs of the candidate and the baseline")
    attack = attack_of(measured)
    threats = [attack, *(threat for threat, _ in attack.earlier)] if attack else []
    for threat in threats:
        _require_same_reach(threat, ours, theirs)
        scales = [side.controller["action_scale"] for side in (ours, theirs)]
        if threat.name == "action_noise" and scales[0] != scales[1]:
            raise GateError(
                "the candidate and the baseline differ in env.action_scale, so `action_noise` "
                "would move their joints by other amounts. Compare them under another fault."
            )
    if abs(ours.control_dt - theirs.control_dt) > 1e-9:
        for counted in _in_steps(measured, threats, runner):
            raise GateError(
                f"env.control_dt is {ours.control_dt:g} here and {theirs.control_dt:g} there, and "
                f"{counted} goes by steps, so it would not be the same for both"
            )


def _require_same_reach(threat: Threat, ours: Split, theirs: Split) -> None:
    scale, mask = _by_key(threat), getattr(threat, "mask", ())
    by_place = [
        *(["scale"] if getattr(threat, "scale", None) and not scale else []),
        *(["mask"] if any(isinstance(entry, int) for entry in mask) else []),
    ]
    if by_place and (ours.terms, ours.joints) != (theirs.terms, theirs.joints):
        raise GateError(
            f"the candidate and the baseline observe other features, or in another order, so "
            f"this `{by_place[0]}` cannot be one attack on both. Name the terms in it."
        )
    new, gone = ours.sensed - theirs.sensed, theirs.sensed - ours.sensed
    if scale and (spared := sorted(new - scale.keys())):
        raise GateError(
            f"the candidate observes {', '.join(spared)} and the baseline does not, so `scale` "
            "must say how far that moves. 0 leaves it clean."
        )
    if new.intersection(mask) and (struck := sorted(gone.difference(mask))):
        raise GateError(
            f"`mask` spares the candidate's {', '.join(sorted(new.intersection(mask)))}, and not "
            f"{', '.join(struck)}, which only the baseline observes. List both or neither."
        )


def _in_steps(measured: Requirement, threats: list[Threat], runner: Runner) -> list[str]:
    part = measured.parts()[0]
    metric, params = part.plan(runner.shipped).metric, part.params()
    rule, floor = runner.loaded.spec.env.success, runner.sampling.floor
    is_ratio = not isinstance(part, CleanReturn | Cvar) and "metric" in params
    is_windowed = params.get("temporal") not in (None, "full") and any(
        params.get(key) for key in ("every", "start", "length")
    )
    counted = {
        **{f"`{threat.short_name}`": threat.UNIT == STEPS for threat in threats},
        "`temporal`": is_windowed,
        "`success.min_return`": metric == "success" and rule.min_return is not None,
        "`floor`": is_ratio and metric == "return" and floor not in (0, "random"),
        "your own metric, for all we know,": is_import_path(metric),
        "the `holds` of a return": part is not measured and _is_a_return(part),
    }
    return [name for name, is_counted in counted.items() if is_counted]


def _is_a_return(measured: Requirement) -> bool:
    return isinstance(measured, CleanReturn | Cvar) and measured.metric == "return"


def exchange_rate(measured: Requirement, ours: Split, theirs: Split) -> float:
    """What turns the candidate's value into the baseline's units. Reward comes with each step."""
    return ours.control_dt / theirs.control_dt if _is_a_return(measured) else 1.0
