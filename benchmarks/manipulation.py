"""LeRobot checkpoints: the harm of attacks, speed beside LeRobot's evaluation, and memory.

ROBUSTGATE_EXTERNAL_DATA=FOLDER python -m benchmarks.manipulation [attacks] [speed] [memory]

`speed` also needs LeRobot's `dataset` extra, which its evaluation script imports.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from runpy import run_path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.measuring import ROOT, Figure, run_gate
from robustgate import Gate
from robustgate.evaluation.records import CLEAN

# By its path, since one of LeRobot's dependencies installs a package named `tests`.
_TOYS = run_path(str(ROOT / "tests/formats/lerobot_toys.py"))
GOAL, STATE, as_lerobot_loads, save = map(_TOYS.get, ("GOAL", "STATE", "as_lerobot_loads", "save"))
_CHUNKS_OF_TEN = {"chunk_size": 10, "n_action_steps": 10}
REACH = {"id": "metaworld/reach-v3", "max_steps": 100}
BUDGET, EPISODES = 0.03, 20


def victim(checkpoint: Path, env: dict[str, Any], **keys: Any) -> dict[str, Any]:
    return {"format": "lerobot", "checkpoint": str(checkpoint), "env": env, **keys}


def attacks() -> Iterator[str]:
    """Yield each trained checkpoint's successes and return, with the state moved by 3 cm."""
    for name in ("act_state", "diffusion_state"):
        folder = Path(os.environ["ROBUSTGATE_EXTERNAL_DATA"], "lerobot", name).absolute()
        keys = victim(folder, REACH, inputs={GOAL: "state[36:39]"})
        gate, cells = Gate(keys, episodes=EPISODES, audit=False, device="cpu"), []
        for attack in (None, "noise", "pgd"):
            threat = {"attack": attack, "budget": BUDGET} if attack else {}
            rate = gate.success_rate(**threat).measure().value
            mean = gate.cvar(alpha=1, **threat).measure().value
            cells.append(f"{round(rate * EPISODES)}, {mean:.0f}")
        yield f"| `{name}` | {' | '.join(cells)} |"


def speed() -> Iterator[Figure]:
    """Yield our CPU time as a share of that of `lerobot-eval`'s loop, on the same policy."""
    from lerobot.envs import make_env, make_env_config, make_env_pre_post_processors
    from lerobot.scripts.lerobot_eval import rollout

    tasks = [("metaworld", "metaworld-reach-v3", 480, 4, 2), ("pusht", "PushT-v0", 96, 2, 4)]
    for kind, task, side, size, episodes in tasks:
        steps = 20 if kind == "metaworld" else 100
        with TemporaryDirectory() as name:
            features = {"observation.image": (3, side, side), STATE: (size,)}
            run = {"type": kind, "task": task}
            folder = save(Path(name), "act", features, size, run=run, **_CHUNKS_OF_TEN)
            runner = Gate(victim(folder, {"max_steps": steps}), device="cpu")._session.runner
            policy, *processors = as_lerobot_loads(folder)
        config = make_env_config(kind, task=task)
        (group,) = make_env(config, n_envs=episodes, use_async_envs=False).values()
        parts = (group[0], policy, *make_env_pre_post_processors(config, policy.config))
        seconds = []
        for seeds in (range(episodes), range(episodes, 2 * episodes)):  # the first warms up
            started = time.process_time()
            runner.watch(CLEAN, seeds)
            between = time.process_time()
            with torch.no_grad():
                rollout(*parts, *processors, seeds=list(seeds), max_episode_steps=steps)
            seconds = [between - started, time.process_time() - between]
        basis = "{:.2f} and {:.2f} CPU-seconds".format(*seconds)
        work = f"{episodes} episodes of {steps} steps of {task}, as a share of LeRobot's time"
        yield Figure(work, seconds[0] / seconds[1], most=1, basis=basis)


def memory() -> Iterator[Figure]:
    """Yield the peak of a pytest run that passes, so that the attack is audited.

    The attack takes two steps, which hold what ten do. The policy reads at both steps of both
    episodes, so the audit has several batches.
    """
    cameras = {f"observation.images.{name}": (3, 480, 640) for name in ("corner2", "behindGripper")}
    sizes = {"dim_model": 512, "n_heads": 8, "dim_feedforward": 3200, "n_encoder_layers": 4}
    with TemporaryDirectory() as name:
        chunks = {"chunk_size": 10, "n_action_steps": 1}
        folder = save(Path(name), "act", cameras | {STATE: (4,)}, 4, **sizes, **chunks)
        limit = {"check": "cvar", "alpha": 1, "min": 0.001, "reason": "Only the memory counts."}
        attack = {"attack": {"name": "pgd", "steps": 2}, "budget": "2/255"}
        thresholds = {
            "victim": victim(folder, REACH | {"max_steps": 2, "pixels": {"profile": "cheap"}}),
            "episodes": 2,
            "requirements": [limit | attack],
        }
        run = run_gate("-p", "benchmarks.brief_audit", thresholds=thresholds)
    if [check["verdict"] for check in run.checks] != ["pass"]:
        raise RuntimeError(f"the audit may not have run to its end: {run}")
    basis = f"{run.cpu_seconds:.0f} CPU-seconds"
    yield Figure(
        "GB for PGD and its audit on two cameras of 480x640", run.gigabytes, most=4, basis=basis
    )


def main() -> int:
    torch.set_num_threads(1)
    parts, missed = {part.__name__: part for part in (attacks, speed, memory)}, False
    for name in sys.argv[1:] or parts:
        for row in parts[name]():
            print(row, flush=True)
            missed |= isinstance(row, Figure) and row.misses
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
