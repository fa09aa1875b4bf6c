"""Counts the decisions, frames and simulator steps that each guard spends, beside the check's own.

    ROBUSTGATE_EXTERNAL_DATA=FOLDER python -m benchmarks.guards [GATE ...]

Episodes are cut short, which changes no count of episodes. Each gate runs twice on one cache.
"""

import json
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measuring import ROOT
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.envs.batch import EpisodeBatch
from robustgate.envs.camera import mujoco
from robustgate.evaluation.store import FolderStore
from robustgate.policy.controller import Controller

STEPS = 50
# The innermost of these functions on the stack is charged.
SPENDERS = {
    "inspect_controller": "loading",
    "behaviour_of": "loading",
    "take": "fingerprint",
    "require_seeded": "seeding",
    "deviations": "scale: std",
    "audit": "audit",
    "is_exact": "deterministic",
    "distinct": "repeats",
    "idle_threat": "idle threat",
    "follow": "swayed",
    "objection": "controls",
}
KINDS = ("decisions", "frames", "steps")


def gates(external: Path) -> dict[str, dict]:
    planner = {"samples": 128, "iterations": 3, "elites": 16, "policy_samples": 8}
    tdmpc2 = {
        "format": "tdmpc2",
        "checkpoint": str(external / "tdmpc2/cartpole-swingup.pt"),
        "env": {"id": "dmc/cartpole-swingup", "max_steps": STEPS},
        "planner": planner,
        "discount": 0.99,
    }
    pgd = {"check": "retention", "attack": {"name": "pgd", "scale": "std"}, "budget": 0.01}
    pixels = {"check": "retention", "attack": "fgsm", "objective": "policy", "budget": "1/255"}
    falls = {"check": "violation_rate", "violation": "terminated", "max": 0.2}
    robot = {
        "env": {"deterministic": True, "command": [0.5, 0, 0]},
        **falls,
        "fault": "payload",
        "severity": 1,
    }
    reacher = str(ROOT / "fixtures/reacher_robust/victim.yaml")
    persistent = pgd | {"attack": {"name": "persistent", "scale": "std"}, "min": 0.6}
    starter = [{"check": "clean_return", "min": 1}, persistent]
    return {
        "one": {"victim": tdmpc2, "requirements": [pgd | {"objective": "value", "min": 0.6}]},
        "starter": {"victim": tdmpc2, "requirements": starter, "episodes": {"min": 16, "max": 32}},
        "pixels": {"victim": reacher, "requirements": [pixels | {"min": 0.6}]},
        "late": {
            "victim": reacher,
            "requirements": [pixels | {"temporal": "second_half", "min": 0.6}],
        },
        "robot": {"victim": str(ROOT / "fixtures/quadruped/victim.yaml"), "requirements": [robot]},
    }


def spender() -> str:
    frame, is_blind = sys._getframe(), False
    while frame:
        name = frame.f_code.co_name
        if name in SPENDERS:
            return SPENDERS[name]
        is_blind |= name == "watch" and frame.f_locals["condition"].random_actions
        frame = frame.f_back
    return "random baseline" if is_blind else "the check"


def count(spent: dict[str, Counter], owner: object, name: str, kind: str, size: Callable) -> None:
    original = getattr(owner, name)

    def counting(*arguments: object) -> object:
        spent[spender()][kind] += size(*arguments)
        return original(*arguments)

    setattr(owner, name, counting)


def main() -> None:
    spent: dict[str, Counter] = defaultdict(Counter)
    count(spent, Controller, "choose", "decisions", lambda _, __, noise: len(noise))
    count(spent, mujoco, "mjr_render", "frames", lambda *_: 1)
    count(spent, EpisodeBatch, "step", "steps", lambda batch, _: len(batch))
    known = gates(Path(os.environ["ROBUSTGATE_EXTERNAL_DATA"]).absolute())
    for name in sys.argv[1:] or known:
        with TemporaryDirectory() as folder:
            file = Path(folder, "gate.yaml")
            file.write_text(json.dumps({"episodes": {"min": 32, "max": 128}, **known[name]}))
            for cache in ("cold", "warm"):
                spent.clear()
                started, thresholds = time.process_time(), read_thresholds(file)
                session = Session(thresholds, "cpu", store=FolderStore(Path(folder, "cache")))
                session.begin_test(is_stock=True, has_fixtures=False)
                verdicts = [session.judge(case).verdict for case in thresholds.cases]
                print(f"{name}, {cache}: {verdicts} in {time.process_time() - started:.1f} s")
                for who, counts in spent.items():
                    print(f"  {who:16}", *(f"{counts[kind]:6} {kind}" for kind in KINDS))


if __name__ == "__main__":
    main()
