"""Shows that a worker has rebuilt the same victim in the same environment."""

from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Self

from packaging.utils import canonicalize_name

from robustgate.core.errors import GateError
from robustgate.core.sources import own_code
from robustgate.envs.traces import Trace
from robustgate.evaluation.cluster.shipment import HOW_TO_SEND
from robustgate.evaluation.fingerprint import Fingerprint, hardware
from robustgate.evaluation.open_loop import play_again
from robustgate.evaluation.runner import Runner
from robustgate.evaluation.seeding import random_episodes
from robustgate.policy.behaviour import weights_digest

_DECISIVE = {
    *("torch", "numpy", "gymnasium", "mujoco", "dm-control", "metaworld", "box2d"),
    *("highway-env", "envpool", "kornia", "pillow", "onnxruntime"),
}


def libraries() -> dict[str, str]:
    """Without the build, so that a CPU machine can drive a cluster of GPUs."""
    found = {canonicalize_name(each.name or ""): each.version for each in distributions()}
    versions = {str(x): version.partition("+")[0] for x, version in found.items() if x in _DECISIVE}
    return versions | {"robustgate": own_code()[:12]}


def require_same_libraries(wanted: dict[str, str]) -> None:
    for name, version in libraries().items():
        if wanted.get(name, version) != version:
            raise GateError(
                f"{name} is {version}, and on this machine {wanted[name]}. Install the same "
                "versions on every node."
            )


@dataclass(frozen=True)
class Reference:
    fingerprint: Fingerprint
    weights: str
    hardware: list[object]
    episodes: tuple[Trace, ...]

    @classmethod
    def of(cls, runner: Runner) -> Self:
        environment, canary = runner.loaded.environment, runner.fingerprint.canary
        episodes = (*canary, *random_episodes(environment, canary))
        weights = weights_digest(runner.shipped.victim)
        return cls(runner.fingerprint, weights, hardware(runner.shipped.device), episodes)

    def require_of(self, runner: Runner) -> None:
        """On other hardware, floats and frames may differ a little, so less can be compared."""
        loaded, is_alike = runner.loaded, self.hardware == hardware(runner.shipped.device)
        agree = {
            "files": lambda: self.fingerprint.files == loaded.hashes,
            "weights": lambda: self.weights == weights_digest(runner.shipped.victim),
            "episodes": lambda: (
                not any(
                    play_again(loaded.environment, each).departure_from(each)
                    for each in self.episodes
                )
            ),
            "actions": lambda: (
                not is_alike or self.fingerprint.behaviour == runner.fingerprint.behaviour
            ),
        }
        for what in (name for name, is_same in agree.items() if not is_same()):
            raise GateError(
                f"the victim and its environment have other {what} than here. Look for a variable, "
                f"package, run-time patch or file that the nodes lack. {HOW_TO_SEND}"
            )
