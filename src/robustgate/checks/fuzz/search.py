"""Climbs towards the envelope's most dangerous scenario, on episodes that no verdict reads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from robustgate.checks.closed_loop import AtOneBudget
from robustgate.checks.fuzz.envelope import LEVELS, Part, Scenario, Source, Space
from robustgate.checks.plan import Adversary
from robustgate.core.errors import GateError
from robustgate.evaluation.records import CLEAN, RANDOM, Condition
from robustgate.evaluation.scouting import Danger, Try, has_slope, mean_danger
from robustgate.stats.climbing import Climb, on_few_levels
from robustgate.threats.base import Context, Draw, Threat

if TYPE_CHECKING:
    from robustgate.evaluation.runner import Runner

_SEARCHED, _AUDITED = 9_000_000, 9_500_000  # the first of their episodes
_REPLAYS, _FINALISTS, _MOST_ROUNDS = 8, 3, 8
_PLAINLY = 0.75  # of the episodes. Steps that only just fail would add up to one that does not.
_ABSENT = 1 / 16  # the share of a severity's axis on which its part does not act


class Cube:
    """Maps the unit cube to scenarios.

    Its axes are the severities, the choices of attack and schedule, the command, and the draws.
    """

    def __init__(self, space: Space, context: Context, command_axes: int) -> None:
        self._space, self._slots = space, len(space.corruptions) + bool(space.attacks)
        self._command = slice(self._slots + 2, self._slots + 2 + command_axes)
        self._draws: dict[Source, list[tuple[str, Draw, int]]] = defaultdict(list)
        wraps = [False] * self._command.stop
        for source in space.corruptions:
            draws = {} if source.attack.is_trained else source.attack.searched_draws(context)
            for name, draw in draws.items():
                self._draws[source].append((name, draw, len(wraps)))
                wraps += [draw.wraps] * (draw.size or 1)
        self.wraps = np.array(wraps)
        sources = space.corruptions + space.attacks
        self._varies_at_corners = len(wraps) > self._slots + 2
        self.has_range = (
            self._varies_at_corners
            or any(source.span.min < source.span.max for source in sources)
            or len(space.corners()) * len(space.temporal) > 1
        )

    def corners(self, points: np.ndarray, order: np.random.Generator) -> np.ndarray:
        """Move points to the fullest mixes at their tops, with each command at an end."""
        space, corners = self._space, self._space.corners()
        corners = [corners[index] for index in order.permutation(len(corners))]
        points = points[: None if self._varies_at_corners else len(corners)].copy()
        points[:, self._command] = points[:, self._command].round()
        for index, point in enumerate(points):
            corner = corners[index % len(corners)]
            mix = [part.source for part in corner.parts]
            point[: len(space.corruptions)] = [source in mix for source in space.corruptions]
            if space.attacks:
                point[self._slots - 1] = is_attacked = mix[-1] in space.attacks
                point[self._slots] = _share_of(space.attacks, mix[-1]) if is_attacked else 0
            point[self._slots + 1] = _share_of(space.temporal, corner.temporal)
        return points

    def mixed(self, points: np.ndarray, order: np.random.Generator) -> np.ndarray:
        """Leave each point with as many parts as may act at once, chosen at random."""
        points = points.copy()
        for point in points:
            point[order.permutation(self._slots)[self._space.combine :]] = 0
        return points

    def coarse(self, points: np.ndarray) -> np.ndarray:
        """Each level of a part is a stage of `Threatened`, so a batch is given only a few."""
        points = points.copy()
        for slot in range(self._slots):
            if (acts := points[:, slot] >= _ABSENT).any():
                points[acts, slot] = on_few_levels(points[acts, slot], LEVELS)
        return points

    def at(self, point: np.ndarray) -> Scenario:
        space = self._space
        sources = [*space.corruptions, *_chosen(space.attacks, point[self._slots])]
        strongest = sorted(np.argsort(-point[: self._slots], kind="stable")[: space.combine])
        parts = (self._part(sources[x], point[x], point) for x in strongest if point[x] >= _ABSENT)
        (temporal,) = _chosen(space.temporal, point[self._slots + 1])
        return Scenario(tuple(parts), temporal, tuple(point[self._command].tolist()))

    def _part(self, source: Source, share: float, point: np.ndarray) -> Part:
        share, span = float(share - _ABSENT) / (1 - _ABSENT), source.span
        if source in self._space.attacks or source.attack.is_trained:  # each level has a batch
            return Part(source, *_chosen(source.strengths, share))
        level = source.attack.rounded(span.min + share * (span.max - span.min), digits=3)
        strength = span.max if share == 1 else min(max(level, span.min), span.max)
        draws = []
        for name, draw, first in self._draws[source]:
            shares = point[first : first + (draw.size or 1)]
            values = (draw.low + (draw.high - draw.low) * shares).tolist()
            draws.append((name, tuple(values) if draw.size else values[0]))
        return Part(source, strength or source.strengths[0], tuple(draws))


def _chosen(options: Sequence, share: float) -> list:
    return [options[min(int(share * len(options)), len(options) - 1)]] if options else []


def _share_of(options: Sequence, option: object) -> float:
    return (options.index(option) + 0.5) / len(options)


@dataclass
class Candidate:
    scenario: Scenario
    point: np.ndarray = field(default_factory=lambda: np.zeros(0))
    played: dict[int, tuple[Danger, float]] = field(default_factory=dict)
    """The danger and the score of each episode, by its place in the search's block."""

    @property
    def danger(self) -> Danger:
        return mean_danger([danger for danger, _ in self.played.values()])


