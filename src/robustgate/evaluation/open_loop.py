"""Episodes whose actions are given, which show what the task does whatever the victim."""

from collections.abc import Sequence

import numpy as np

from robustgate.core.isolation import isolated
from robustgate.core.noise import Noise
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.lens import Lens
from robustgate.envs.traces import STEPS_A_FRAME, Trace, Tracer
from robustgate.policy.action_units import random_actions


def play(
    environment: Environment,
    seeds: Sequence[int],
    most_steps: int,
    script: np.ndarray | None = None,
) -> list[Trace]:
    """In open loop. All episodes take the script's actions, and then the same random ones.

    With no script, each takes random actions of its own.
    """
    return play_with_stats(environment, seeds, most_steps, script)[0]


def play_with_stats(
    environment: Environment, seeds: Sequence[int], most_steps: int, script: np.ndarray | None
) -> tuple[list[Trace], list[EpisodeStats]]:
    noise = Noise.from_seeds(seeds if script is None else [0] * len(seeds)).fork("open loop")
    tracer, episodes = Tracer(environment.sensors, len(seeds)), np.arange(len(seeds))
    with isolated(seeds[0]), EpisodeBatch(environment, seeds) as batch:
        for step in range(most_steps):
            if not len(batch):
                break
            if script is not None and step < len(script):
                wanted = script[[step] * len(batch)]
            else:
                wanted = random_actions(environment.actions, noise.rows(episodes).fork(step))
            states = batch.states() if environment.draws_its_state else ()
            if states and step % STEPS_A_FRAME:
                rows = batch.observe_through(range(len(batch)), [Lens(is_capped=True)] * len(batch))
            else:
                rows = batch.observe()
            actions = batch.permitted(wanted)
            rewards, going = batch.step(actions.copy())
            tracer.add(episodes, rows, actions, rewards, states)
            episodes = episodes[going]
    return tracer.traces(batch.episode_stats, episodes.tolist()), batch.episode_stats


def play_again(environment: Environment, trace: Trace) -> Trace:
    return play(environment, [trace.seed], len(trace.actions), trace.actions)[0]
