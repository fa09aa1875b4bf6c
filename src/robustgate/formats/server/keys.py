"""The keys of a victim that is served."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from robustgate.config.base import Count, KeyFault, Positive, VariableName, one_of
from robustgate.core.errors import GateError
from robustgate.formats.base import VictimSpec
from robustgate.formats.inputs import Inputs


def is_address(text: str) -> bool:
    return text.strip().lower().startswith(("ws://", "wss://"))


def checked_address(text: str) -> str:
    """No message repeats the address, since it may hold a secret."""
    parts = urlsplit(text.strip())
    if not is_address(text) or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as ws://localhost:8000, or wss:// for TLS")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a password or query would reach the reports; use `api_key_env`")
    return parts.geturl()


def require_server_extra() -> None:
    if not all(map(find_spec, ("websockets", "msgpack"))):
        raise GateError("a policy server needs robustgate's [server] extra")


def _flattened(inputs: object) -> object:
    """Turn `images: {front: x}` into `images[front]: x`, since a key may hold dots or slashes."""
    if not isinstance(inputs, Mapping):
        return inputs
    flat: dict[object, object] = {}
    for name, sources in inputs.items():
        if isinstance(sources, Mapping) and sources:
            flat |= {f"{name}[{key}]": inner for key, inner in sources.items()}
        else:
            flat[name] = sources
    if clashes := [name for name in flat if any(str(x).startswith(f"{name}[") for x in flat)]:
        raise ValueError(f"{clashes[0]} is given both as one input and as a mapping of inputs")
    return flat


_Sources = str | list[str]
_NestedInputs = Annotated[
    Inputs, BeforeValidator(_flattened, dict[str, _Sources | dict[str, _Sources]])
]


class ServerKeys(VictimSpec):
    protocol: Annotated[str, one_of("protocol", ("openpi", "vla_eval"))]
    url: Annotated[str, AfterValidator(checked_address)]
    revision: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    inputs: _NestedInputs = Field(default_factory=dict)
    n_action_steps: Count | None = None
    """How many actions of each reply are played."""
    channels_first: StrictBool = False
    stateful: StrictBool | None = None
    """The team's word on whether the server has a memory, where a short probe cannot show it."""
    api_key_env: VariableName | None = None
    timeout: Annotated[Positive, Field(le=1e6)] = 60.0

    @model_validator(mode="after")
    def _names_no_files(self) -> Self:
        if self.checkpoint:
            raise KeyFault("checkpoint", "a server loads its own. Name it under `revision`.")
        if self.self_contained:
            raise KeyFault("self_contained", "a server's episodes are never cached. Remove this.")
        return self
