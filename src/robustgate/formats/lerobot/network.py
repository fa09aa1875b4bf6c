"""LeRobot's policy and processors as a pure function, with gradients and seeded by the episode."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import policy_output_to_transition, transition_to_policy_action
from lerobot.processor.relative_action_processor import bind_relative_anchor
from lerobot.utils.import_utils import register_third_party_plugins
from torch import Tensor, nn

from robustgate.core.errors import GateError, shown, unknown
from robustgate.core.isolation import seeded
from robustgate.core.noise import Noise
from robustgate.formats.lerobot.folder import POSTPROCESSOR, PREPROCESSOR, RENAMING, SavedPolicy
from robustgate.policy.trees import take_rows

Frame = dict[str, Any]
"""One step's features as LeRobot takes them, before its preprocessor."""

_ACTION = "action"


def _read_config(saved: SavedPolicy, trust: bool) -> Any:
    if trust:
        register_third_party_plugins()
    known = PreTrainedConfig.get_known_choices()
    own = [name for name, kind in known.items() if trust or kind.__module__.startswith("lerobot.")]
    if saved.kind not in own:
        cure = "Install the plugin that has it" + ("." if trust else ", and add `trust: true`.")
        raise GateError(f"{unknown('LeRobot policy type', saved.kind, own)} {cure}")
    if (saved.folder / "adapter_config.json").is_file():
        raise GateError(
            f"{shown(saved.folder)} is a PEFT adapter, and its base model lies elsewhere. Merge "
            "the two with `merge_and_unload`, and save the policy with its processors."
        )
    # It warns that the training's device is missing, which says nothing of ours.
    with patch.object(logging.getLogger("lerobot.configs.policies"), "disabled", True):
        config = PreTrainedConfig.from_pretrained(saved.folder, trust_remote_code=trust)
    config.device = "cpu"
    if hasattr(config, "pretrained_backbone_weights"):
        config.pretrained_backbone_weights = None  # a download that the checkpoint overwrites
    return config


def _normal_shape(name: str, arguments: tuple, keywords: dict[str, Any]) -> tuple[int, ...]:
    """Return the shape of a standard normal draw, or () for any other."""
    if name == "randn_like":
        return tuple(arguments[0].shape)
    if name == "normal":
        is_standard = [keywords.get("mean"), keywords.get("std")] == [0, 1] and not arguments
        return tuple(keywords.get("size", ())) if is_standard else ()
    size = keywords.get("size", arguments)
    return tuple(size[0] if size and isinstance(size[0], Sequence) else size)


@contextmanager
def _drawing_from(noise: Noise) -> Iterator[None]:
    """Give each row of a normal draw its episode's numbers. `noise=` covers only the first draw."""

    def draw(name: str, original: Any, *arguments: Any, **keywords: Any) -> Tensor:
        shape = _normal_shape(name, arguments, keywords)
        if shape[:1] != (len(noise),):
            return original(*arguments, **keywords)
        like = arguments[0] if name == "randn_like" else torch.empty(0)
        device, dtype = (keywords.get(key) or getattr(like, key) for key in ("device", "dtype"))
        return noise.normal(*shape[1:]).to(device, dtype)

    names = ("randn", "randn_like", "normal")
    draws: dict[str, Any] = {name: partial(draw, name, getattr(torch, name)) for name in names}
    with patch.multiple(torch, **draws):
        yield


@contextmanager
def _keeping_gradients() -> Iterator[None]:
    """LeRobot turns gradients off for inference, at several depths and around frozen encoders."""
    with ExitStack() as stack:
        for mode in (torch.no_grad, torch.inference_mode) if torch.is_grad_enabled() else ():
            stack.enter_context(patch.multiple(mode, __enter__=_nothing, __exit__=_nothing))
        yield


def _nothing(*_: object) -> None:
    return None


def _action_of(output: Any) -> Tensor:
    """A policy may return what it predicts of the world beside its action."""
    return transition_to_policy_action(policy_output_to_transition(output))