class Search:
    def __init__(self, holds: AtOneBudget, space: Space, runner: Runner, episodes: int) -> None:
        """Each candidate is played on so many `episodes`, and the best on at least eight."""
        self._holds, self._space, self._runner, self._episodes = holds, space, runner, episodes
        self._goal, environment = holds.goals[-1], runner.loaded.environment
        self._block = range(_SEARCHED, _SEARCHED + max(episodes, _REPLAYS))
        self.commands = environment.simulator.commands
        context = Context(0, None, runner.shipped, environment=environment)
        self._cube = Cube(space, context, self.commands.axes if self.commands else 0)
        if not self._cube.has_range:
            raise GateError(
                "the envelope has no range, so there is nothing to search. Give a threat a range "
                "of severities, or `env.command` a range, or judge this one case without `fuzz`."
            )
        self._climb = Climb(self._cube.wraps, runner.sampling.seed)
        self._order = np.random.default_rng([runner.sampling.seed, 1])
        self._tried: dict[Scenario, Candidate] = {}
        self.steps = 0
        """Of all its episodes, if each lasted as long as a clean one."""

    @property
    def tried(self) -> list[Candidate]:
        """The most dangerous first."""
        return sorted(self._tried.values(), key=lambda candidate: candidate.danger, reverse=True)

    def explore(self, examples: int) -> None:
        """Try the corners and an even spread, and then step away from the most dangerous."""
        cube, climb = self._cube, self._climb
        count = max(math.ceil(examples / 4), min(len(self._space.corners()), 3 * examples // 4))
        corners = cube.corners(climb.spread(count), self._order)
        spread = cube.mixed(climb.spread(max(examples // 2 - len(corners), 1)), self._order)
        self._try(np.vstack([corners, spread]), examples)
        for rounds_left in range(min(_MOST_ROUNDS, math.ceil(examples / 8)), 0, -1):
            if (left := examples - len(self._tried)) <= 0:
                break
            if any(self.value(x) <= 1 / _REPLAYS for x in self._replay(1) if self._is_count):
                return  # nothing could fail more plainly
            parents = np.array([candidate.point for candidate in self.tried])
            self._try(climb.near(parents, math.ceil(left / rounds_left)), examples)
        self._replay(_FINALISTS)

    def _try(self, points: np.ndarray, examples: int) -> None:
        fresh = []
        for point in self._cube.coarse(points):
            scenario = self._cube.at(point)
            is_new = scenario not in self._tried and bool(scenario.parts or scenario.command)
            if is_new and len(self._tried) < examples:
                self._tried[scenario] = candidate = Candidate(scenario, point)
                places = len(self._tried) * self._episodes + np.arange(self._episodes)
                fresh.append((candidate, (places % len(self._block)).tolist()))
        self._play(fresh, self._block)

    def _replay(self, count: int) -> list[Candidate]:
        """Play the best few on all episodes, since one may have been unlucky. Return the best."""
        size = len(self._block)
        waiting = [x for x in self.tried if len(x.played) < size]
        count = max(count, min(sum(x.danger.failed > 0 for x in waiting), _FINALISTS))
        missing = [(x, [at for at in range(size) if at not in x.played]) for x in waiting[:count]]
        self._play(missing, self._block)
        return self._finalists[:1]

    @property
    def _finalists(self) -> list[Candidate]:
        return [x for x in self.tried if len(x.played) == len(self._block)]

    def suspects(self) -> list[Scenario]:
        """Return the most dangerous scenario and all that seem to break the bound, to be judged.

        Draws that no key fixes are left to chance, and then aimed if the search saw a failure.
        """
        best, *rest = self._finalists
        broken = [x for x in (best, *rest) if self._is_broken(x)]
        pinned = [self._pinned(x.scenario) for x in broken or [best]]
        aimed = [scenario for scenario in pinned if broken and scenario.is_aimed][:1]
        found = [*(scenario.unaimed() for scenario in pinned), *aimed]
        return [*found, replace(best.scenario.at_top(), command=())]

    def _pinned(self, scenario: Scenario) -> Scenario:
        """Give each part the keys that fix its draws, and keep only those that have no key."""
        for index, part in enumerate(scenario.parts):
            if part.draws:
                alone = Scenario((replace(part, draws=()),), scenario.temporal)
                condition, draws = self._conditions(alone)[0], dict(part.draws)
                threat = self._runner.pinned(part.source.attack, condition, self._block, draws)
                free = threat.searched_draws(self._runner.context(condition, {}))
                left = tuple(draw for draw in part.draws if draw[0] in free)
                source = replace(part.source, attack=threat)
                scenario = scenario.with_part(index, Part(source, part.strength, left))
        return scenario

    @property
    def _is_count(self) -> bool:
        return self._holds.IS_A_COUNT

    def value(self, candidate: Candidate) -> float:
        """Return its retention, or else its mean score, which for a rate is the share kept."""
        mean = fmean(self._goal.counted([score for _, score in candidate.played.values()]))
        if self._holds.check != "retention":
            return mean
        floor = self._runner.sampling.floor
        if floor == "random" or not self._goal.is_return:
            floor = self._mean_of(RANDOM) if floor == "random" else 0.0
        headroom = self._mean_of(CLEAN) - float(floor)
        return (mean - float(floor)) / headroom if headroom > 0 else 1.0

    def _mean_of(self, condition: Condition) -> float:
        success = self._runner.loaded.environment.spec.success
        records = self._runner.episodes_of(condition, self._block)
        return fmean(self._goal.score(record, success) for record in records)

    def _is_broken(self, candidate: Candidate) -> bool:
        if (limit := self._holds.threshold) is None:
            return False
        if self._is_count:
            limit = 1 - (self._holds.rate_to_rule_out(limit, self._runner.sampling) or 0)
        return self.value(candidate) < limit

    def fails_afresh(self, scenario: Scenario, episodes: int) -> bool:
        """Whether it seems to break the bound on episodes that did not help to find it."""
        candidate = Candidate(scenario)
        self._play([(candidate, range(episodes))], range(_AUDITED, _AUDITED + episodes))
        return self._is_broken(candidate)

    def weakness(self, episodes: int) -> str | None:
        """Return why the search cannot stand for the worst case, if there is a sign of that."""
        if not has_slope([candidate.danger for candidate in self.tried]):
            return f"all {len(self._tried)} tries of the search went alike, so nothing steered it"
        points = self._cube.mixed(Climb(self._cube.wraps, 0).spread(episodes), self._order)
        best = Candidate(self._finalists[0].scenario)
        drawn = [Candidate(self._cube.at(point)) for point in self._cube.coarse(points)]
        plays = [(best, range(episodes)), *((x, [at]) for at, x in enumerate(drawn))]
        self._play(plays, range(_AUDITED, _AUDITED + episodes))
        if best.danger <= mean_danger([candidate.danger for candidate in drawn]):
            return "on fresh episodes, the search's worst did no more harm than random draws"
        return None

    def _play(self, plays: Iterable[tuple[Candidate, Sequence[int]]], block: range) -> None:
        """All candidates that share their attack and schedule are one batch."""
        groups: dict[tuple, list[tuple[Candidate, int]]] = defaultdict(list)
        for candidate, places in plays:
            parts = candidate.scenario.parts
            own = [part for part in parts if part.source in self._space.attacks]
            if any(part.source.attack.is_trained for part in parts):  # it trains among the others
                own = list(candidate.scenario.unaimed().parts)
            groups[tuple(own), candidate.scenario.temporal] += [(candidate, at) for at in places]
        length = fmean(record.steps for record in self._runner.episodes_of(CLEAN, block))
        for (_, temporal), group in groups.items():
            acting = {x.source: x for candidate, _ in group for x in candidate.scenario.parts}
            whole = Scenario(tuple(sorted(acting.values(), key=self._turn)), temporal).unaimed()
            tries = [self._as_try(candidate.scenario, whole, at) for candidate, at in group]
            conditions = self._conditions(whole)
            found = [self._runner.sweep(x, self._goal, block, tries) for x in conditions]
            self.steps += round(length * len(tries) * len(found))
            for (candidate, at), *outcomes in zip(group, *found, strict=True):
                candidate.played[at] = max(outcomes)

    def _turn(self, part: Part) -> int:
        names = [source.attack.name for source in self._space.corruptions]
        name = part.source.attack.name
        return names.index(name) if name in names else len(names)

    def _conditions(self, scenario: Scenario) -> list[Condition]:
        if not scenario.parts:  # a threat that every try gives the level 0
            return [Adversary(Threat(name="no threat"), None, scenario.temporal).at(1.0)]
        check = scenario.applied_to(self._holds)
        return [x.at(check.budget) for x in check.adversaries(self._runner.shipped)]

    def _as_try(self, scenario: Scenario, whole: Scenario, episode: int) -> Try:
        levels = {part.source: part.strength for part in scenario.parts}
        draws = {
            f"{part.source.attack.short_name}.{name}": value
            for part in scenario.parts
            for name, value in part.draws
        }
        schedule = self.schedule(scenario)
        command = None if schedule is None else schedule.tolist()
        return Try([levels.get(x.source, 0) for x in whole.parts] or [0], draws, command, episode)

    def schedule(self, scenario: Scenario) -> np.ndarray | None:
        return self.commands.at(scenario.command) if self.commands and scenario.command else None

    def shrinking(self, failing: Scenario) -> list[Scenario]:
        """Return ever milder scenarios that seem to fail about as plainly as this one."""
        steps: list[Scenario] = []

        def replayed(scenario: Scenario) -> Candidate:
            candidate = Candidate(scenario)
            self._play([(candidate, range(len(self._block)))], self._block)
            return candidate

        def fails(scenario: Scenario) -> bool:
            candidate = replayed(scenario)
            if is_plain := self._is_broken(candidate) and candidate.danger.failed >= least:
                steps.append(scenario)
            return is_plain

        least = min(replayed(failing).danger.failed, _PLAINLY) if self._is_count else 0
        self._shrink(failing, fails)
        return steps

    def _shrink(self, scenario: Scenario, fails: Callable[[Scenario], bool]) -> None:
        """Try fewer parts, and then milder levels and a slower command."""
        fewest = 1 if type(self._holds).model_fields["attack"].is_required() else 0
        for index in reversed(range(len(scenario.parts))):
            if len(scenario.parts) > fewest and fails(fewer := scenario.with_part(index)):
                scenario = fewer
        if scenario.temporal.name != "full":  # the simplest to read and to reason about
            modes = (mode for mode in self._space.temporal if mode.name == "full")
            plain = (replace(scenario, temporal=mode) for mode in modes)
            scenario = next(filter(fails, plain), scenario)
        for index, part in enumerate(scenario.parts):
            levels = [level for level in part.source.strengths if level < part.strength]
            while levels:
                middle = (len(levels) - 1) // 2
                milder = scenario.with_part(index, replace(part, strength=levels[middle]))
                if fails(milder):
                    scenario, levels = milder, levels[:middle]
                else:
                    levels = levels[middle + 1 :]
        for component in range(3):
            if self.commands and scenario.command:
                shares = self.commands.milder(scenario.command, component)
                if shares != scenario.command and fails(
                    milder := replace(scenario, command=shares)
                ):
                    scenario = milder
