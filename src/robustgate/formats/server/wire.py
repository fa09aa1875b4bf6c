"""One connection to a policy server, which is one episode, in either protocol.

Both send msgpack over a websocket. A reply is read as plain maps, lists and bytes, and only its
`actions` become an array, of numbers.
"""

import os
import reprlib
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.protocol import State
from websockets.sync.client import connect

from robustgate.core.errors import GateError
from robustgate.core.secrets import hidden, remember

LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_MOST_MEGABYTES, _MOST_QUOTED, _FITS_A_BUFFER = 16, 400, 2**14
_SECONDS_TO_CLOSE = 1


class LineFault(GateError):
    """The server is down, silent or gone, whatever it was asked."""


def _headers(api_key_env: str | None) -> dict[str, str]:
    if api_key_env is None:
        return {}
    remember({"api_key_env": api_key_env})
    key = os.environ.get(api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise GateError(f"api_key_env: the environment variable {api_key_env} holds no key")
    return {"Authorization": f"Api-Key {key}"}


def quoted(text: object) -> str:
    """Return the end of a server's text, where a traceback has its cause."""
    words = " ".join(hidden(str(text)[-100 * _MOST_QUOTED :]).split())
    return words if len(words) <= _MOST_QUOTED else f"...{words[-_MOST_QUOTED:]}"


class Connection:
    PROMPT: ClassVar[str]
    """The key of a request under which the protocol's servers expect the instruction."""

    def __init__(self, url: str, api_key_env: str | None, timeout: float) -> None:
        self.url, self.timeout, self.closing = url, timeout, ExitStack()
        self.metadata: Mapping[str, Any] = {}
        self._is_awaited = False
        opening = f"cannot connect to the server at {url}"
        try:
            self._socket = self.closing.enter_context(
                connect(
                    url,
                    additional_headers=_headers(api_key_env),
                    proxy=None if urlsplit(url).hostname in LOOPBACK else True,
                    compression=None,
                    open_timeout=timeout,
                    ping_interval=None,  # a server that is busy with its model answers no ping
                    close_timeout=_SECONDS_TO_CLOSE,
                    max_size=_MOST_MEGABYTES * 2**20,
                )
            )
        except InvalidStatus as error:
            status = error.response.status_code
            key = f"the key in {api_key_env}" if api_key_env else "whether it needs `api_key_env`"
            cure = key if status in (401, 403) else "that `url` is the policy's websocket"
            raise LineFault(f"{opening}: it answered HTTP {status}. Check {cure}.") from None
        except (OSError, WebSocketException) as error:
            raise LineFault(
                f"{opening}: {quoted(error)}. Check `url`, and that the server has started."
            ) from None

    @property
    def is_open(self) -> bool:
        return self._socket.protocol.state is State.OPEN

    def begin(self, task: str) -> None:
        """Exchange greetings, and begin an episode."""
        raise NotImplementedError

    def ask(self, observation: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def answer(self) -> np.ndarray:
        """Wait for the actions that answer the last observation."""
        raise NotImplementedError

    def close(self) -> None:
        self.closing.close()

    def fault(self, what: str) -> GateError:
        return GateError(f"the server at {self.url} {what}")

    @contextmanager
    def _on_the_line(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except (TimeoutError, ConnectionClosed) as error:
            sent = getattr(error, "sent", None)
            if sent and sent.code == CloseCode.MESSAGE_TOO_BIG and not error.rcvd_then_sent:  # type: ignore[union-attr]
                raise self.fault(f"sent a reply of more than {_MOST_MEGABYTES} MB") from None
            what = f"dropped the connection ({quoted(error)})"
            if isinstance(error, TimeoutError) or time.monotonic() - started >= self.timeout:
                what = (
                    f"gave no answer in {self.timeout:g} s. If it is only slow, raise `timeout` "
                    "or lower `max_batch`."
                )
            raise LineFault(str(self.fault(what))) from None

    def _send(self, message: object) -> None:
        data = msgpack.packb(message, default=self._packed, unicode_errors="replace")
        self._is_awaited = True
        with self._on_the_line(), ExitStack() as stack:
            if len(data) > _FITS_A_BUFFER:  # a server that has stopped reading would block this
                timer = threading.Timer(self.timeout, self._cut)
                stack.callback(timer.cancel)
                timer.start()
            self._socket.send(data)

    def _cut(self) -> None:
        with suppress(OSError):
            self._socket.socket.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _packed(array: np.ndarray) -> dict[Any, object]:
        layout = {"dtype": array.dtype.str, "shape": array.shape}
        return {"__ndarray__": True, "data": array.tobytes(), **layout}

    def _receive(self) -> dict[str, Any]:
        with self._on_the_line():
            frame = self._socket.recv(self.timeout)
        if isinstance(frame, str):
            raise self.fault(f"answered with an error: {quoted(frame)}")
        try:
            message = msgpack.unpackb(frame, strict_map_key=False)
        except (ValueError, TypeError, msgpack.UnpackException):
            message = None
        if not isinstance(message, dict):
            raise self.fault("sent something other than a msgpack map. Check `protocol`.")
        return _with_text_keys(message)

    def _actions(self, reply: object) -> np.ndarray:
        if not isinstance(reply, dict) or "actions" not in reply:
            raise self.fault(f"answered with no `actions`: {reprlib.repr(hidden(reply))}")
        with suppress(ValueError, TypeError, KeyError, OverflowError, SyntaxError):
            if (actions := _array(reply["actions"])).dtype.kind in "biuf":
                return actions
        raise self.fault("answered with `actions` that are not an array of numbers")


def _with_text_keys(message: dict[Any, Any]) -> dict[str, Any]:
    return {
        key.decode(errors="replace") if isinstance(key, bytes) else str(key): value
        for key, value in message.items()
    }


def _array(packed: object) -> np.ndarray:
    """numpy builds no array of objects from bytes, so nothing here can run a server's code."""
    if not isinstance(packed, dict):
        return np.array(packed)
    fields = _with_text_keys(packed)
    if "__npgeneric__" in fields:
        return np.array(fields["data"])
    return np.frombuffer(fields["data"], np.dtype(str(fields["dtype"]))).reshape(fields["shape"])


class OpenPi(Connection):
    PROMPT = "prompt"

    def begin(self, task: str) -> None:
        self.metadata = self._receive()

    def ask(self, observation: Mapping[str, Any]) -> None:
        self._send(observation)

    def answer(self) -> np.ndarray:
        return self._actions(self._receive())

    @staticmethod
    def _packed(array: np.ndarray) -> dict[Any, object]:
        return {key.encode(): value for key, value in Connection._packed(array).items()}


class VlaEval(Connection):
    PROMPT = "task_description"
    _sequence, _has_begun = 0, False

    def begin(self, task: str) -> None:
        self.metadata = self._greet()
        self._tell("episode_start", {"task": {"name": task}})
        self._has_begun, self._is_awaited = True, False

    def ask(self, observation: Mapping[str, Any]) -> None:
        self._tell("observation", observation)

    def answer(self) -> np.ndarray:
        return self._actions(self._reply("action"))

    def close(self) -> None:
        """The end of an episode gets no reply, so a greeting shows that the server is past it."""
        with self.closing, suppress(GateError):
            if self._has_begun and self.is_open and not self._is_awaited:
                self._tell("episode_end", {})
                self._greet()

    def _greet(self) -> dict[str, Any]:
        self._tell("hello", {"harness_version": "robustgate", "protocol_version": 1})
        return self._reply("hello")

    def _tell(self, kind: str, payload: Mapping[str, Any]) -> None:
        self._sequence += 1
        stamps = {"seq": self._sequence, "timestamp": time.time()}
        self._send({"type": kind, "payload": payload, **stamps})

    def _reply(self, kind: str) -> dict[str, Any]:
        message = self._receive()
        if not isinstance(payload := message.get("payload"), dict):
            raise self.fault("does not speak vla_eval. Check `protocol`.")
        if message.get("type") == "error":
            raise self.fault(f"answered with an error: {quoted(payload.get('error', payload))}")
        if (message.get("type"), message.get("seq")) != (kind, self._sequence):
            raise self.fault(
                f"answered message {self._sequence} out of turn. Each observation must get one "
                "action, so turn off any continuous inference."
            )
        self._is_awaited = False
        return payload


PROTOCOLS: dict[str, type[Connection]] = {"openpi": OpenPi, "vla_eval": VlaEval}


def protocol_at(url: str, api_key_env: str | None = None, seconds: float = 3) -> str:
    """Tell the protocols apart by who speaks first. This asks for no action."""
    probe = VlaEval(url, api_key_env, seconds)
    with probe.closing:
        with suppress(LineFault):
            probe._receive()
            return "openpi"
        try:
            probe._greet()
        except GateError:
            raise probe.fault("greets neither as openpi nor as vla_eval does") from None
    return "vla_eval"
