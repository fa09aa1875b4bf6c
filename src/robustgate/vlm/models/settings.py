"""Models that answer in words: a vision-language victim, or a helper of the same kind."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationInfo

from robustgate.config.base import (
    Count,
    Index,
    KeyFault,
    Positive,
    Spec,
    VariableName,
    folder_of,
    one_of,
    path_from,
    with_canonical_keys,
)
from robustgate.core.errors import GateError, unknown
from robustgate.core.registry import canonical
from robustgate.formats.base import ChatSpec

REFUSED = "[refused] "
"""Begins an answer that the model or its provider declined to give."""


def require_vlm_extra() -> None:
    if not all(map(find_spec, ("transformers", "diffusers", "requests", "safetensors"))):
        raise GateError("a vision-language victim needs robustgate's [vlm] extra")


def _folder_or_hub_id(written: object, info: ValidationInfo) -> Path | str:
    if not isinstance(written, str | Path) or not str(written).strip():
        raise ValueError(f"expected a folder, or owner/name on Hugging Face, not {written!r}")
    folder = path_from(folder_of(info), written)
    is_id = isinstance(written, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", written)
    return written if is_id and not folder.exists() else folder


class Pretrained(Spec):
    WEIGHTS: ClassVar[tuple[str, ...]] = ("*.safetensors",)
    """The weights files that are downloaded and read."""

    model: Annotated[Path | str, BeforeValidator(_folder_or_hub_id)]
    revision: str | None = None
    dtype: Annotated[str, one_of("dtype", ("auto", "float32", "bfloat16", "float16"))] = "auto"

    @classmethod
    def expand(cls, data: object) -> Any:
        return data if isinstance(data, Mapping) else {"model": data}


class Surrogate(Pretrained):
    size: Annotated[Count, Field(ge=32, le=1024)] | None = None


class DecoderInput(Pretrained):
    # OpenAI's CLIP may come as a torch file alone, of which only plain tensors are read.
    WEIGHTS = ("*.safetensors", "pytorch_model.bin")


class Denoiser(Pretrained):
    # A pipeline's repository often holds many gigabytes of other copies of its weights.
    WEIGHTS = ("*model.safetensors", "*model-*-of-*.safetensors")

    size: Annotated[Count, Field(ge=32)] | None = None


class Segmenter(Pretrained):
    size: Annotated[Count, Field(ge=256, multiple_of=16)] | None = None


class TransformersSpec(ChatSpec, Pretrained):
    processor: dict[str, Any] = Field(default_factory=dict)

    def with_checkpoint(self, candidate: Path) -> Self:
        return self.model_copy(update={"model": candidate, "revision": None})


def _url(text: str) -> str:
    """No message repeats it, since it may hold a secret."""
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected an address such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a password or query would reach the reports; use `api_key_env`")
    return text.rstrip("/").removesuffix("/chat/completions")


class EndpointSpec(ChatSpec):
    url: Annotated[str, AfterValidator(_url)]
    model: str
    revision: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    api_key_env: VariableName | None = None
    timeout: Positive = 60.0
    retries: Annotated[Index, Field(le=10)] = 3


CHAT_FORMATS: dict[str, type[ChatSpec]] = {"transformers": TransformersSpec, "openai": EndpointSpec}


def _by_format(data: object, info: ValidationInfo) -> ChatSpec:
    """A helper may be a model's name alone."""
    if isinstance(data, ChatSpec):
        return data
    data = with_canonical_keys(data) if isinstance(data, Mapping) else {"model": data}
    name = canonical(str(data.get("format", "transformers")))
    if name not in CHAT_FORMATS:
        raise KeyFault("format", unknown("format", name, CHAT_FORMATS))
    return CHAT_FORMATS[name].model_validate({**data, "format": name}, context=info.context)


AnyChat = Annotated[SerializeAsAny[ChatSpec], BeforeValidator(_by_format)]
