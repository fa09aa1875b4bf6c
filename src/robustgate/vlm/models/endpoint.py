"""A model behind an OpenAI-compatible chat endpoint."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import requests
from urllib3.exceptions import HTTPError, ReadTimeoutError

from robustgate.core.errors import GateError
from robustgate.vlm.images import Picture, encoded
from robustgate.vlm.models.settings import REFUSED, EndpointSpec

_PASSING_FAULTS = (408, 409, 429, *range(500, 600))
_FILTER_CODES = ("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation")
_UNFINISHED = ("length", "abort", "error", "tool_calls")
_LONGEST_WAIT_SECONDS, _MOST_BYTES = 120, 2**22


class _Broken(GateError):
    """A connection that broke or timed out, which another try may mend."""


def _error_in(body: str) -> dict[str, Any]:
    """A gateway that has already sent the status 200 puts its error in the body, or the choice."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        reply = json.loads(body)
        if error := reply.get("error") or reply["choices"][0].get("error"):
            return error if isinstance(error, dict) else {"message": error}
    return {}


def _is_filtered(body: str) -> bool:
    """By the error's codes alone, since its message may quote the prompt."""
    error = _error_in(body)
    codes = [error.get(key) for key in ("code", "type")]
    for inner in (error.get("innererror"), error.get("inner_error")):
        codes.append(inner.get("code") if isinstance(inner, dict) else None)
    return any(code in _FILTER_CODES for code in codes)


def _true_status(status: int, body: str) -> int:
    """An error under 200 has the status that it names, or else counts as a bad gateway."""
    if status != 200 or not (error := _error_in(body)):
        return status
    code = str(error.get("code"))
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 502


def _wait_asked(headers: Mapping[str, str]) -> float | None:
    """In seconds. `Retry-After` may be a fraction or a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


class Endpoint:
    def __init__(self, spec: EndpointSpec) -> None:
        self._spec, self._key = spec, os.environ.get(spec.api_key_env or "", "").strip()
        if spec.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise GateError(
                f"the environment variable {spec.api_key_env} is unset, or holds no key"
            )
        self.identity = spec.model_dump_json(exclude={"api_key_env", "timeout", "retries"})
        self.is_pinned = spec.revision is not None
        self._decoding = {"temperature": 0, "max_tokens": spec.max_tokens}
        self._session = requests.Session()
        self._session.auth = self._authorised  # always set, or requests would look in ~/.netrc

    def load(self) -> None:
        pass

    def ask(self, image: Picture | None, text: str, if_cut_off: str = "") -> str:
        status, body = self._post(self._request(image, text))
        while status == 400 and self._gives_way(body):
            status, body = self._post(self._request(image, text))
        if _is_filtered(body):
            return f"{REFUSED}by a content filter"
        if status != 200:
            raise self._fault(f"answered {status}", body)
        try:
            choice = json.loads(body)["choices"][0]
            if (ending := choice.get("finish_reason")) == "content_filter":
                return f"{REFUSED}by a content filter"
            answer = choice["message"].get("content")
            if refusal := choice["message"].get("refusal"):
                return REFUSED + self._scrubbed(refusal.strip())
            if isinstance(answer, list):
                answer = "".join(part.get("text", "") for part in answer)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._fault("did not answer with a chat completion", body) from None
        if not isinstance(answer, str) or not answer.strip():
            raise self._fault(
                "answered with nothing. If the model thinks first, raise `max_tokens`"
            )
        return self._scrubbed(answer.strip()) + (if_cut_off if ending in _UNFINISHED else "")

    @property
    def is_greedy(self) -> bool:
        return "temperature" in self._decoding

    def _gives_way(self, complaint: str) -> bool:
        """Reasoning models refuse both settings, and say so. Other servers know no others."""
        if "max_completion_tokens" in complaint and "max_tokens" in self._decoding:
            self._decoding["max_completion_tokens"] = self._decoding.pop("max_tokens")
            return True
        is_refused = re.search(r"(?i)unsupported|not support", complaint)
        if is_refused and "temperature" in complaint and self.is_greedy:
            del self._decoding["temperature"]
            return True
        return False

    def _request(self, image: Picture | None, text: str) -> dict[str, object]:
        spec, content = self._spec, list[dict[str, Any]]()
        if image is not None:  # lossless, since compression would be a defense
            address = f"data:image/png;base64,{encoded(image)}"
            content.append({"type": "image_url", "image_url": {"url": address}})
        system = [{"role": "system", "content": spec.system}] if spec.system else []
        user = {"role": "user", "content": [*content, {"type": "text", "text": text}]}
        return {"model": spec.model, "messages": [*system, user], **self._decoding}

    def _post(self, request: dict[str, object]) -> tuple[int, str]:
        """Tries again after a fault that may pass, and waits as long as the server asks."""
        for attempt in range(self._spec.retries):
            wait = None
            with suppress(_Broken):
                status, body, wait = self._post_once(request)
                if status not in _PASSING_FAULTS or _is_filtered(body):
                    return status, body
            time.sleep(min(0.5 * 2**attempt if wait is None else wait, _LONGEST_WAIT_SECONDS))
        return self._post_once(request)[:2]

    def _post_once(self, request: dict[str, object]) -> tuple[int, str, float | None]:
        spec, body = self._spec, b""
        slow = f"timed out after {spec.timeout:g} s. If it is merely slow, raise `timeout`"
        try:
            with self._session.post(
                f"{spec.url}/chat/completions",
                json=request,
                timeout=spec.timeout,
                allow_redirects=False,  # the key and the images go to the named address alone
                stream=True,
            ) as response:
                deadline = time.monotonic() + spec.timeout
                while part := response.raw.read1(2**16, decode_content=True):
                    body += part
                    if len(body) > _MOST_BYTES:
                        raise self._fault("sent too much")
                    if time.monotonic() > deadline:
                        raise self._fault(slow)
        except (requests.RequestException, HTTPError) as error:
            is_slow = isinstance(error, requests.Timeout | ReadTimeoutError)
            fault = self._fault(slow) if is_slow else self._fault("failed", str(error))
            raise _Broken(str(fault)) from None
        text = body.decode(errors="replace")
        return _true_status(response.status_code, text), text, _wait_asked(response.headers)

    def _authorised(self, request: Any) -> Any:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _scrubbed(self, text: str) -> str:
        """A server may repeat the key in what it sends."""
        plain = json.dumps(self._key)[1:-1]
        for form in (self._key, plain, plain.replace("/", "\\/")) if self._key else ():
            text = text.replace(form, "[key]")
        return text

    def _fault(self, what: str, detail: str = "") -> GateError:
        said = f": {' '.join(self._scrubbed(detail).split())[:300]}" if detail.strip() else ""
        return GateError(f"the endpoint {self._spec.url} {what}{said}")
