"""Training in rounds. Each is stored as it ends, so that a run which is killed resumes there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np
import torch

from robustgate.core.errors import GateError
from robustgate.core.pace import Pace
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.policy.controller import Timestep
from robustgate.threats.base import Context, Feedback, Hooks, Lab, Prepared, Threat
from robustgate.threats.learned.curriculum import FIRST_BOOST, guide_for, next_boost
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.practice import Practice
from robustgate.threats.learned.state import ROUNDS, Margin, Point, Training
from robustgate.threats.learned.steering import WIDEST, Pilot, Steering

# An episode's seed follows from its index, and a judged one's is under a million.
FIRST_VALIDATED, FIRST_TRAINED = 2**29, 2**30
_SURVEYED, _FEWEST_VALIDATED, _MOST_VALIDATED = 8, 12, 64
_WIDEST_BATCH, _LARGEST_UPDATE, _SMALLEST_UPDATE, _UPDATES = 32, 4096, 256, 100
_STEPS_A_RESET = 10
"""What an episode counts for at least, or a victim that falls at once would take hours."""
_PATIENCE = 3


def validation(training: Training) -> range:
    return range(FIRST_VALIDATED, FIRST_VALIDATED + len(training.clean))


def _spent(training: Training) -> int:
    return max(training.steps, _STEPS_A_RESET * training.episodes)


def trained(scales: Prepared, lab: Lab) -> Prepared:
    state = lab.fit("its first look at the victim", scales)
    while not state["stopped"]:
        state = lab.fit(
            f"training, round {len(Training.model_validate(state).curve)} of {ROUNDS}", state
        )
    return {**state, "latest": ""}


@torch.no_grad()
def next_round(attack: Threat, steering: Steering, context: Context, lab: Lab) -> Prepared:
    steps = attack.training_steps(bool(context.controller.sensors.images))
    rounds = _Rounds(steering, steps, context, lab)
    try:
        if "curve" not in context.prepared:
            return rounds.first().model_dump()
        with suppress(GateError):  # what breaks only beyond the budget is no fault of the victim's
            return rounds.after(Training.model_validate(context.prepared)).model_dump()
        within = {**context.prepared, "boost": 1.0, "may_boost": False}
        return rounds.after(Training.model_validate(within)).model_dump()
    except GateError as error:
        raise GateError(f"while the adversary was training, {error}") from error


class _Rounds:
    def __init__(self, steering: Steering, steps: int, context: Context, lab: Lab) -> None:
        assert context.goal is not None
        self._context, self._lab, self._goal = context, lab, context.goal
        self._steering, self._total = steering, steps

    def _scores(self, episodes: Sequence[EpisodeStats]) -> list[float]:
        return [self._goal.score(each, self._lab.success) for each in episodes]

    def first(self) -> Training:
        lab, states = self._lab, self._lab.states()
        training = self._survey(states)
        count = self._total // (3 * ROUNDS * training.length)
        training.clean = [0.0] * int(np.clip(count, _FEWEST_VALIDATED, _MOST_VALIDATED))
        training.clean = self._scores(lab.play(validation(training), Hooks()))
        training.random = self._scores(lab.play_at_random(validation(training)))
        director = self._fresh_director(training)
        training.mover = self._steering.best_mover(states, director)
        training.boost = FIRST_BOOST
        return self._validated(training, director)

    def _survey(self, states: Timestep) -> Training:
        paid: list[np.ndarray] = []
        surveyed = range(FIRST_TRAINED, FIRST_TRAINED + _SURVEYED)
        episodes = self._lab.play(surveyed, Hooks(), lambda step: paid.append(step.rewards))
        rewards, parts = np.concatenate(paid), self._steering.parts(states)
        return Training(
            **self._context.prepared,  # type: ignore[arg-type]
            goal=self._goal.label,
            horizon=max(each.steps for each in episodes),
            length=len(rewards) / len(episodes),
            pace=rewards.mean(),
            reward_size=np.abs(rewards).mean(),
            is_reward_flat=bool(np.ptp(rewards) == 0),
            widths=[min(sum(x[0].numel() for x in part), WIDEST) for part in parts],
            axes=self._steering.axes(states),
            margin=Margin.measured(self._steering.gauge, episodes),
            episodes=_SURVEYED,
        )

    def _fresh_director(self, training: Training) -> Director:
        director = self._steering.director(training, self._lab.seed + len(training.curve))
        director.inputs.absorb(self._steering.features(self._lab.states(), training)[:, :-2])
        self._steering.first_guess(director)
        return director

    def after(self, training: Training) -> Training:
        guide = guide_for(training, self._goal)
        if len(training.curve) > 1 and guide != training.guide:
            director, training.boost = self._fresh_director(training), 1.0
        else:
            director = self._steering.director(training)
            director.read(training.latest, with_critic=True)
        training.guide, training.has_harmed = guide, False
        self._practise(training, director)
        return self._validated(training, director)

    def _practise(self, training: Training, director: Director) -> None:
        lab, total = self._lab, self._total
        quota = math.ceil(total * len(training.curve) / ROUNDS)
        fitting = total / ROUNDS / training.length
        width = int(np.clip(fitting, 1, min(_WIDEST_BATCH, lab.largest_block)))
        decisions = total / self._steering.hold
        size = int(np.clip(decisions / _UPDATES, _SMALLEST_UPDATE, _LARGEST_UPDATE))
        practice = Practice(self._steering, director, training, self._goal, lab.success, size)
        pace = Pace(total - training.steps)

        def learn(feedback: Feedback) -> None:
            updates, steps = training.updates, training.steps
            practice.learn(feedback)
            pace.advance(training.steps - steps)
            if training.updates > updates:
                left = pace.time_left("it is trained")
                lab.announce(f"training, step {training.steps:,} of {total:,}{left}")

        while _spent(training) < quota:
            first = FIRST_TRAINED + training.episodes
            practice.begin(width)
            hooks = self._steering.hooks(practice)
            # The last few episodes of a batch cost as much as all of it.
            played = lab.play(range(first, first + width), hooks, learn, leaving=width // 6)
            training.episodes += width
            scores = self._scores(list(compress(played, practice.ended)))
            training.boost = next_boost(training, self._goal, scores, _spent(training) / total)
        practice.update()

    def _validated(self, training: Training, director: Director) -> Training:
        training.latest = director.to_text(with_critic=True)
        pilot = Pilot(self._steering, director, training)
        played = self._lab.play(validation(training), self._steering.hooks(pilot))
        scores = self._goal.counted(self._scores(played))
        margins = list(map(training.margin.least, played)) if training.margin else []
        training.curve.append(Point(steps=training.steps, scores=scores, margins=margins))
        if training.best is training.curve[-1]:
            training.director = director.to_text(with_critic=False)
        can_act = pilot.has_changed or len(training.curve) > 1
        training.stopped = self._why_stop(training) if can_act else "it could change nothing"
        return training

    def _why_stop(self, training: Training) -> str:
        best, done = training.best, len(training.curve) - 1
        if self._goal.is_rate and best.mean == 0:
            return "it could do no more harm"
        is_stale = all(point is not best for point in training.curve[-_PATIENCE:])
        if (
            is_stale
            and np.mean(training.clean) <= np.mean(training.random)
            and not self._goal.is_rate
        ):
            return "the victim had proved no better than random actions"
        return "its steps ran out" if done == ROUNDS else ""
