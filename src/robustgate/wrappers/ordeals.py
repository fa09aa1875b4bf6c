"""What each training episode must undergo: a requirement's draws, or a failure that a gate saw."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from robustgate.checks.cases import ALIASES, expand
from robustgate.checks.closed_loop import Attacked
from robustgate.config.base import parse_number
from robustgate.config.document import Document
from robustgate.core.errors import GateError, shown
from robustgate.core.registry import canonical
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.watchdog import Watchdog
from robustgate.policy.controller import Controller
from robustgate.threats.base import Context, Threat
from robustgate.threats.model import ThreatModel
from robustgate.threats.schedules import Schedule
from robustgate.threats.threatened import Threatened, require_no_victim
from robustgate.wrappers.view import View

Failures = str | PathLike[str] | Iterable[Mapping[str, Any]]

_FOR_VERDICTS = ("min", "max", "if_no_effect")
_USUAL_SHARE, _MOST_NAMED = 0.25, 5


@dataclass(frozen=True)
class Ordeal:
    threat: ThreatModel
    levels: Sequence[float]
    """Of the parts under `after`, and then of the outer one."""
    seed: int
    length: int
    """That of a clean episode, by which a threat is timed."""
    draws: Mapping[str, Any] = field(default_factory=dict)
    command: list[dict[str, Any]] | None = None
    row: int = 0
    """The number of the failure that it replays, from 1."""

    def begun_on(self, view: View) -> Threatened:
        watchdog = Watchdog(view.environment.spec.step_timeout, view.name)
        watchdog.stop()  # a trainer may pause for any time between two steps
        view.is_starting = True
        batch = EpisodeBatch(view.environment, [self.seed], watchdog)
        schedule = Schedule(self.threat.temporal, lengths=lambda: np.array([self.length]))
        attack, levels = _unaimed(self.threat.attack), np.array([self.levels])
        return Threatened(batch, attack, levels, schedule, draws=[self.draws])


class Ordeals:
    def __init__(
        self,
        view: View,
        requirement: Mapping[str, Any] | None,
        keys: Mapping[str, Any],
        failures: Failures | None,
        replay: float | str | None,
    ) -> None:
        if not isinstance(requirement, Mapping | None):
            example = {"fault": "push", "severity": 0.5}
            raise GateError(f"expected a mapping such as {example}, not {requirement!r}")
        if failures is None and replay is not None:
            raise GateError("`replay` is the share of episodes that replay `failures`; give those")
        self._view, self._threats = view, _threats_of({**(requirement or {}), **keys})
        self._share = _share(_USUAL_SHARE if replay is None else replay)
        self._replays = [] if failures is None else self._read(failures)

    def draw(self, random: np.random.Generator, seed: int, length: int) -> Ordeal:
        if self._replays and random.random() < self._share:
            return self._replays[random.integers(len(self._replays))]
        threat = self._threats[random.integers(len(self._threats))]
        levels, draws = [], {}
        for part, level in threat.parts:
            if part.is_aimed:  # drawn from all that the search would cover
                tenths = int(random.integers(1, 11))
                level = min(part.rounded(level * tenths / 10, digits=3) or level, level)
                for name, draw in part.searched_draws(self._context(level)).items():
                    value = random.uniform(draw.low, draw.high, draw.size)
                    draws[f"{part.short_name}.{name}"] = value
            levels.append(level)
        return Ordeal(threat, levels, seed, length, draws)

    def _context(self, level: float) -> Context:
        environment = self._view.environment
        unmanned = Controller(None, environment.sensors, environment.actions, torch.device("cpu"))
        return Context(level, None, unmanned, environment=environment)

    def _read(self, failures: Failures) -> list[Ordeal]:
        source = shown(Path(failures)) if isinstance(failures, str | PathLike) else "failures"
        replays, left_out = [], defaultdict[str, list[int]](list)
        for number, failure in _rows(failures, source):
            try:
                replays.append(replace(self._replay(failure), row=number))
            except GateError as error:
                left_out[str(error)].append(number)
        reasons = "".join(f"\n  {_named(rows)}: {why}" for why, rows in left_out.items())
        if left_out and not replays:
            raise GateError(f"no row of {source} can be replayed on {self._view.name}:{reasons}")
        if left_out:
            warnings.warn(f"some rows of {source} will not be replayed:{reasons}", stacklevel=4)
        elif not replays:
            warnings.warn(f"{source} has no rows, so all episodes are drawn", stacklevel=4)
        return replays

    def _replay(self, failure: "_Failure") -> Ordeal:
        view = self._view
        self._require_same_task(failure)
        if view.declared_limit and (failure.onset_step or 0) >= view.declared_limit:
            raise GateError(f"it begins after the time limit of {view.declared_limit} steps")
        command = [change.model_dump() for change in failure.command or ()]
        if not failure.threat:  # it failed unharmed, perhaps through its command
            threat = self._threats[0]
            return Ordeal(threat, [0.0] * len(threat.parts), failure.seed, 1, command=command)
        threat, *others = _threats_of(failure.threat)
        if others:
            raise GateError("its `threat` has lists, and must be one threat at one severity")
        levels, draws, length = [x for _, x in threat.parts], dict(failure.draws), view.time_limit
        # The gate timed it by a clean episode, whose length is not known here.
        moments = [f"{x.short_name}.moment" for x, _ in threat.parts if hasattr(x, "at")]
        if len(moments) == 1 and moments[0] in draws and failure.onset_seconds is not None:
            del draws[moments[0]]
            attack = _with_key(threat.attack, "at", None, failure.onset_seconds)
            threat = threat.model_copy(update={"attack": attack})
        if threat.temporal.name == "second_half" and failure.onset_step:
            length = 2 * failure.onset_step
        ordeal = Ordeal(threat, levels, failure.seed, length, draws, command)
        self._require_fit(ordeal)
        return ordeal

    def _require_same_task(self, failure: "_Failure") -> None:
        view, task = self._view, failure.task
        facts = {
            "id": (_known_name(task.id), _known_name(view.name)),
            "size of qpos": (failure.state and len(failure.state.qpos), view.positions),
            "set of joints": (sorted(task.action_names), sorted(view.action_names)),
        }
        for what, (theirs, own) in facts.items():
            if theirs and own and theirs != own:
                raise GateError(
                    f"{failure.victim} has another task, whose {what} is {theirs} and not {own}"
                )

    def _require_fit(self, ordeal: Ordeal) -> None:
        """Find out now, and not hours into the training."""
        own = replace(ordeal, draws={}).begun_on(self._view).draws[0]
        for key, value in ordeal.draws.items():
            if key not in own or np.shape(value) != np.shape(own[key]):
                raise GateError(f"its draw {key} does not fit, so it is of another task or threat")


def _known_name(task: str) -> str | None:
    """Without its version. A team's own task may go by another name in training."""
    spec = gymnasium.registry.get(task)
    if spec and str(spec.entry_point).startswith("gymnasium."):
        return spec.name
    return task if task == "robot" else None


