"""Opens the models that answer in words, and loads each helper model when it is first used."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol

import torch
from pydantic import BaseModel

from robustgate.config.base import as_list
from robustgate.core.errors import GateError, blame, shown
from robustgate.core.project import content_digest
from robustgate.evaluation.store import Store
from robustgate.formats.base import ChatSpec
from robustgate.vlm import images
from robustgate.vlm.images import Picture
from robustgate.vlm.models.endpoint import Endpoint
from robustgate.vlm.models.hub import load_strictly, snapshot
from robustgate.vlm.models.settings import EndpointSpec, Pretrained, TransformersSpec

# Whatever the model's own generation_config.json says.
_GREEDY = {"do_sample": False, "num_beams": 1, "temperature": None, "top_p": None, "top_k": None}
_MOST_LOADED = 4


class LocalModel:
    def __init__(self, spec: TransformersSpec, device: torch.device) -> None:
        self._spec, self._device, self._snapshot = spec, device, snapshot(spec)
        settings = spec.model_dump_json(exclude={"model", "revision"})
        self.identity, self.is_pinned = f"{self._snapshot.digest} {settings}", True

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        import transformers as library

        spec, folder = self._spec, self._snapshot.folder
        with blame(f"cannot load {spec.model}"):
            config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            sees = hasattr(config, "vision_config")
            reader: Any = library.AutoProcessor if sees else library.AutoTokenizer
            processor = reader.from_pretrained(folder, trust_remote_code=False, **spec.processor)
        holders = [
            processor,
            *(getattr(processor, x, None) for x in ("image_processor", "tokenizer")),
        ]
        for key in spec.processor:
            if not any(hasattr(type(holder), key) or hasattr(holder, key) for holder in holders):
                raise GateError(f"processor: {spec.model} has no setting `{key}`")
        kind = library.AutoModelForImageTextToText if sees else library.AutoModelForCausalLM
        return load_strictly(kind, spec, self._device), processor

    def load(self) -> None:
        _ = self._parts

    @torch.no_grad()
    def ask(self, image: Picture | None, text: str, if_cut_off: str = "") -> str:
        (model, processor), spec = self._parts, self._spec
        sees = hasattr(processor, "image_processor")
        if image is not None and not sees:
            raise GateError(f"{spec.model} takes no images")

        def turn(role: str, words: str, shows: bool) -> dict[str, Any]:
            parts = [{"type": "image"}] * shows + [{"type": "text", "text": words}]
            return {"role": role, "content": parts if sees else words}

        turns = [turn("system", spec.system, False)] if spec.system else []
        turns.append(turn("user", text, image is not None))
        with blame(f"{spec.model} crashed"):
            prompt = processor.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
            shown = {} if image is None else {"images": [image]}
            # Some templates write the BOS token, and others leave it to the tokenizer.
            first = getattr(processor, "tokenizer", processor).bos_token
            lacks_first = bool(first) and not prompt.startswith(first)
            inputs = processor(
                text=prompt, **shown, add_special_tokens=lacks_first, return_tensors="pt"
            ).to(self._device)
            tokens = model.generate(
                **inputs, **_GREEDY, max_new_tokens=spec.max_tokens, logits_processor=[_finite]
            )
        new = tokens[0, inputs["input_ids"].shape[1] :]
        answer = processor.decode(new, skip_special_tokens=True).strip()
        has_ended = int(new[-1]) in as_list(model.generation_config.eos_token_id)
        return answer if has_ended else answer + if_cut_off


def _finite(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """The best of NaN scores would be a valid token."""
    if scores.isnan().any():
        raise GateError("the model gave NaN")
    return scores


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
    elif isinstance(value, BaseModel | tuple | list):
        for part in dict(value).values() if isinstance(value, BaseModel) else value:
            yield from models_in(part)


def identity_of(value: object) -> object:
    """Settings, with the content of each model and file in place of its name."""
    if isinstance(value, Pretrained):
        return [snapshot(value).digest, value.model_dump(exclude={"model", "revision"})]
    if isinstance(value, BaseModel | tuple | list):
        parts = dict(value).values() if isinstance(value, BaseModel) else value
        return [identity_of(part) for part in parts]
    if not isinstance(value, Path):
        return value
    if not value.exists():
        raise GateError(f"no such file: {shown(value)}")
    return [content_digest(file) for file in (value, *sorted(value.rglob("*"))) if file.is_file()]
