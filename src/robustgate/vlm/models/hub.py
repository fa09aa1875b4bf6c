"""Finds a pretrained model's folder, and identifies it by content."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from robustgate.core.errors import GateError, blame, shown
from robustgate.core.project import content_digest
from robustgate.vlm.models.settings import Pretrained

_SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja")  # and no code


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    digest: str
    weights: frozenset[str]
    """The digest of each weights file."""
    options: dict[str, Any]
    """For `from_pretrained`."""


@cache
def _downloaded(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    with blame(f"cannot download {name}, and there is no folder of that name"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


def snapshot(spec: Pretrained) -> Snapshot:
    model, patterns = spec.model, _SETTINGS + spec.WEIGHTS
    folder = model if isinstance(model, Path) else _downloaded(model, spec.revision, patterns)
    if not folder.is_dir():
        raise GateError(f"no such model folder: {shown(folder)}")
    files = sorted(
        {file for pattern in patterns for file in folder.rglob(pattern) if file.is_file()}
    )
    digests = {file.relative_to(folder).as_posix(): content_digest(file) for file in files}
    weights = {name: digests[name] for name in digests if name.endswith((".safetensors", ".bin"))}
    if not weights:
        raise GateError(f"{model} has no .safetensors weights, and other kinds could run code")
    dtype = "auto" if spec.dtype == "auto" else getattr(torch, spec.dtype)
    whole = hashlib.sha256(repr([digests, spec.dtype]).encode()).hexdigest()
    has_safetensors = any(name.endswith(".safetensors") for name in weights)
    options = {"dtype": dtype, "use_safetensors": has_safetensors, "weights_only": True}
    return Snapshot(folder, whole, frozenset(weights.values()), options)


def require_whole(report: dict[str, Any], name: object) -> None:
    """transformers and diffusers would fill missing weights at random, and only warn."""
    if missing := sorted(report["missing_keys"]):
        raise GateError(f"{name} lacks {len(missing)} weights, such as {missing[0]}")


def load_strictly(kind: Any, spec: Pretrained, device: torch.device, part: str = "") -> Any:
    """A model of transformers, in the folder or in its subfolder `part`."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    found = snapshot(spec)
    with blame(f"cannot load {spec.model}"):
        model, report = kind.from_pretrained(
            found.folder / part, output_loading_info=True, trust_remote_code=False, **found.options
        )
    require_whole(report, spec.model)
    return model.to(device).eval().requires_grad_(False)
