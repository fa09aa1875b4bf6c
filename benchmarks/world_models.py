"""What real-size world models cost on one core, with TD-MPC2 beside its authors' code.

    python -m benchmarks.world_models tdmpc2 ENV [CHECKPOINT] [--authors DIR] [--planner YAML]
    python -m benchmarks.world_models dreamer RUN [--steps 4]

`--authors` is a checkout of TD-MPC2 in which `cuda:0` is replaced by `cpu`, with its requirements
importable. Without a checkpoint, that code makes one of its default size with random weights.

`dreamer` plays the conditions of an nAUC requirement for a few steps, and extrapolates to whole
episodes.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import yaml

from benchmarks.measuring import Figure, peak_gigabytes
from robustgate import Gate
from robustgate.core.isolation import isolated
from robustgate.evaluation.records import CLEAN, Condition
from robustgate.evaluation.runner import Runner

EPISODES, BUDGETS, WHOLE_EPISODE = 32, 4, 500
AUTHORS_NAMES = {
    "samples": "num_samples",
    "elites": "num_elites",
    "policy_samples": "num_pi_trajs",
    "std": "max_std",
}


def in_turns(works: dict[Any, Callable[[], object]], rounds: int) -> dict[Any, float]:
    """The median CPU-seconds of each. Taking turns spreads a neighbour's load over all of them."""
    seconds: dict[Any, list[float]] = {name: [] for name in works}
    for _ in range(1 + rounds):
        for name, work in works.items():
            started = time.process_time()
            work()
            seconds[name].append(time.process_time() - started)
    return {name: median(times[1:]) for name, times in seconds.items()}


def authors_agent(checkout: Path, features: int, actions: int, settings: dict[str, Any]) -> Any:
    sys.path.insert(0, str(checkout / "tdmpc2"))
    from tdmpc2 import TDMPC2

    config = yaml.safe_load((checkout / "tdmpc2/config.yaml").read_text())
    config |= {"lr": 0.0, "compile": False, "multitask": False, "task_dim": 0}
    config |= {"obs_shape": {"state": (features,)}, "action_dim": actions, "episode_length": 500}
    config |= {AUTHORS_NAMES.get(key, key): value for key, value in settings.items()}
    with redirect_stdout(None):
        return TDMPC2(SimpleNamespace(**config))


def sizes_in(checkpoint: Path) -> dict[str, int]:
    weights = torch.load(checkpoint, map_location="cpu", weights_only=True)["model"]
    critics, width = weights["_Qs.params.0.bias"].shape
    return {
        "num_q": critics,
        "mlp_dim": width,
        "latent_dim": len(weights["_dynamics.2.bias"]),
        "enc_dim": len(weights["_encoder.state.0.bias"]),
    }


def planner_figures(arguments: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite

    from robustgate.policy.player import Player

    task = suite.load(*arguments.env.removeprefix("dmc/").split("-"))
    seen = torch.cat([torch.tensor(x).flatten() for x in task.reset().observation.values()]).float()
    checkpoint, works = arguments.checkpoint, {}
    if arguments.authors:
        settings = arguments.planner | (sizes_in(checkpoint) if checkpoint else {})
        agent = authors_agent(arguments.authors, len(seen), task.action_spec().shape[0], settings)
        if checkpoint:
            agent.load(checkpoint)
        else:
            agent.save(checkpoint := folder / "random.pt")
        works["authors"] = lambda: agent.act(seen, eval_mode=True)
    victim = {"format": "tdmpc2", "checkpoint": checkpoint.absolute(), "env": arguments.env}
    runner = Gate(victim | {"planner": arguments.planner}, device="cpu")._session.runner
    for batch in arguments.batches:
        player, rows = Player(runner.loaded.controller, range(batch)), seen.repeat(batch, 1)
        works[batch] = lambda player=player, rows=rows: player.select_action(rows)
    with isolated(0), torch.no_grad():
        seconds = in_turns(works, arguments.rounds)
    theirs = seconds.pop("authors", None)
    for batch, total in seconds.items():
        ours = total / batch
        print(f"A decision in a batch of {batch}: {1000 * ours:.1f} ms")
        if theirs and batch == max(seconds):
            basis = f"{1000 * ours:.1f} and {1000 * theirs:.1f} ms"
            work = "A TD-MPC2 decision, divided by its authors'"
            yield Figure(work, ours / theirs, most=arguments.most, basis=basis)


def step_cost(runner: Runner, condition: Condition) -> float:
    """Return the CPU-seconds of one episode's step, without the first, which has the resets."""
    ends: list[float] = []
    runner.watch(condition, range(EPISODES), lambda _: ends.append(time.process_time()))
    return median(later - earlier for earlier, later in pairwise(ends)) / EPISODES


def dreamer_figures(arguments: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    victim = {"format": arguments.format, "checkpoint": arguments.run.absolute()}
    victim["env"] = {"max_steps": 1 + arguments.steps}
    runner = Gate(victim, device="cpu")._session.runner
    threat = {"attack": "persistent", "temporal": "full", "budget": 4 / 255}
    costs = {"clean": step_cost(runner, CLEAN)} | {
        objective: step_cost(runner, Condition(threat=threat | {"objective": objective}))
        for objective in arguments.objectives
    }
    print(*(f"{name} {1000 * seconds:.1f} ms" for name, seconds in costs.items()), sep=", ")
    a_step = costs.pop("clean") + BUDGETS * sum(costs.values())
    basis = f"{a_step * EPISODES * WHOLE_EPISODE / 3600:.2f} CPU-hours"
    yield Figure("A Dreamer's nAUC requirement, in GB", peak_gigabytes(), most=4, basis=basis)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = parser.add_subparsers(required=True)
    planner = models.add_parser("tdmpc2")
    planner.set_defaults(figures=planner_figures)
    planner.add_argument("env", help="a dm_control task, such as dmc/walker-walk")
    planner.add_argument("checkpoint", type=Path, nargs="?")
    planner.add_argument("--authors", type=Path)
    planner.add_argument("--planner", type=yaml.safe_load, default={})
    planner.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    planner.add_argument("--rounds", type=int, default=15)
    planner.add_argument("--most", type=float, default=1, help="the target for the ratio")
    dreamer = models.add_parser("dreamer")
    dreamer.set_defaults(figures=dreamer_figures)
    dreamer.add_argument("run", type=Path)
    dreamer.add_argument("--format", default="r2dreamer")
    dreamer.add_argument("--objectives", nargs="+", default=["policy", "value", "latent"])
    dreamer.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        figures = list(arguments.figures(arguments, Path(folder)))
    print(*figures, sep="\n")
    sys.exit(any(figure.misses for figure in figures))


if __name__ == "__main__":
    main()
