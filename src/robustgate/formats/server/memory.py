"""Finds out whether a server remembers earlier observations, and whose, and if it later changes.

One short script of observations is played in several ways. A server without memory answers alike
in all of them: to rounding, or if it samples, in distribution.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial, reduce
from itertools import combinations, pairwise

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from robustgate.core.errors import GateError
from robustgate.formats.server.client import Client, Request
from robustgate.formats.server.wire import Connection, LineFault

_FEW_PLAYS, _PLAYS, _ROUNDING, _SECONDS_FOR_A_SECOND_CLIENT = 2, 12, 1e-5, 5
_MOST_PLAYS = 48
_JITTER = 0.01  # of the largest action: half precision rounds differently in another batch
_SHUFFLES, _MOST_AS_EXTREME = 30_000, 2  # a test errs about once in 10,000 times


def probe_memory(
    client: Client, script: Sequence[Request], other: Request, read: Callable[..., np.ndarray]
) -> Callable[[], bool]:
    """Set the client's `is_stateful` and `is_exclusive`, or refuse a server that cannot reset.

    Return what tells whether the server still answers the script as it did here.
    `read` turns a reply into the numbers to compare. `other` is not in the script.
    """
    turns: list[np.ndarray] = []

    def answers(connection: Connection, requests: Sequence[Request]) -> list[np.ndarray]:
        return [read(client.exchange([connection], [request])[0]) for request in requests]

    def episode(requests: Sequence[Request] = script) -> list[np.ndarray]:
        with closing(client.connect()) as connection:
            return answers(connection, requests)

    def apart() -> list[np.ndarray]:
        turns.append(_orders(len(script), 0)[1 + len(turns)])
        replies = {step: episode([script[step]])[0] for step in turns[-1].tolist()}
        return [replies[step] for step in range(len(script))]

    def after_another() -> list[np.ndarray]:
        episode([other] * len(script))
        return episode()

    def beside_others() -> list[np.ndarray]:
        """Show each observation to another episode first.

        A shared memory then answers much as in `apart`, so it shows as clearly as memory does.
        One fixed observation would hide it whenever that gets the same reply as the script's first.
        """
        with closing(client.connect()) as connection:
            replies = []
            for request, following in pairwise([*script, other]):
                replies += answers(connection, [request])
                episode([following])
            return replies

    def played(way: Callable[[], list[np.ndarray]], times: int) -> np.ndarray:
        """Return the numbers of the replies, as (play, step, number)."""
        if way is after_another:
            episode([other])  # puts a queue of any length out of step with the script
        return np.array([way() for _ in range(times)], float)

    def answers_as_in(first: np.ndarray) -> bool:
        least = _JITTER * np.abs(first).max()
        with client.lock:
            if np.abs(played(episode, 1) - first).max() <= least:
                return True
            now = played(episode, _PLAYS)
        return np.abs(now.mean(0) - first.mean(0)).max() <= least or not _differ(first, now)

    def may_be_a_queue(alone: np.ndarray, singly: np.ndarray) -> bool:
        """Half of the plays must show the observation's effect: a memory's takes more to show."""
        if client.spec.stateful is not None or _responds(singly[: len(singly) // 2]):
            return False
        is_constant = _agree(np.concatenate(singly))
        return not (
            is_constant and (_agree(np.concatenate([few, alone])) or _differ(alone, singly))
        )

    def is_unclear(plays: list[np.ndarray]) -> bool:
        """If two ways differ, the third cannot be like both, unless the plays are too few."""
        differences = sum(_differ(*two) for two in combinations(plays, 2))
        return differences == 1 or may_be_a_queue(*plays[:2])

    with client.lock:
        client.is_exclusive = client.is_exclusive or not _takes_two_clients(client)
        ways = (episode, apart, after_another if client.is_exclusive else beside_others)
        few = np.concatenate([played(way, _FEW_PLAYS) for way in ways])
        if _agree(few) and not _agree(few[0]):  # one answer to all may come from a long queue
            return partial(answers_as_in, few[:1].repeat(_PLAYS, 0))
        plays = [played(way, _PLAYS) for way in ways]
        while len(plays[0]) < _MOST_PLAYS and is_unclear(plays):
            plays = [
                np.concatenate([earlier, played(way, len(earlier))])
                for earlier, way in zip(plays, ways, strict=True)
            ]
        alone, singly, disturbed = plays
        is_shared = _differ(alone, disturbed)
        leaks = _follows_on(singly, np.array(turns[_FEW_PLAYS:]))
        client.is_stateful |= _differ(alone, singly) or is_shared
        if is_shared and not (leaks or client.is_exclusive):
            client.is_exclusive, later = True, played(after_another, len(alone))
            is_shared = _differ(alone, later)
            if not (is_shared or _agree(np.concatenate([alone, later]))):
                raise GateError(
                    f"the server at {client.spec.url} keeps one memory for all its connections, "
                    "and its answers vary too much to show that a new episode clears it. If a new "
                    "episode does, set `max_batch: 1`, and episodes run one at a time."
                )
        if is_shared or leaks:
            raise GateError(
                f"the server at {client.spec.url} carries a memory from one episode into the "
                "next, so its episodes are not independent. Have it keep that memory for each "
                "connection, or clear it when an episode starts. If the memory is a queue of "
                "actions, send whole chunks and set `n_action_steps`."
            )
    if may_be_a_queue(alone, singly):
        raise GateError(
            f"the replies of the server at {client.spec.url} vary, but not with the observation "
            "that they answer. A queue of actions that outlives its episode does that: send "
            "whole chunks, and set `n_action_steps`. If the server has no such queue, say whether "
            "it remembers its own episode, with `stateful: true` or `stateful: false`."
        )
    return partial(answers_as_in, alone)


def _takes_two_clients(client: Client) -> bool:
    with closing(client.connect()) as first:
        try:
            with closing(client.connect(_SECONDS_FOR_A_SECOND_CLIENT)):
                return first.is_open
        except LineFault:
            return False


def _varies(plays: np.ndarray) -> np.ndarray:
    return np.ptp(plays, axis=0) > _ROUNDING * np.maximum(np.abs(plays).max(0), 1)


def _agree(plays: np.ndarray) -> bool:
    return not _varies(plays).any()


def _standardised(plays: np.ndarray) -> np.ndarray:
    return (plays - plays.mean(0)) / np.where(_varies(plays), plays.std(0), np.inf)


@cache
def _orders(count: int, seed: int) -> np.ndarray:
    """Return the true order, and then shuffled ones."""
    orders = np.tile(np.arange(count, dtype=np.uint8), (1 + _SHUFFLES, 1))
    orders[1:] = np.random.default_rng(seed).permuted(orders[1:], axis=1)
    return orders


def _stands_out(statistics: np.ndarray) -> bool:
    return bool((statistics[1:] >= statistics[0] - 1e-4).sum() <= _MOST_AS_EXTREME)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Run a permutation test on the mean of each number, and of its change between steps."""
    scores = _standardised(np.concatenate([first, second]))
    changes = _standardised(np.abs(np.diff(scores, axis=1)))
    columns = np.concatenate([scores, changes], 1).reshape(len(scores), -1).astype(np.float32)
    is_first = (_orders(len(scores), 0) < len(first)).astype(np.float32)
    return _stands_out(np.abs(is_first @ columns).max(1))


def _responds(plays: np.ndarray) -> bool:
    """Test whether a reply depends on its own observation, which a long queue's seldom does."""
    count, steps, size = plays.shape
    scores = _standardised(plays.reshape(-1, size)).reshape(plays.shape).astype(np.float32)
    totals = sum(scores[play][_orders(steps, 1 + play)] for play in range(count))
    return _stands_out(np.square(totals).sum(1).max(1))


def _follows_on(plays: np.ndarray, turns: np.ndarray) -> bool:
    """Test whether each reply is oddly close to the one before, as those of a queue are.

    `turns` has the order in which each play asked for its steps.
    """
    count, steps = turns.shape
    replies = np.where(_varies(plays), plays, plays.mean(0)).reshape(count * steps, -1)
    ranks = rankdata(cdist(replies, replies)).reshape(len(replies), -1)
    places = (
        _orders(count, step)[:, play].astype(int) * steps + step
        for play, order in enumerate(turns)
        for step in order.tolist()
    )
    return _stands_out(-reduce(np.add, (ranks[pair] for pair in pairwise(places))))
