"""The whole episodes with which a run begins, for what no list of files can show."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from robustgate.core.isolation import isolated
from robustgate.core.project import digest
from robustgate.envs.batch import Environment
from robustgate.envs.episode_stats import EpisodeStats
from robustgate.envs.traces import Trace, Tracer, identities
from robustgate.evaluation.open_loop import play, play_with_stats
from robustgate.evaluation.rollout import StandIn, Step, Watcher, roll_out
from robustgate.evaluation.store import Store
from robustgate.formats.load import LoadedVictim
from robustgate.policy.controller import Controller
from robustgate.policy.protocol import WorldModel

_EPISODES, _FEW_EPISODES = 4, 2

Played = tuple[tuple[Trace, ...], str]
"""The victim's episodes and then random ones, and a digest of all that the victim's reported."""


def canary_seeds(loaded: LoadedVictim, *, has_unknown_code: bool) -> range:
    """More seeds are for code whose inputs we cannot list, and for episodes that cost little."""
    adds_little = isinstance(loaded.controller.victim, WorldModel) or loaded.spec.env.deterministic
    is_few = loaded.environment.sensors.images or (adds_little and not has_unknown_code)
    count = _FEW_EPISODES if is_few else _EPISODES
    return range(min(count, loaded.spec.max_batch or count))


def play_traced(
    environment: Environment,
    controller: Controller,
    seeds: Sequence[int],
    *watchers: Watcher,
    stand_in: StandIn | None = None,
) -> tuple[list[Trace], Sequence[EpisodeStats]]:
    """Play clean episodes side by side, and keep what an open loop needs to repeat them."""
    tracer = Tracer(environment.sensors, len(seeds))

    def trace(step: Step) -> None:
        rows = step.timestep.clean.cpu().numpy()
        tracer.add(step.timestep.episodes, rows, step.actions, step.rewards, step.states)

    with isolated(0):
        episode_stats = roll_out(
            environment,
            controller,
            seeds,
            watchers=[trace, *watchers],
            with_states=environment.draws_its_state,
            stand_in=stand_in,
        )
    return tracer.traces(episode_stats), episode_stats


@dataclass(frozen=True)
class Canary:
    environment: Environment
    controller: Controller
    seeds: range
    watchers: Sequence[Watcher] = ()
    """They see the victim's episodes, if those have to be played."""

    def play(self) -> Played:
        return self._completed(*self._victims())

    def recall(self, inputs: str, store: Store) -> Played:
        """Return what `play` would, for a victim that `inputs` describes in full.

        If the task answers its recorded actions as it did, to the last bit, then such a victim
        sees the same and takes those actions again. So only the task has to be played.
        """
        if not self.controller.capabilities.is_seedable:
            return self.play()
        fresh: list[tuple[list[Trace], str]] = []

        def record() -> dict[str, Any]:
            fresh.append(self._victims())
            return {"traces": [trace.to_dict() for trace in fresh[0][0]], "outcomes": fresh[0][1]}

        recorded = store.fetch(f"{inputs} canary", record)
        if fresh:
            return self._completed(*fresh[0])
        traces = list(map(Trace.from_dict, recorded["traces"]))
        again, episode_stats = [], []
        for trace in traces:
            replayed = play_with_stats(
                self.environment, [trace.seed], len(trace.actions), trace.actions
            )
            again += replayed[0]
            episode_stats += replayed[1]
        if (identities(again), _digest(episode_stats)) != (
            identities(traces),
            recorded["outcomes"],
        ):
            return self.play()
        return self._completed(traces, recorded["outcomes"])

    def _victims(self) -> tuple[list[Trace], str]:
        # The episodes of a victim that cannot be seeded would differ from run to run.
        is_seedable = self.controller.capabilities.is_seedable
        stand_in = None if is_seedable else StandIn(self.environment.actions, self.seeds, None, ())
        traces, episode_stats = play_traced(
            self.environment, self.controller, self.seeds, *self.watchers, stand_in=stand_in
        )
        return traces, _digest(episode_stats)

    def _completed(self, traces: list[Trace], outcomes: str) -> Played:
        """A sound controller never meets a crash, and an attacked one does."""
        seeds = self.seeds[: -(-len(self.seeds) // 2)]
        wild = play(self.environment, seeds, max(len(trace.actions) for trace in traces))
        return (*traces, *wild), outcomes


def _digest(episode_stats: Sequence[EpisodeStats]) -> str:
    names = EpisodeStats.__dataclass_fields__
    return digest([[asdict(stats)[name] for name in names] for stats in episode_stats])