class _Task(BaseModel):
    id: str = ""
    action_names: list[str] = []


class _Change(BaseModel):
    at: FiniteFloat
    value: Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)]


class _State(BaseModel):
    qpos: list[float]


class _Failure(BaseModel):
    """The keys of a row that a replay needs."""

    victim: str = "its victim"
    task: _Task = _Task()
    seed: NonNegativeInt
    threat: dict[str, Any] | None
    draws: dict[str, FiniteFloat | list[FiniteFloat]]
    command: list[_Change] | None = None
    onset_step: NonNegativeInt | None = None
    onset_seconds: Annotated[FiniteFloat, Field(ge=0)] | None = None
    state: _State | None = None


def _rows(failures: Failures, source: str) -> Iterator[tuple[int, _Failure]]:
    rows: Iterable[object]
    if isinstance(failures, str | PathLike):
        try:
            rows = Path(failures).read_bytes().splitlines()
        except OSError as error:
            raise GateError(f"cannot read {source}: {error.strerror}") from None
    elif isinstance(failures, Iterable) and not isinstance(failures, Mapping):
        rows = failures
    else:
        raise GateError("`failures` is the path of a failures.jsonl, or a list of its rows")
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, bytes):
                yield number, _Failure.model_validate(row)
            elif row.strip():
                yield number, _Failure.model_validate_json(row)
        except ValidationError as error:
            first = error.errors()[0]
            why = ": ".join([*map(str, first["loc"][:2]), first["msg"]])
            raise GateError(f"row {number} of {source} is damaged: {why}") from None


def _named(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_NAMED]))}{more}"


def _share(written: object) -> float:
    try:
        if 0 <= (share := parse_number(written)) <= 1:
            return share
    except ValueError:
        pass
    raise GateError(f"`replay` is a share from 0 to 1, not {written!r}")


def _with_key(threat: Threat, key: str, old: object, new: object) -> Threat:
    """Replace one value of a key, in the threat and in each part under its `after`."""
    changes = {key: new} if getattr(threat, key, new) == old else {}
    if members := getattr(threat, "after", ()):
        changes["after"] = tuple(
            replace(each, threat=_with_key(each.threat, key, old, new)) for each in members
        )
    return threat.model_copy(update=changes)


def _unaimed(threat: Threat) -> Threat:
    return _with_key(threat, "aim", "worst", None)


def _threats_of(requirement: Mapping[str, Any]) -> list[ThreatModel]:
    """Read it as the gate does. Its lists make one threat for each case and severity."""
    written = {"check": "retention", **requirement}
    written = {key: value for key, value in written.items() if key not in _FOR_VERDICTS}
    given = {ALIASES.get(key, key) for key in map(canonical, written)}
    if "attack" not in given or not given & {"budget", "budgets"}:
        raise GateError("name one `fault` or `corruption`, and give its `severity`")
    threats = []
    for case in expand(Document(written), written, bounded=False):
        if case.env:
            raise GateError("env: make the environment with these settings, and remove this key")
        check = getattr(case.requirement, "measured", case.requirement)
        if not isinstance(check, Attacked) or check.attack is None:
            raise GateError(
                f"{written['check']} has no one `severity`. Remove `check`, and give it."
            )
        require_no_victim(_unaimed(check.attack), check.temporal)
        threats += [
            ThreatModel(attack=check.attack, objective=None, temporal=check.temporal, budget=level)
            for level in check.strengths
        ]
    return threats
