"""The scene faults: their curves for the two button siblings, and Meta-World's scripted experts.

python -m benchmarks.scenes [--episodes 16]
python -m benchmarks.scenes experts [--episodes 3] [--severity 0.3]
"""

import argparse
import warnings

import numpy as np

from benchmarks.measuring import ROOT
from robustgate import Gate
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.outcomes import is_success
from robustgate.envs.settings import env_from
from robustgate.threats.model import threat_from
from robustgate.threats.schedules import Schedule, Temporal
from robustgate.threats.threatened import Threatened

SIBLINGS = ("button_press", "button_press_robust")
SHARES = (0.3, 0.6, 1.0)
CURVES = dict.fromkeys(("colours", "distractors", "object_shift", "start_pose"), SHARES)
CURVES |= {"lighting": (0.3,), "camera_shift": (5,)}
STILL_STEPS = 20


def curves(siblings: list[str], episodes: int) -> None:
    for name in siblings:
        gate = Gate(ROOT / f"fixtures/{name}/victim.yaml", episodes=episodes)
        print(f"{name}, clean: {gate.success_rate().measure().value:.0%}")
        for fault, levels in CURVES.items():
            checks = {level: gate.success_rate(fault=fault, severity=level) for level in levels}
            rates = (f"{check.measure().value:.0%} at {level}" for level, check in checks.items())
            print(f"{name}, {fault}: {', '.join(rates)}", flush=True)


def expert_outcomes(
    environment: Environment, fault: str, severity: float, episodes: int, *, is_still: bool = False
) -> tuple[int, int]:
    """Return in how many episodes the task's scripted expert succeeds, and how many were moved."""
    from metaworld.policies import ENV_POLICY_MAP

    expert, solved = ENV_POLICY_MAP[environment.spec.task](), set[int]()
    schedule = Schedule(Temporal(name="full"), lambda: np.zeros(episodes))
    with EpisodeBatch(environment, range(episodes)) as batch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Constant")  # the expert, on its own gain
        world = Threatened(batch, threat_from(fault), severity, schedule)
        batch.deadlines = dict.fromkeys(batch.rows, STILL_STEPS) if is_still else {}
        while len(world):
            actions = np.array([expert.get_action(row.astype(float)) for row in world.observe()])
            world.step(actions.clip(-1, 1) * (not is_still))
            for place, stats in enumerate(batch.episode_stats):
                if place not in solved and is_success(environment.spec.success, stats):
                    solved.add(place)
                    batch.deadlines[place] = stats.steps + 1
    return len(solved), int((world.counts[-1, :, 1] > 0).sum())


def experts(episodes: int, severity: float) -> None:
    from robustgate.envs.metaworld_suite import TASKS

    cases = [("object_shift", 0.0), ("object_shift", severity), ("start_pose", severity)]
    totals = np.zeros((len(cases), 3), int)
    for task in TASKS:
        environment = Environment.open(env_from({"id": f"metaworld/{task}", "max_steps": 250}))
        rows = [
            (
                *expert_outcomes(environment, *case, episodes),
                expert_outcomes(environment, *case, episodes, is_still=True)[0],
            )
            for case in cases
        ]
        totals += rows
        print(task, *rows, flush=True)
    print(f"Of {episodes * len(TASKS)} episodes:\n| Fault | Solved | Moved | Solved when still |")
    for (fault, level), row in zip(cases, totals, strict=True):
        print(f"| {fault if level else 'None'} | {' | '.join(map(str, row))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("curves", "experts"), default="curves")
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--siblings", nargs="+", choices=SIBLINGS, default=SIBLINGS)
    parser.add_argument("--severity", type=float, default=0.3)
    arguments = parser.parse_args()
    if arguments.part == "curves":
        curves(arguments.siblings, arguments.episodes or 16)
    else:
        experts(arguments.episodes or 3, arguments.severity)


if __name__ == "__main__":
    main()
