"""The helper models of attacks, defenses and judges, each loaded when it is first used."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import torch
from pydantic import BaseModel

from robustgate.core.errors import GateError, shown
from robustgate.core.project import content_digest
from robustgate.evaluation.store import Store
from robustgate.formats.base import ChatSpec
from robustgate.vlm import images
from robustgate.vlm.models.endpoint import Endpoint
from robustgate.vlm.models.helpers import encoder_of
from robustgate.vlm.models.hub import snapshot
from robustgate.vlm.models.local import LocalModel
from robustgate.vlm.models.settings import EndpointSpec, Pretrained, TransformersSpec

_MOST_LOADED = 4


class Chat(Protocol):
    identity: str
    is_pinned: bool
    """Whether the identity covers the weights, so that another day's answers still count."""

    def load(self) -> None: ...

    def ask(self, image: images.Picture | None, text: str, if_cut_off: str = "") -> str:
        """Greedily. A query that fails raises, and an unfinished answer ends in `if_cut_off`."""


def open_chat(spec: ChatSpec, device: torch.device) -> Chat:
    if isinstance(spec, TransformersSpec):
        return LocalModel(spec, device)
    assert isinstance(spec, EndpointSpec)
    return Endpoint(spec)


class Toolbox:
    def __init__(self, device: torch.device, store: Store, machine: str = "") -> None:
        self.device, self._store, self._machine = device, store, machine
        self._specs: dict[str, Any] = {}
        self._loaded = lru_cache(_MOST_LOADED)(lambda kind, key: kind(self._specs[key], device))

    def load(self, kind: Callable[[Any, torch.device], Any], spec: Any) -> Any:
        self._specs[repr(spec)] = spec
        return self._loaded(kind, repr(spec))

    def scope_of(self, settings: object) -> str:
        """The model behind an endpoint with no `revision` can change, so it serves one run."""
        endpoints = [model for model in models_in(settings) if isinstance(model, EndpointSpec)]
        return self._store.run if any(model.revision is None for model in endpoints) else ""

    def ask(self, spec: ChatSpec, image: images.Picture | None, text: str) -> str:
        def measure() -> list[str]:
            return [self.load(open_chat, spec).ask(image, text)]

        asked = [identity_of(spec), self.scope_of(spec), image and images.digest(image), text]
        return self._store.fetch(repr([self._machine, *asked]), measure)[0]


def models_in(value: object) -> Iterator[Pretrained | EndpointSpec]:
    if isinstance(value, Pretrained | EndpointSpec):
        yield value
    elif isinstance(value, Path) and value.suffix == ".safetensors":
        yield encoder_of(value)
    elif isinstance(value, BaseModel | tuple | list):
        for each in dict(value).values() if isinstance(value, BaseModel) else value:
            yield from models_in(each)


def identity_of(value: object) -> object:
    """Settings, with the content of each model and file in place of its name."""
    if isinstance(value, Pretrained):
        return [snapshot(value).digest, value.model_dump(exclude={"model", "revision"})]
    if isinstance(value, BaseModel | tuple | list):
        parts = dict(value).values() if isinstance(value, BaseModel) else value
        return [identity_of(each) for each in parts]
    if not isinstance(value, Path):
        return value
    if not value.exists():
        raise GateError(f"no such file: {shown(value)}")
    files = [content_digest(file) for file in (value, *sorted(value.rglob("*"))) if file.is_file()]
    return [files, identity_of(list(models_in(value)))]
