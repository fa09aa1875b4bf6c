"""The configs of unitree_rl_gym's two runners: that for MuJoCo, and that for the real robot."""

from robustgate.envs.robot.layouts.configs import (
    Config,
    Section,
    list_of,
    number,
    numbers,
    spread,
    whole,
)
from robustgate.envs.robot.layouts.reading import Reading

_GAIT_PERIOD = 0.8  # in the source of both runners, and in none of their configs
_SCALES = tuple(f"{x}_scale" for x in ("cmd", "lin_vel", "ang_vel", "dof_pos", "dof_vel"))
_HELD = {"stiffness": "kps", "damping": "kds", "default_pose": "target"}


def read(config: Section, reading: Reading) -> Config:
    config.ignore("policy_path", "xml_path", "simulation_duration", "num_actions")
    config.ignore("msg_type", "imu_type", "lowcmd_topic", "lowstate_topic")
    physics_dt = config.take("simulation_dt", number, None)
    decimation = config.take("control_decimation", whole, None)
    pose = config.take("default_angles", list_of(number))
    most = config.take("max_cmd", list_of(number, 3), None)
    facts = {
        "joints": "bodies",  # the trainer's order, and that of the `qpos` which the runner reads
        "physics_dt": physics_dt,
        "control_dt": config.take(
            "control_dt", number, physics_dt and decimation and physics_dt * decimation
        ),
        "stiffness": reading.stiffness(config, "kps", config.take("kps", spread(len(pose)))),
        "damping": config.take("kds", spread(len(pose))),
        "default_pose": pose,
        "start": "model",
        "action_scale": config.take("action_scale", numbers),
        "command": config.take("cmd_init", list_of(number, 3), None),
        "command_ranges": most and [[-abs(each), abs(each)] for each in most],
    }
    if "leg_joint2motor_idx" in config:
        facts |= _motors(config, reading, facts)
    if "observations" in reading.written:
        config.ignore("num_obs", *_SCALES)
        return facts
    return facts | _observations(config, reading, len(pose), facts.get("action_joints"))


def _motors(config: Section, reading: Reading, facts: Config) -> Config:
    """The real robot's runner also holds the arms and the waist, where the scene has them."""
    legs = config.take("leg_joint2motor_idx", list_of(whole, len(facts["default_pose"])))
    held = config.take("arm_waist_joint2motor_idx", list_of(whole), [])
    more = {x: config.take(f"arm_waist_{y}", spread(len(held)), []) for x, y in _HELD.items()}
    is_whole = len(reading.scene.joint_names("bodies")) >= len(legs + held) > len(legs)
    if not is_whole or "joints" in reading.written:
        return {"joints": reading.joints_of_motors("leg_joint2motor_idx", legs)}
    return {key: facts[key] + values for key, values in more.items()} | {
        "joints": reading.joints_of_motors("leg_joint2motor_idx", legs + held),
        "action_joints": list(range(len(legs))),
    }


def _observations(config: Section, reading: Reading, count: int, joints: object) -> Config:
    terms = [
        {"term": "base_ang_vel", "scale": config.take("ang_vel_scale", numbers)},
        {"term": "projected_gravity"},
        {"term": "velocity_commands", "scale": config.take("cmd_scale", numbers)},
        {"term": "joint_pos_rel", "scale": config.take("dof_pos_scale", numbers), "joints": joints},
        {"term": "joint_vel", "scale": config.take("dof_vel_scale", numbers), "joints": joints},
        {"term": "last_action"},
    ]
    size, usual = config.take("num_obs", whole), 9 + 3 * count
    if size - usual in (3, 5) and "lin_vel_scale" in config:
        terms.insert(0, {"term": "base_lin_vel", "scale": config.take("lin_vel_scale", numbers)})
        usual += 3
    if size == usual + 2:
        reading.assume(
            "gait_period",
            f"the last two observations are taken for a gait phase of {_GAIT_PERIOD} s, as in "
            "unitree_rl_gym. If the period differs, set `env.gait_period`.",
        )
        return {"observations": [*terms, {"term": "gait_phase"}], "gait_period": _GAIT_PERIOD}
    if size != usual:
        reading.missing["observations"] = (
            f"Its num_obs is {size}, and legged-gym's usual terms add up to {usual}, or "
            f"{usual + 2} with a gait phase. List the terms of the trainer's compute_observations."
        )
    return {"observations": terms}
