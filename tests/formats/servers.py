"""Policy servers on loopback: vla-eval's own, and a plain one in openpi's wire format.

A policy is a function of the request and of a dict in which it may keep its episode's memory.
"""

import socket
import threading
from contextlib import contextmanager, suppress
from functools import partial

import msgpack
import numpy as np
from anyio.from_thread import start_blocking_portal
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.model_servers.serve import serve_async
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.toys import WEIGHTS


def state_of(request):
    return request.get("state", request.get("observation/state"))


def tracking(request, memory, gain=1.0):
    """The best policy for Track, if its gain is 1."""
    return (gain * WEIGHTS @ state_of(request))[None]


def _packed(array):
    layout = {b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, b"data": array.tobytes(), **layout}


def _unpacked(fields):
    if b"__ndarray__" not in fields:
        return fields
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])


pack = partial(msgpack.packb, default=_packed)


@contextmanager
def websocket(handler, **options):
    def quietly(connection):
        with suppress(ConnectionClosed):
            handler(connection)

    with serve(quietly, "127.0.0.1", 0, max_size=None, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def openpi(policy, metadata=None, **options):
    """A policy that returns text or bytes has those sent as they are."""

    def handler(connection):
        connection.send(pack(metadata or {}))
        memory = {"connection": connection}
        for frame in connection:
            reply = policy(msgpack.unpackb(frame, object_hook=_unpacked), memory)
            connection.send(reply if isinstance(reply, str | bytes) else pack({"actions": reply}))

    return websocket(handler, **options)


class _Model(PredictModelServer):
    def __init__(self, policy, is_shared, ended, **settings):
        super().__init__(**settings)
        self.policy, self.is_shared, self.ended, self.memories = policy, is_shared, ended, {}

    def key(self, ctx):
        return None if self.is_shared else ctx.session_id

    async def on_episode_start(self, config, ctx):
        self.memories[self.key(ctx)] = {}
        await super().on_episode_start(config, ctx)

    async def on_episode_end(self, result, ctx):
        self.ended.append(ctx.step)
        await super().on_episode_end(result, ctx)

    def predict(self, obs, ctx):
        return {"actions": self.policy(obs, self.memories[self.key(ctx)])}


@contextmanager
def vla_eval(policy, is_shared=False, ended=None, **settings):
    """`ended` gathers the length of each episode, as the server counted it."""
    with start_blocking_portal() as portal:
        model = portal.call(
            partial(_Model, policy, is_shared, [] if ended is None else ended, **settings)
        )
        running, port = portal.start_task(serve_async, model, "127.0.0.1", 0)
        try:
            yield f"ws://127.0.0.1:{port}"
        finally:
            running.cancel()


@contextmanager
def nobody():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"ws://127.0.0.1:{held.getsockname()[1]}"


SERVERS = {"openpi": openpi, "vla_eval": vla_eval}


def served(url, protocol="openpi", env="Track", kwargs=None, **keys):
    """A victim's mapping."""
    task = {"id": f"tests.toys:{env}-v0", "kwargs": kwargs or {}} if isinstance(env, str) else env
    return {"format": "server", "protocol": protocol, "url": url, "env": task, **keys}
