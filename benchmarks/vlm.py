"""SmolVLM under each attack and defense. It uses the cache, so it resumes.

python -m benchmarks.vlm [PATTERN] [--scenes FOLDER] [--steps N] [--own-encoder]
"""

import argparse
import re
import shutil
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.measuring import ROOT
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.checks.cases import Case
from robustgate.evaluation.store import open_cache
from robustgate.report.result import Result
from robustgate.vlm.models.hub import snapshot
from robustgate.vlm.models.settings import Pretrained, Surrogate
from robustgate.vlm.requirements import RATES, Rates

COLUMNS = ("Case", "check", "value", *RATES.values(), "unreadable", "right under attack", "verdict")


def own_encoder(victim: Pretrained, folder: Path) -> Surrogate:
    """The victim's image encoder, saved as a SigLIP model. No real attacker has it.

    Its pooling head is random, so it suits only attacks on patches, as `m_attack` and `foa` are.
    """
    from transformers import AutoModel, SiglipVisionConfig, SiglipVisionModel

    source = snapshot(victim).folder
    theirs = AutoModel.from_pretrained(source).vision_model
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size")
    torch.manual_seed(0)
    ours = SiglipVisionModel(SiglipVisionConfig(**{x: getattr(theirs.config, x) for x in sizes}))
    tower = getattr(ours, "vision_model", ours)
    for part in ("embeddings", "encoder", "post_layernorm"):
        getattr(tower, part).load_state_dict(getattr(theirs, part).state_dict())
    ours.save_pretrained(folder)
    shutil.copy(source / "preprocessor_config.json", folder)
    return Surrogate(model=folder)


def changed(case: Case, changes: dict[str, object], steps: int | None) -> Case:
    wanted = case.requirement
    if steps and wanted.attack.uses_surrogates:
        changes = changes | {"attack": wanted.attack.model_copy(update={"steps": steps})}
    return replace(case, requirement=wanted.model_copy(update=changes))


def cells(result: Result) -> list[object]:
    rates = result.details["rates"]
    return [
        result.check,
        f"{result.value:.2f} [{result.low:.2f}, {result.high:.2f}]",
        *Rates(**rates).in_words().values(),
        rates["unreadable"]["attacked"],
        ", ".join(f"{name} {each:.2f}" for name, each in result.details["accuracies"].items()),
        result.verdict,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--scenes", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--own-encoder", action="store_true")
    given = parser.parse_args()
    thresholds = read_thresholds(ROOT / "benchmarks/vlm.yaml")
    session = Session(thresholds, "auto", store=open_cache(ROOT, uuid.uuid4().hex))
    changes = {"scenes": given.scenes.absolute()} if given.scenes else {}
    print("|", " | ".join(COLUMNS), "|")
    with TemporaryDirectory() as folder:
        if given.own_encoder:
            changes["surrogates"] = (own_encoder(thresholds.victim, Path(folder)),)
        for case in (changed(each, changes, given.steps) for each in thresholds.cases):
            name = "-".join(case.requirement.id_parts())
            if not re.search(given.pattern, name):
                continue
            result = session.judge(case)
            if result.verdict == "error":
                sys.exit(result.notes[0])
            print("|", " | ".join(map(str, [name, *cells(result)])), "|", flush=True)


if __name__ == "__main__":
    main()
