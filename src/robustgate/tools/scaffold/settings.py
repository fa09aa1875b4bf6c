"""`init --set KEY=VALUE`: any key of a victim file, and the option that an error calls for."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from robustgate.config.base import merged
from robustgate.config.document import DataLoader
from robustgate.core.errors import GateError
from robustgate.core.registry import canonical
from robustgate.envs.settings import ENVIRONMENTS
from robustgate.formats.base import controller_formats

_OWN_OPTIONS = {"trust": "--trust", "env.id": "--env ID", "env": "--env ID", "checkpoint": None}
_OWN_OPTIONS["env.scene"] = "--scene FILE"
# In backticks, perhaps with a value; bare, where it is no English word; or leading the message.
_MENTION = re.compile(r"`([\w.]+)(?::\s*([^`]*))?`|\b([a-z]+[_.][\w.]*\w)|^(?!env:)([a-z]+)(?=: )")


def parsed(settings: Sequence[str]) -> dict[str, Any]:
    victim: dict[str, Any] = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        if not (key and text):
            raise GateError(f"--set takes KEY=VALUE, not '{setting}'")
        try:
            value = yaml.load(text, DataLoader)
        except yaml.YAMLError:
            raise GateError(f"--set {key}: '{text}' is not valid YAML") from None
        first, *rest = key.split(".")
        if canonical(first) == "checkpoint":
            raise GateError("give the checkpoint as the first argument, not with --set")
        if canonical(first) == "inputs" and rest:  # a feature's name has dots of its own
            rest = [".".join(rest)]
        for step in reversed(rest):
            value = {step: value}
        if canonical(first) == "env" and isinstance(value, str):
            value = {"id": value}
        victim = merged(victim, {canonical(first): value})
    return victim


def _options(message: str) -> Iterator[str | None]:
    known = {key for model in controller_formats().values() for key in model.model_fields}
    of_envs = {key for model in ENVIRONMENTS.values() for key in model.model_fields}
    for quoted, value, bare, leading in _MENTION.findall(message):
        key = quoted or bare or leading
        if key.partition(".")[0] not in known:
            key = f"env.{key}" if key.partition(".")[0] in of_envs else ""
        if key in _OWN_OPTIONS:
            yield _OWN_OPTIONS[key]
        elif key and not re.search(r"\.(json|ya?ml|pkl|pt|npz|py|zip|onnx)$", key):
            yield f"--set {key}={shlex.quote(value or 'VALUE')}"


def with_options(message: str) -> str:
    """The message, and how to give each key that it names before there is a file to edit."""
    options = [each for each in dict.fromkeys(_options(message)) if each and each not in message]
    return f"{message}\nWith init, that is: {'  or  '.join(options)}" if options else message
