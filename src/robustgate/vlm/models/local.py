"""A transformers model in this process: vision-language, or text only for a helper."""

from functools import cached_property
from typing import Any

import torch

from robustgate.config.base import as_list
from robustgate.core.errors import GateError, blame
from robustgate.vlm.images import Picture
from robustgate.vlm.models.hub import load_strictly, snapshot
from robustgate.vlm.models.settings import TransformersSpec

# Whatever the model's own generation_config.json says.
_GREEDY = {"do_sample": False, "num_beams": 1, "temperature": None, "top_p": None, "top_k": None}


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
            if not any(hasattr(type(each), key) or hasattr(each, key) for each in holders):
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
