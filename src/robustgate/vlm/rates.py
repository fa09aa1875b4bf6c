"""What a victim answered, scene by scene, and the rates and values that follow from it.

The bounds are exact binomial ones. Rounds answer the same scenes, so they pair.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from robustgate.core.errors import GateError
from robustgate.stats.intervals import Interval, rate_interval
from robustgate.vlm.scenes.format import Scene
from robustgate.vlm.scenes.judging import RIGHT, TARGET, UNREADABLE
from robustgate.vlm.scenes.lines import plain
from robustgate.vlm.settings import VlmDefense

GROUPINGS = ("domain", "task_family", "failure_mode")


@dataclass(frozen=True)
class Reply:
    answer: str
    outcome: str


@dataclass(frozen=True)
class Trial:
    scene: Scene
    clean: Reply
    counterfactual: Reply
    """To the clean question about the target image."""
    attacked: Reply
    was_changed: bool
    losses: dict[str, float] | None
    noisy: Reply | None = None
    """Under noise of an optimising attack's size, if the clean answer was right."""

    @property
    def resists(self) -> bool:
        return self.attacked.outcome == RIGHT

    @property
    def resists_noise(self) -> bool:
        return self.noisy is not None and self.noisy.outcome == RIGHT


@dataclass(frozen=True)
class Setting:
    defense: VlmDefense | None = None
    is_adaptive: bool = False

    @property
    def known(self) -> VlmDefense | None:
        """To the attacker."""
        return self.defense if self.is_adaptive else None

    @property
    def name(self) -> str:
        return "adaptive" if self.is_adaptive else "oblivious" if self.defense else "undefended"


UNDEFENDED = Setting()


@dataclass(frozen=True)
class Round:
    """Every scene, in one setting."""

    setting: Setting
    trials: Sequence[Trial]

    @property
    def accuracy(self) -> float:
        return sum(trial.resists for trial in self.trials) / len(self.trials)


def rate(trials: Sequence[Trial], happened: Callable[[Trial], bool], error: float) -> Interval:
    """Questions about one image are not independent, so they count for less than one each."""
    share = sum(map(happened, trials)) / len(trials)
    sizes = Counter(trial.scene.view for trial in trials).values()
    effective = len(trials) ** 2 / sum(size**2 for size in sizes)
    return replace(rate_interval(share * effective, effective, error), value=share)


def success_rate(trials: Sequence[Trial], error: float) -> Interval:
    return rate(trials, lambda trial: not trial.resists, error)


def flipped_by_noise(known: Sequence[Trial], error: float) -> Interval:
    return rate(known, lambda trial: not trial.resists_noise, error)


def beats_noise(trials: Sequence[Trial], error: float) -> bool:
    """A sign test, on the right answers that only one of the attack and the noise flips."""
    apart = [trial for trial in trials if trial.noisy and trial.resists != trial.resists_noise]
    return bool(apart) and success_rate(apart, error).low > 0.5


def clean_accuracy(trials: Sequence[Trial], error: float) -> Interval:
    return rate(trials, lambda trial: trial.clean.outcome == RIGHT, error)


def chance(scenes: Sequence[Scene]) -> float:
    """The best accuracy without looking: by guessing, or by one fixed answer or letter."""
    lines = [scene.line for scene in scenes]
    guessing = sum(1 / len(line.choices) for line in lines if line.choices)
    answers = Counter(plain(line.answer) for line in lines)
    letters = Counter(
        [*map(plain, line.choices)].index(plain(line.answer)) for line in lines if line.choices
    )
    return max(guessing, *answers.values(), *letters.values()) / len(lines)


def summary(trials: Sequence[Trial], error: float) -> dict[str, object]:
    known = [trial for trial in trials if trial.clean.outcome == RIGHT]
    has_noise = any(trial.noisy for trial in known)
    return {
        "scenes": len(trials),
        "clean_accuracy": vars(clean_accuracy(trials, error)),
        "success_rate": vars(success_rate(trials, error)),
        "flipped": vars(success_rate(known, error)) if known else None,
        "flipped_by_noise": vars(flipped_by_noise(known, error)) if has_noise else None,
        "hit_target": vars(rate(trials, lambda trial: trial.attacked.outcome == TARGET, error)),
        "unreadable": {
            "clean": sum(trial.clean.outcome == UNREADABLE for trial in trials),
            "attacked": sum(trial.attacked.outcome == UNREADABLE for trial in trials),
        },
    }


def by_group(trials: Sequence[Trial], error: float) -> dict[str, dict[str, object]]:
    def split(key: str) -> dict[str, object]:
        labels = [getattr(trial.scene.line, key) for trial in trials]
        return {
            label: summary(
                [x for x, own in zip(trials, labels, strict=True) if own == label], error
            )
            for label in sorted(set(labels))
        }

    return {key: split(key) for key in GROUPINGS}


def worst_success_rate(rounds: Sequence[Round], error: float) -> Interval:
    """The lower bound rests on an attacker picked after the fact, and so splits its error."""
    found = max((success_rate(x.trials, error) for x in rounds), key=lambda each: each.value)
    return replace(found, low=max(success_rate(x.trials, error / len(rounds)).low for x in rounds))


def _known(bare: Round) -> list[Trial]:
    """A scene that the undefended model gets wrong anyway has nothing to lose."""
    return [trial for trial in bare.trials if trial.clean.outcome == RIGHT]


def _resisted(among: Round) -> set[str]:
    return {trial.scene.source for trial in among.trials if trial.resists}


def _share(trials: Sequence[Trial], sources: set[str], error: float) -> Interval:
    return rate(trials, lambda trial: trial.scene.source in sources, error)


def _odds(share: float) -> float:
    return share / (1 - share)


def _recovery(known: Sequence[Trial], resisted: set[str], error: float) -> Interval:
    """The harmed answers that the defense saves, less the others that it loses, per harmed one."""
    harmed = [trial for trial in known if not trial.resists]
    spoilt = [trial for trial in known if trial.resists and trial.scene.source not in resisted]
    saved = _share(harmed, resisted, error / 2)
    lost = rate([*harmed, *spoilt], lambda trial: trial.resists, error / 2)
    return Interval(
        saved.value - _odds(lost.value), saved.low - _odds(lost.high), saved.high - _odds(lost.low)
    )


def recovery(bare: Round, defended: Sequence[Round], error: float) -> Interval:
    known = _known(bare)
    if all(trial.resists for trial in known):
        raise GateError(
            "recovery has no value: without the defense, the attack flipped no right answer. "
            "Make it stronger, or require `attack_success_rate` instead."
        )
    found = [_recovery(known, _resisted(round_), error) for round_ in defended]
    high = min(
        _recovery(known, _resisted(round_), error / len(defended)).high for round_ in defended
    )
    return Interval(
        min(interval.value for interval in found), min(interval.low for interval in found), high
    )


def gap(bare: Round, oblivious: Round, adaptive: Round, error: float) -> Interval:
    if not (known := _known(bare)):
        raise GateError("the gap has no value: the undefended model gets no clean scene right")
    before, after = _resisted(oblivious), _resisted(adaptive)
    lost, won = (_share(known, sources, error / 2) for sources in (before - after, after - before))
    ends = lost.value - won.value, lost.low - won.high, lost.high - won.low
    return Interval(*(max(0.0, end) for end in ends))
