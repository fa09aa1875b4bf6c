"""The starter gate of a manipulation policy: does it succeed, late, and in another scene?"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from robustgate.core.errors import GateError
from robustgate.envs.batch import Environment, EpisodeBatch
from robustgate.envs.outcomes import success_flag, successes
from robustgate.envs.physics import Misfit, Start
from robustgate.threats.faults.inference import InferenceDelay
from robustgate.tools.scaffold.trial import Trial

_FORMATS = ("lerobot", "server")
_SHARE_OF_MEASURED, _PLACEHOLDER = 0.75, 50
_DELAY = "100"  # ms
_SCENE = {"colours": "30%", "distractors": "30%", "object_shift": "20%", "start_pose": "10%"}
_STARTS = {"object_shift": Start(shift=(0.02, 0)), "start_pose": Start(pose=(0.1,) * 3)}
_HEADER = """\
episodes: {{min: 16, max: 128}}
requirements:
  # {basis}
"""


@dataclass(frozen=True)
class ManipulationGate:
    succeeded: int
    episodes: int
    faults: dict[str, str]
    """The severity of each."""
    attacks: Sequence[str]
    has_pixels: bool

    @property
    def remark(self) -> str:
        if not self.episodes:
            return "its success rate is not known yet"
        return f"it succeeded in {self.succeeded} of {self.episodes} episodes"

    def requirements(self, is_for_release: bool) -> str:
        if self.succeeded:
            least = 5 * math.floor(20 * _SHARE_OF_MEASURED * self.succeeded / self.episodes)
            basis = f"Three quarters of what init measured: {self.remark}."
        else:
            least, basis = _PLACEHOLDER, f"Replace the limit with what you need: {self.remark}."
        budget, scale = ("2/255", "") if self.has_pixels else ("0.01", ", scale: std")
        threats = [
            "",
            *(f"fault: {name}, severity: {size}, " for name, size in self.faults.items()),
            *(
                f"attack: {{name: {name}{scale}}}, budget: {budget}, "
                for name in (["auto"] if is_for_release else self.attacks)
            ),
        ]
        lines = [f"  - {{check: success_rate, {threat}min: {least}%}}\n" for threat in threats]
        return _HEADER.format(basis=basis) + "".join(lines)


def _applies(fault: str, environment: Environment) -> bool:
    """A task may have no object to shift, or an arm whose joints cannot be set."""
    if fault not in _STARTS:
        return True
    with suppress(Misfit), EpisodeBatch(environment, [0]) as batch:
        return batch.begin(0, _STARTS[fault])
    return False


def manipulation_gate(trial: Trial, attacks: Sequence[str]) -> ManipulationGate | None:
    """Return None for another kind of victim, or on a task that does not report success."""
    spec, environment = trial.runner.loaded.spec, trial.runner.loaded.environment
    if spec.format not in _FORMATS:
        return None
    succeeded, rule = 0, spec.env.success
    if trial.episodes:
        try:
            flag = success_flag(rule, trial.episodes)
        except GateError:
            return None
        succeeded = int(successes(rule, flag, trial.episodes).sum())
    faults = {}
    with suppress(GateError):  # the task may not say how long a step takes
        InferenceDelay(name="inference_delay").with_severity_step(environment)
        faults["inference_delay"] = _DELAY
    if spec.env.pixels:
        faults |= {name: size for name, size in _SCENE.items() if _applies(name, environment)}
    has_pixels = bool(environment.sensors.images)
    return ManipulationGate(succeeded, len(trial.episodes), faults, attacks, has_pixels)
