"""The first episodes of a new victim, and what they say about its set-up."""

import time

import gymnasium
import numpy as np
import torch

from robustgate.core.errors import GateError
from robustgate.envs.settings import EnvSpec
from robustgate.evaluation.records import CLEAN, RANDOM
from robustgate.evaluation.rollout import Step
from robustgate.evaluation.runner import Runner

EPISODES = 8
_MOST_STEPS, _MOST_SECONDS = 10_000, 20


def _has_time_limit(env: EnvSpec) -> bool:
    registered = gymnasium.registry.get(env.id.rpartition(":")[2])
    declared = env.max_steps or env.kwargs.get("max_episode_steps")
    return bool(declared or env.suite != "gymnasium" or getattr(registered, "max_episode_steps", 0))


def require_episodes_end(runner: Runner) -> None:
    """Many tasks with no declared limit end by themselves, so only playing one can tell."""
    env, started = runner.loaded.spec.env, time.monotonic()

    def watch(step: Step) -> None:
        is_slow = len(block) == 1 and time.monotonic() - started > _MOST_SECONDS
        if is_slow or step.timestep.step >= _MOST_STEPS:
            raise GateError(
                f"{env.id} declares no time limit, and an episode was still running after "
                f"{step.timestep.step} steps. Set `env.max_steps` to the length of the task."
            )

    for block in () if _has_time_limit(env) else (range(1), range(1, EPISODES)):
        runner.watch(CLEAN, block, watch)


def returns_of(runner: Runner) -> tuple[np.ndarray, np.ndarray]:
    """The victim's, and those of random actions."""
    records = runner.records([CLEAN, RANDOM], EPISODES)
    clean, random = (np.array([each.total_reward for each in rows]) for rows in records.values())
    return clean, random


def remarks_on(runner: Runner, clean: np.ndarray, random: np.ndarray) -> list[str]:
    remarks = [
        f"clean return over {len(clean)} episodes: {clean.mean():.4g} (SD {clean.std():.3g}); "
        f"random actions: {random.mean():.4g}"
    ]
    if clean.mean() - random.mean() <= 2 * np.hypot(clean.std(), random.std()) / np.sqrt(EPISODES):
        remarks.append(
            "warning: that is no better than random. Check the environment and wrappers."
        )
    starts, env = runner.loaded.examples, runner.loaded.spec.env
    if torch.equal(starts[0], starts[1]) and not np.ptp(clean) and not env.deterministic:
        remarks.append(
            "warning: the episodes were all alike, so they count as one. Make the environment use "
            "its seed. If the task really has one start, set `env.deterministic: true` in the "
            "victim file, as --set env.deterministic=true does."
        )
    return remarks