class Network(nn.Module):
    """Predicts one chunk from the last frames. It keeps nothing from one call to the next."""

    def __init__(self, saved: SavedPolicy, trust: bool) -> None:
        super().__init__()
        self._saved, self.config = saved, _read_config(saved, trust)
        kind = get_policy_class(saved.kind)
        self.policy = kind.from_pretrained(saved.folder, config=self.config, strict=True)
        self.config = config = self.policy.config
        self.policy.reset()
        self._queues_frames = bool(set(getattr(self.policy, "_queues", ())) - {_ACTION})
        self.frames: int = config.n_obs_steps if self._queues_frames else 1
        self.ensembling: float | None = getattr(config, "temporal_ensemble_coeff", None)
        self.played: int | None = getattr(config, "n_action_steps", None)
        """The actions of a chunk that are played before the next is made. None is all of them."""
        self.is_batched = True
        """False once it was seen to draw numbers that cannot be told apart by episode."""
        self._processors: dict[torch.device, tuple[Any, Any]] = {}

    def _processors_on(self, device: torch.device) -> tuple[Any, Any]:
        def overrides(pipeline: str) -> dict[str, Any]:
            names = [step.get("registry_name") for step in self._saved.steps(pipeline)]
            wanted = {"device_processor": {"device": str(device)}, RENAMING: {"rename_map": {}}}
            return {name: settings for name, settings in wanted.items() if name in names}

        self.config.device = str(device)
        if device not in self._processors:
            self._processors[device] = make_pre_post_processors(
                self.config,
                self._saved.folder,
                preprocessor_overrides=overrides(PREPROCESSOR),
                postprocessor_overrides=overrides(POSTPROCESSOR),
            )
            bind_relative_anchor(self.policy, self._processors[device][0])
        return self._processors[device]

    @contextmanager
    def _session(self) -> Iterator[tuple[Any, Any]]:
        """Yield the two processors, with everything reset as at the start of an episode."""
        device = next(self.policy.parameters()).device
        parts = (*self._processors_on(device), self.policy)
        try:
            with ExitStack() as stack:
                stack.enter_context(_keeping_gradients())
                if self.config.use_amp:
                    stack.enter_context(torch.autocast(device.type))
                if getattr(self.config, "compile_model", False):
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                yield parts[:2]
        finally:
            for part in parts:
                part.reset()

    def forward(self, frames: Sequence[Frame], noise: Noise) -> Tensor:
        """Return (episode, step, action) from the newest frame on, in the environment's units."""
        if self.is_batched:
            return self._chunk(frames, noise)
        chunks = []
        for row in np.arange(len(noise))[:, None]:
            with seeded(_seed_of(noise.rows(row))):
                chunks.append(self._chunk(take_rows(frames, row), noise.rows(row)))
        return torch.cat(chunks)

    def _chunk(self, frames: Sequence[Frame], noise: Noise) -> Tensor:
        with self._session() as (preprocess, postprocess), _drawing_from(noise):
            batches = [preprocess(dict(frame)) for frame in frames]
            if self._queues_frames:
                chunk = self._through_queues(batches)
            else:
                chunk = _action_of(self.policy.predict_action_chunk(batches[0]))
            return postprocess(chunk).float()

    def _through_queues(self, batches: Sequence[Frame]) -> Tensor:
        """Such a policy prepares its history in `select_action`, and queues what it will play."""
        config, policy = self.config, self.policy
        with ExitStack() as stack:
            if self.played and hasattr(config, "horizon"):
                whole = config.horizon - self.frames + 1
                stack.enter_context(patch.object(config, "n_action_steps", whole))
            policy.reset()
            for batch in batches[:-1]:
                policy._queues[_ACTION].append(None)  # so that it only takes the frame in
                policy.select_action(batch)
            first = _action_of(policy.select_action(batches[-1]))
            return torch.stack([first, *policy._queues[_ACTION]], 1)

    def select_actions(self, frames: Sequence[Frame], noises: Sequence[Noise]) -> Tensor:
        """Return (episode, step, action) as LeRobot's own evaluation plays one episode's start."""
        actions = []
        with self._session() as (preprocess, postprocess):
            self.policy.reset()
            for frame, noise in zip(frames, noises, strict=True):
                with seeded(_seed_of(noise)), _drawing_from(noise):
                    output = self.policy.select_action(preprocess(dict(frame)))
                actions.append(postprocess(_action_of(output)).float())
        return torch.stack(actions, 1)


def _seed_of(noise: Noise) -> int:
    high, low = (noise.fork("seed").uniform(2)[0] * 2**16).long().tolist()
    return high << 16 | low
