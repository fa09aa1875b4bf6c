"""The victim file of a robot some of whose facts are in no file."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from robustgate.config.base import path_from
from robustgate.config.document import Document
from robustgate.core.errors import GateError, shown
from robustgate.envs.robot.description import Description
from robustgate.envs.robot.settings import RobotEnv
from robustgate.formats.base import Recognised
from robustgate.tools.scaffold.portable import as_written, as_yaml, moved
from robustgate.tools.scaffold.project import Scaffold

MARK = "FILL IN"
"""No key takes it as a value, so a file that still has one cannot be run."""
_STAND_INS = {
    "control_dt": 1,
    "action_scale": 1,
    "observations": ["last_action"],
}
_GAINS = "for each joint, since the scene has no position actuators."
_POSE = "The angles at an action of 0: a keyframe's name, a list, or a mapping from joints' names."
_HEADER = """\
# Replace each {mark}, and then run: robustgate init {path}
# robustgate's manual explains the keys, in docs/robots.md.
"""


def require_filled_in(document: Document) -> None:
    def marked(data: object, keys: tuple[str, ...]) -> Iterator[str]:
        if data == MARK:
            yield ".".join(keys)
        for key, value in data.items() if isinstance(data, Mapping) else ():
            yield from marked(value, (*keys, str(key)))

    if document.path and (left := list(marked(document.data, ()))):
        raise GateError(f"{shown(document.path)} still has {MARK} for {', '.join(left)}")


def plan_unfinished(
    found: Recognised, checkpoint: Path, settings: dict[str, Any], name: str
) -> Scaffold | None:
    """Return None if no fact is missing."""
    env, folder = dict(settings["env"]), Path("fixtures", name)
    lacking = {} if "deploy" in env else {x: y for x, y in _STAND_INS.items() if x not in env}
    spec = Document(env).validate(RobotEnv, env | lacking)
    scene = spec._loaded_scene()
    deploy = spec.model_copy(update=dict.fromkeys(lacking)).found(scene)
    missing, facts = dict(deploy.missing), deploy.facts
    may_track = "motion" in missing or not (facts.motion or facts.observations)
    motions = _motions_near(checkpoint) if may_track else []
    if not missing and not motions:
        return None
    if "motion" in missing or motions:
        env = {key: value for key, value in env.items() if key not in ("command", "seconds")}
        if len(motions) == 1:
            env["motion"] = str(motions[0])
            missing.pop("motion", None)
        else:
            listed = "".join(f" Found: {as_written(each, folder)}." for each in motions[:6])
            missing["motion"] = missing.get("motion", "The file of the motion to follow.") + listed
    guessed, unknown = _of_scene(scene, facts, is_bare="deploy" not in env)
    env |= {key: value for key, value in guessed.items() if key not in missing}
    missing = unknown | missing
    path = folder / "victim.yaml"
    sizes = _sizes(found)
    known = [f"The policy takes {sizes[0]} numbers, and gives {sizes[1]}."] if sizes else []
    joints = scene.joint_names()
    known.append(f"The scene has {len(joints)} actuated joints: {', '.join(joints)}.")
    if facts.joints is None and "joints" not in missing:
        known.append("That is taken to be the policy's order, unless you add `joints`.")
    given = [key for key, value in facts if value is not None and key not in env | missing]
    if "deploy" in env and given:
        known.append(f"The deploy config gives: {', '.join(given)}.")
    victim = {"format": found.format, "checkpoint": as_written(checkpoint, folder)} | {
        key: value for key, value in settings.items() if key != "env"
    }
    victim |= {"trust": True} if found.needs_trust else {}
    victim["env"] = _portable({x: y for x, y in env.items() if x not in missing}, folder)
    text = _HEADER.format(mark=MARK, path=path.as_posix()) + "".join(map(_comment, known))
    text += as_yaml(moved(victim, folder))
    for key, why in missing.items():
        text += f"{_comment(why, '  ')}  {key}: {MARK}\n"
        if key == "observations" and facts.observations:
            terms = [x.model_dump(mode="json", exclude_defaults=True) for x in facts.observations]
            text += _comment("The terms that are known, to correct and put in its place:", "  ")
            text += "".join(f"  #   - {json.dumps(term)}\n" for term in terms)
    left = (
        f"not finished: no file gives {', '.join(missing)}. Replace each {MARK} in {path}.\n"
        f"next: robustgate init {path.as_posix()}"
    )
    return Scaffold({path: text}, known, works=False, left_to_do=left)


def _comment(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(text, 96, break_on_hyphens=False, break_long_words=False)
    return "".join(f"{indent}# {line}\n" for line in lines)


def _portable(env: dict[str, Any], folder: Path) -> dict[str, Any]:
    def path(written: object) -> object:
        if isinstance(written, Mapping):
            return {**written, "file": path(written.get("file"))}
        return as_written(path_from(Path.cwd(), str(written)), folder)

    return env | {key: path(env[key]) for key in ("scene", "deploy", "motion") if key in env}


def _of_scene(
    scene: Any, facts: Description, *, is_bare: bool
) -> tuple[dict[str, object], dict[str, str]]:
    """Return the keys that the scene can fill, and those that it shows to be missing."""
    from robustgate.envs.anatomy import is_servo  # it needs mujoco

    model, found, missing = scene.model, dict[str, object](), {}
    keyframes = [name for key in range(model.nkey) if (name := model.key(key).name)]
    if facts.default_pose is None and ("home" in keyframes or len(keyframes) == 1):
        found["default_pose"] = "home" if "home" in keyframes else keyframes[0]
    elif facts.default_pose is None and is_bare:
        listed = f" The scene's keyframes: {', '.join(keyframes)}." if keyframes else ""
        missing["default_pose"] = _POSE + listed
    if facts.stiffness is None and not is_servo(model, scene.motors).all():
        missing["stiffness"] = f"The PD law's kp {_GAINS}"
        missing["damping"] = f"The PD law's kd {_GAINS}"
    return found, missing


def _motions_near(policy: Path) -> list[Path]:
    """Files that hold a motion, beside the policy or in a folder beside its own."""
    from robustgate.envs.robot.motion_files import read_recording  # it needs mujoco

    folders = [
        policy.parent,
        *(above / x for above in policy.parents[:2] for x in ("motion", "motions")),
    ]
    found = []
    for path in sorted(file for folder in folders for file in folder.glob("*")):
        with suppress(GateError):
            if path.suffix.lower() in (".npz", ".csv") and read_recording(path):
                found.append(path)
    return found


def _sizes(found: Recognised) -> tuple[int, int] | None:
    """Return how many numbers the network takes and gives, where its file tells."""
    if found.format == "onnx":
        import onnx

        graph = onnx.load(found.checkpoint, load_external_data=False).graph
        ends = [side[0].type.tensor_type.shape.dim for side in (graph.input, graph.output)]
        inputs, outputs = (dims[-1].dim_value if dims else 0 for dims in ends)
        return (inputs, outputs) if inputs and outputs else None
    if found.format == "torchscript":
        module = torch.jit.load(found.checkpoint, map_location="cpu")
        for size in dict.fromkeys(x.shape[-1] for x in module.state_dict().values() if x.ndim):
            with suppress(RuntimeError, AttributeError, torch.jit.Error):
                return size, module(torch.zeros(1, size)).shape[-1]
    return None
