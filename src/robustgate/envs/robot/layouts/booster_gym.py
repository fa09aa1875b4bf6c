"""The deploy config of booster_gym. Its runner's code has the terms, a filter and a ramp."""

from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    list_of,
    number,
    positive,
    spread,
    whole,
)
from robustgate.envs.robot.layouts.reading import Reading

_PARTS = ("Hip_Pitch", "Hip_Roll", "Hip_Yaw", "Knee_Pitch", "Ankle_Pitch", "Ankle_Roll")
_LEGS = [f"{side}_{part}" for side in ("Left", "Right") for part in _PARTS]
_T1_MOTORS, _T1_HEIGHT = 23, 0.72
_FILTER, _RAMP, _STANDS_BELOW = 0.2, 1.0, 1e-5


def read(config: Section, reading: Reading) -> Config:
    common, policy = config.section("common"), config.section("policy")
    control, scales = policy.section("control"), policy.section("normalization")
    config.ignore("prepare")
    policy.ignore("policy_path")
    pose, driven = common.take("default_qpos", list_of(number)), policy.take("num_actions", whole)
    if not 0 < driven <= len(pose):
        raise policy.fault("num_actions", f"expected 1 to {len(pose)}, the number of joints")
    each, tick = spread(len(pose)), common.take("dt", positive)
    # Only the motors of a parallel linkage are sent a torque, which the limit clips.
    linked = config.section("mech", optional=True).take("parallel_mech_indexes", list_of(whole), [])
    springs = [x * (y in linked) for y, x in enumerate(common.take("torque_limit", each))]
    joints = _joints(reading, len(pose), driven)
    count = len(joints or range(driven))
    legs = list(range(count - driven, count)) if count > driven else None
    if (size := policy.take("num_observations", whole)) != 11 + 3 * driven:
        reading.missing["observations"] = (
            f"Its num_observations is {size}, and booster_gym's terms add up to {11 + 3 * driven}. "
            "List the terms of the runner's utils/policy.py."
        )
    speed, turn = scales.take("lin_vel", number), scales.take("ang_vel", number)
    return {
        "joints": joints,
        "action_joints": legs,
        "default_pose": pose[-count:],
        "start_height": _T1_HEIGHT if len(pose) == _T1_MOTORS else "floor",
        "stiffness": reading.stiffness(
            common, "stiffness", common.take("stiffness", each)[-count:]
        ),
        "damping": common.take("damping", each)[-count:],
        "spring_limit": springs[-count:],
        "control_dt": tick * control.take("decimation", whole),
        "physics_dt": tick / 2,  # the light ankles chatter at the runner's own step
        "action_scale": control.take("action_scale", number),
        "action_clip": scales.take("clip_actions", positive),
        "target_filter": {"share": _FILTER, "every": tick},
        "command_ramp": _RAMP,
        "gait_period": 1 / policy.take("gait_frequency", positive),
        "observations": [
            {"term": "projected_gravity", "scale": scales.take("gravity", number)},
            {"term": "base_ang_vel", "scale": turn},
            {"term": "velocity_commands", "scale": [speed, speed, turn]},
            {"term": "gait_phase", "waves": ["cos", "sin"], "stops_below": _STANDS_BELOW},
            {"term": "joint_pos_rel", "scale": scales.take("dof_pos", number), "joints": legs},
            {"term": "joint_vel", "scale": scales.take("dof_vel", number), "joints": legs},
            {"term": "last_action"},
        ],
    }


def _joints(reading: Reading, listed: int, driven: int) -> list[str] | None:
    """The policy drives the last of the listed motors. A scene may have only those, or all."""
    if "joints" in reading.written:
        joints = reading.in_order(reading.written["joints"])
        return joints if len(joints) in (listed, driven) else None
    names, legs = reading.scene.joint_names("bodies"), list(filter(None, map(reading.spelt, _LEGS)))
    if len(legs) == driven == len(_LEGS) and len(names) in (listed, driven):
        return [*(name for name in names if name not in legs), *legs]
    reading.missing["joints"] = (
        f"The scene's joints are not named as Booster's are. List the {driven} that the policy "
        f"drives, or all {listed}, in the order of the config's lists."
    )
    return None
