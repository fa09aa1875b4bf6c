"""Each layout's reader, on a stool whose actuators are in another order than its bodies."""

import json
import re

import numpy as np
import onnx
import pytest
import yaml

from robustgate import GateError
from robustgate.envs.settings import env_from
from robustgate.tools.scaffold.robot_files import find_robot
from tests.robots import DEPLOY, LEGS, MOTORS, SCENE, deployed, first_episode, opened, victim

LEGGED_GYM = """\
policy_path: "{ROOT}/policy.pt"
simulation_dt: 0.002
control_decimation: 10
kps: [40, 40, 40, 40]
kds: [1, 1, 1, 1]
default_angles: [0, 0, 0, 0]
ang_vel_scale: 0.25
dof_pos_scale: 1.0
dof_vel_scale: 0.05
action_scale: 0.25
cmd_scale: [2.0, 2.0, 0.25]
num_obs: 23
cmd_init: [0.5, 0, 0]
"""
RL_SAR = """\
stool/walk:
  model_name: policy.pt
  observations: [commands, dof_pos, actions]
  observations_history: [0, 1]
  observations_history_priority: term
  clip_obs: 100
  rl_kp: [10, 20, 30, 0]
  rl_kd: [1, 1, 1, 2]
  action_scale: [0.1, 0.2, 0.3, 5]
  wheel_indices: [3]
  commands_scale: [2, 2, 0.25]
  dof_pos_scale: 3
  default_dof_pos: [0.01, 0.02, 0.03, 0]
  joint_mapping: [1, 0, 3, 2]
"""
RL_SAR_BASE = "stool: {dt: 0.005, decimation: 4, num_of_dofs: 4, joint_names: [fr, fl, rr, rl]}"
ISAAC_LAB = """\
sim: {dt: 0.005}
decimation: 4
scene:
  robot:
    init_state: {pos: !!python/tuple [0, 0, 0.31], joint_pos: {f.: 0.1}}
    actuators:
      front: {joint_names_expr: [f.], stiffness: {fl: 10, fr: 20}, damping: 1, armature: 0.5,
        effort_limit: 9}
      rear: {joint_names_expr: [r.], stiffness: 0, damping: 2, armature: 0.5, effort_limit: 8}
  scanner:
    prim_path: "{ENV_REGEX_NS}/Robot/seat"
    attach_yaw_only: true
    pattern_cfg: {func: "isaaclab.patterns:grid_pattern", resolution: 0.1, size: [0.2, 0.1]}
actions:
  legs: {class_type: "isaaclab.mdp:JointPositionAction", joint_names: [fr, fl],
    preserve_order: true, scale: {fr: 0.5}, use_default_offset: true, clip: {fl: [-1, 1]}}
  wheels: {class_type: "isaaclab.mdp:JointVelocityAction", joint_names: [r.], scale: 5}
commands:
  base_velocity: {ranges: {lin_vel_x: [0, 1], lin_vel_y: [0, 0], ang_vel_z: [-1, 1]}}
observations:
  policy:
    history_length: null
    base_lin_vel: null
    joint_pos: {func: "isaaclab.mdp:joint_pos_rel", params: {asset_cfg: {joint_names: [f.]}},
      history_length: 2}
    heights: {func: "isaaclab.mdp:height_scan", params: {sensor_cfg: {name: scanner}},
      scale: 2}
"""
MJLAB = {
    "joint_names": "rr,rl,fr,fl",
    "joint_stiffness": "10.000,20.000,30.000,40.000",
    "joint_damping": "1.000,1.000,1.000,1.000",
    "default_joint_pos": "0.100,0.000,0.000,0.000",
    "command_names": "twist",
    "observation_names": "joint_pos,command,actions",
    "action_scale": "0.5",
}
REVERSED = SCENE.replace(MOTORS, "".join(reversed(re.findall("<motor.*?>", MOTORS))))
BARE = SCENE.replace(MOTORS, "")
STILL = {"command": [0, 0, 0]}


def rig_of(env):
    return opened(env).simulator.rig


def gains_of(rig):
    gains = rig.model.actuator_gainprm[rig.joints.actuators, 0].tolist()
    return dict(zip(rig.joints.names, gains, strict=True))


def exported(path, metadata):
    model = onnx.helper.make_model(onnx.helper.make_graph([], "policy", [], []))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return str(path)


def rl_sar(folder, config=RL_SAR, **facts):
    (folder / "base.yaml").write_text(RL_SAR_BASE)
    return deployed(folder, config, **{"xml": REVERSED, **STILL, **facts})


def test_rl_sar_goes_by_names_and_drives_wheels_by_speed(tmp_path):
    env = rl_sar(tmp_path, command=[0.5, 0, 0])
    rig = rig_of(env)
    assert list(gains_of(rig).items()) == [("fl", 10), ("fr", 20), ("rl", 30), ("rr", 2)]
    assert rig.drive.targets(np.ones(4)) == pytest.approx([0.11, 0.22, 0.33, 5])
    steps, inputs, _ = first_episode(victim(env))
    assert inputs[0, :6].tolist() == [1, 0, 0, 0, 0, 0]  # newest first, and padded with zeros
    angles = steps[5].states[0][7:11]
    assert angles[3] != 0
    assert inputs[5, 6:10] == pytest.approx([*3 * (angles[:3] - [0.01, 0.02, 0.03]), 0], abs=1e-6)


def test_isaac_lab_resolves_patterns_actions_and_a_scan(tmp_path):
    env = deployed(tmp_path, ISAAC_LAB, xml=REVERSED, deterministic=True)
    rig = rig_of(env)
    assert list(gains_of(rig).items()) == [("fl", 10), ("fr", 20), ("rl", 2), ("rr", 2)]
    assert rig.drive.names == ["fr", "fl", "rl", "rr"]
    assert rig.drive.targets(np.full(4, 2)) == pytest.approx([1.1, 1, 10, 10])
    assert rig.facts.command_ranges == ((0, 1), 0, (-1, 1))
    steps, inputs, _ = first_episode(victim(env))
    state = steps[0].states[0]
    assert inputs[0, :4] == pytest.approx(np.tile(state[7:9] - 0.1, 2), abs=1e-6)
    height = 0.31 - 9.81 * 0.005**2 * (1 + 2 + 3)  # in free fall, and one physics step old
    assert inputs[0, 4:] == pytest.approx([2 * (height - 0.5)] * 6, abs=1e-4)


def test_isaac_lab_names_the_keys_of_the_controller_that_it_does_not_use(tmp_path):
    config = ISAAC_LAB.replace("damping: 2,", "damping: 2, max_delay: 4,") + "rewards: {alive: 1}"
    notes = env_from(deployed(tmp_path, config)).described().notes
    assert notes[-1].endswith("not used: scene.robot.actuators.rear.max_delay.")


def test_a_tracker_finds_its_motion_and_keeps_its_anchor_under_another(tmp_path):
    command = "  motion: {motion_file: /elsewhere/dance.npz, anchor_body_name: seat}"
    env = deployed(tmp_path, re.sub("  base_velocity: .*", command, ISAAC_LAB))
    with pytest.raises(GateError, match=r"commands.motion.motion_file: there is no file"):
        opened(env)
    for file, written in (("dance.npz", {}), ("other.npz", {"motion": f"{tmp_path}/other.npz"})):
        (tmp_path / file).touch()
        motion = env_from(env | written).described().facts.motion
        assert (motion.file.name, motion.anchor) == (file, "seat")


@pytest.mark.parametrize(
    ("limit", "rear"),
    [
        ("effort_limit: 8", 6),
        ("effort_limit: 5", 5),
        ("effort_limit: 8, effort_limit_sim: 4", 4),
        ("effort_limit: null", 6),
    ],
)
def test_a_joint_gets_the_lower_of_the_scenes_and_the_configs_limit(tmp_path, limit, rear):
    rig = rig_of(deployed(tmp_path, ISAAC_LAB.replace("effort_limit: 8", limit)))
    assert rig.model.actuator_forcerange[:, 1].tolist() == [6, 6, rear, rear]


def test_a_curriculum_counts_by_the_ranges_that_it_ends_with(tmp_path):
    last = "limit_ranges: {lin_vel_x: [-1, 2], lin_vel_y: [-1, 1], ang_vel_z: [-3, 3]}"
    env = deployed(tmp_path, ISAAC_LAB.replace("{ranges:", f"{{{last}, ranges:"))
    assert env_from(env).described().facts.command_ranges == ((-1, 2), (-1, 1), (-3, 3))


@pytest.mark.parametrize(
    ("function", "command", "missing"),
    [
        ("omni.isaac.lab.envs.mdp.observations:base_ang_vel", "UniformVelocityCommand", []),
        ("unitree_rl_lab.tasks.ours.mdp.observations:base_ang_vel", "Velocity", ["observations"]),
        ("isaaclab_tasks.ours:base_ang_vel", "UniformVelocityCommand", ["observations"]),
        ("isaaclab.envs.mdp.observations:generated_commands", "UniformVelocityCommand", []),
        ("isaaclab.mdp:generated_commands", "UniformPose2dCommand", ["command", "observations"]),
    ],
)
def test_only_stock_code_is_known_by_its_name(tmp_path, function, command, missing):
    config = ISAAC_LAB.replace("{ranges:", f"{{class_type: 'isaaclab.mdp:{command}', ranges:")
    config += f"    more: {{func: '{function}', params: {{command_name: base_velocity}}}}"
    assert sorted(env_from(deployed(tmp_path, config)).found().missing) == missing


def test_a_teams_own_action_is_described_by_hand(tmp_path):
    env = deployed(tmp_path, ISAAC_LAB.replace("isaaclab.mdp:JointVel", "ours:JointVel"))
    with pytest.raises(GateError, match=r"env.action_scale.*ours:JointVel.*`velocity_joints`"):
        opened(env)
    rig = rig_of(env | {"action_scale": [1, 1, 5, 5], "velocity_joints": ["rl", "rr"]})
    assert rig.drive.targets(np.ones(4)) == pytest.approx([1.1, 1.1, 5, 5])


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("damping: 2,", "damping: 2, max_delay: 20,", "rear.max_delay"),
        ("damping: 2,", "damping: 2, velocity_limit_sim: 0.1,", "rear.velocity_limit_sim"),
        ("damping: 2,", "damping: 2, class_type: 'isaaclab.pd:DCMotor',", "rear.class_type"),
        ("ours:feet", "ours:hands", "observations.policy.own"),
        ("decimation", "rewards: {alive: 2}\ndecimation", None),
    ],
)
def test_a_candidate_cannot_differ_in_what_is_not_modelled(tmp_path, old, new, key):
    config = ISAAC_LAB + "    own: {func: 'ours:feet'}"
    for run, text in (("new", config.replace(old, new)), ("old", config)):
        (tmp_path / run).mkdir()
        env = env_from(deployed(tmp_path / run, text, observations=["joint_pos"]))
    paths = tmp_path / "old/policy.pt", tmp_path / "new/policy.pt"
    if key is None:
        assert env.for_candidate(*paths)[0].deploy == tmp_path / "new/deploy.yaml"
    else:
        with pytest.raises(GateError, match=rf"differ in \S*{key}, which"):
            env.for_candidate(*paths)


def test_isaac_labs_limits_and_armature_serve_a_scene_without_its_own(tmp_path):
    model = rig_of(deployed(tmp_path, ISAAC_LAB, xml=BARE.replace(' armature="0.02"', ""))).model
    assert model.actuator_forcerange[:, 1].tolist() == [9, 9, 8, 8]
    assert model.dof_armature[6:].tolist() == [0.5] * 4


def test_legged_gym_goes_by_the_bodies_or_by_its_map_of_motors(tmp_path):
    assert rig_of(deployed(tmp_path, LEGGED_GYM, xml=REVERSED)).joints.names == list(LEGS)
    mapped = deployed(tmp_path, f"{LEGGED_GYM}leg_joint2motor_idx: [1, 0, 3, 2]", xml=REVERSED)
    assert rig_of(mapped).joints.names == ["rl", "rr", "fl", "fr"]


@pytest.mark.parametrize("scene", [SCENE, REVERSED, BARE])
def test_a_unitree_robots_motors_are_numbered_as_in_its_sdk(tmp_path, scene):
    sdk = ["FR_hip_joint", "FR_thigh_joint", "FR_calf_joint", "FL_hip_joint"]
    for leg, name in zip(("rl", "fl", "rr", "fr"), sdk, strict=True):
        scene = scene.replace(f'"{leg}"', f'"{name}"')
    gains = gains_of(rig_of(deployed(tmp_path, xml=scene)))
    assert list(gains.items()) == [(sdk[motor], 10 * motor + 10) for motor in (2, 0, 3, 1)]


def test_numbers_of_motors_are_not_applied_to_motors_that_were_added(tmp_path):
    env = deployed(tmp_path, xml=BARE)
    assert list(env_from(env).found().missing) == ["joints"]
    exported(tmp_path / "policy.onnx", MJLAB)
    assert rig_of(env).joints.names == ["rr", "rl", "fr", "fl"]


def test_entry_i_of_unitrees_gains_goes_to_motor_i(tmp_path):
    (folder := tmp_path / "config/policy").mkdir(parents=True)
    env = deployed(folder, DEPLOY.replace("[2, 0, 3, 1]", "[3, 0, 5, 1]"))
    assert list(env_from(env).found().missing) == ["stiffness", "damping"]
    standing = {"kp": [77] * 6, "kd": [1] * 6}
    (tmp_path / "config/config.yaml").write_text(json.dumps({"FSM": {"FixStand": standing}}))
    assert gains_of(rig_of(env)) == {"rl": 40, "fl": 10, "rr": 77, "fr": 20}


@pytest.mark.parametrize(("trainer", "size"), [("entities", 0), ("robot", 1)])
def test_only_mjlabs_clock_stops_while_the_robot_stands(tmp_path, trainer, size):
    (tmp_path / "env.yaml").write_text(f"scene: {{{trainer}: {{}}}}")
    env = deployed(tmp_path, DEPLOY + "  gait_phase: {params: {period: 0.6}}")
    assert np.hypot(*first_episode(victim(env))[1][3, -2:]) == pytest.approx(size)


def test_stock_names_in_a_deploy_yaml_mean_what_env_yaml_says(tmp_path):
    config = DEPLOY.replace("joint_pos_rel", "joint_pos").replace(
        "JointPositionAction", "joint_pos"
    )
    config = re.sub("offset: .*", "offset: [0, 0, 0, 0]", config) + "  actions: {params: {}}"
    env = env_from(deployed(tmp_path, config))
    assert set(env.found().missing) == {"observations", "action_offset"}
    (tmp_path / "env.yaml").write_text(
        "observations: {policy: {joint_pos: {func: 'isaaclab.mdp:joint_pos_rel'}}}\n"
        "actions: {joint_pos: {use_default_offset: true}}"
    )
    facts = env.described().facts
    assert (facts.observations[0].term, facts.action_offset) == (
        "joint_pos_rel",
        facts.default_pose,
    )


def test_an_onnx_files_metadata_is_its_config_and_a_candidate_brings_its_own(tmp_path):
    old = tmp_path / "old.onnx"
    env = deployed(tmp_path, **STILL) | {"deploy": exported(old, MJLAB)}
    rig = rig_of(env)
    assert list(gains_of(rig).items()) == [("rr", 10), ("rl", 20), ("fr", 30), ("fl", 40)]
    assert rig.drive.targets(np.ones(4)) == pytest.approx([0.6, 0.5, 0.5, 0.5])
    exported(new := tmp_path / "new.onnx", MJLAB | {"action_scale": "0.25"})
    own, _ = env_from(env).for_candidate(old, new)
    assert own.described().facts.action_scale == (0.25,) * 4


def test_what_holosoma_keeps_in_python_is_missing_until_it_is_given(tmp_path):
    metadata = {"dof_names": json.dumps(list(LEGS)), "kp": "[1, 2, 3, 4]", "kd": "[1, 1, 1, 1]"}
    env = deployed(tmp_path, **STILL) | {"deploy": exported(tmp_path / "policy.onnx", metadata)}
    with pytest.raises(GateError, match=r"(?s)env.default_pose.*robot.py.*env.observations"):
        opened(env)
    assert list(env_from(env | {"default_pose": 0}).found().missing) == ["observations"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (RL_SAR.replace("[10, 20, 30, 0]", "[0, 0, 0, 0]"), "rl_kp: it is 0 for every joint"),
        (RL_SAR + "  motion_file: gone.csv", "motion_file: there is no file .*gone.csv"),
        (RL_SAR.replace("[0, 1]", "[0, 5]"), "env.observations.*no run of frames"),
        (RL_SAR.replace("[1, 0, 3, 2]", "[1, 0, 3, 9]"), "joint_mapping: there is no motor 9"),
        (RL_SAR.replace("actions]", "'own.py:term']"), "`own.py:term` is none that robustgate"),
        (DEPLOY.replace("joint_pos_rel", "'own.py:term'"), "`own.py:term` is none that robustgate"),
        (DEPLOY.replace("[10, 20, 30, 40]", "[0, 0, 0, 0]"), "stiffness: it is 0 for every joint"),
        (ISAAC_LAB.replace("joint_pos_rel", "feet"), "`joint_pos` is computed by .*:feet"),
        (ISAAC_LAB.replace("isaaclab.mdp:joint", "ours:joint"), "computed by ours:joint_pos_rel"),
        (ISAAC_LAB.replace("JointVelocity", "JointEffort"), "a JointEffortAction.*no `deploy`"),
        (ISAAC_LAB.replace("[r.], stiff", "[tail], stiff"), "rear.joint_names_expr.*'tail'"),
        (ISAAC_LAB.replace("stiffness: 0", "stiffness: null"), "env.stiffness.*USD"),
        ("seed: 1", "known layout.*Isaac Lab.*rl_sar.*booster_gym.*holosoma"),
    ],
)
def test_what_a_reader_cannot_honour_is_refused(tmp_path, config, cause):
    with pytest.raises(GateError, match=f"(?s)deploy.yaml.*{cause}"):
        opened(rl_sar(tmp_path, config))


def test_a_config_of_an_unknown_layout_is_called_that(tmp_path):
    (tmp_path / "scene.xml").write_text(SCENE)
    (tmp_path / "walk.yaml").write_text("gains: [1, 2]")
    (tmp_path / "policy.pt").touch()
    assert re.search("walk.yaml.*known layouts.*rl_sar", find_robot(tmp_path, None, None).notes[0])
    with pytest.raises(GateError, match=r"walk.yaml.*known layouts.*rl_sar"):
        find_robot(tmp_path / "walk.yaml", None, None)


def test_of_numbered_checkpoints_the_last_is_taken(tmp_path):
    deployed(tmp_path, ISAAC_LAB)
    for iteration in (0, 950, 1000):
        (tmp_path / f"model_{iteration}.pt").touch()
    assert find_robot(tmp_path, None, None).policy.name == "model_1000.pt"


def test_of_several_policies_one_is_taken_and_the_other_is_named(tmp_path):
    (tmp_path / "scene.xml").write_text(SCENE)
    for name, file in (("amble", "amble.pt"), ("walk", "policy.pt")):
        (folder := tmp_path / "policy/stool" / name).mkdir(parents=True)
        (folder / "config.yaml").write_text(RL_SAR.replace("policy.pt", file))
        (folder / file).touch()
    usual = find_robot(tmp_path, None, None)
    assert (usual.policy, usual.deploy) == (folder / "policy.pt", folder / "config.yaml")
    assert "amble.pt" in usual.notes[0]
    other = find_robot(folder.parent / "amble/amble.pt", None, None)
    assert (other.deploy.parent.name, other.scene) == ("amble", tmp_path / "scene.xml")


def test_a_legged_gym_config_gets_its_gait_phase_and_says_so(tmp_path):
    written = victim(deployed(tmp_path, LEGGED_GYM + "kp_typo: 1\n"))
    _, inputs, _ = first_episode(written)
    assert inputs[9, [6, -2, -1]] == pytest.approx([1, 1, 0], abs=1e-6)  # a quarter of 0.8 s
    notes = " ".join(opened(written["env"]).simulator.notes)
    assert "gait phase of 0.8 s" in notes and "not used: kp_typo" in notes


def test_a_config_is_data(tmp_path):
    planted = f"x: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    assert opened(deployed(tmp_path, DEPLOY + planted)).sensors.size == 4
    assert not (tmp_path / "ran").exists()


def test_a_candidate_brings_its_own_deploy_config_and_keeps_the_command(tmp_path):
    for run, config in (("old", LEGGED_GYM), ("new", LEGGED_GYM.replace("0.5, 0, 0", "0, 0, 0"))):
        (tmp_path / run).mkdir()
        deployed(tmp_path / run, config)
    env = env_from(deployed(tmp_path / "old", LEGGED_GYM))
    own, _ = env.for_candidate(tmp_path / "old/policy.pt", tmp_path / "new/policy.pt")
    assert (own.deploy, own.command) == (tmp_path / "new/deploy.yaml", (0.5, 0, 0))
    same, note = env.for_candidate(tmp_path / "old/policy.pt", tmp_path / "policy.pt")
    assert (same is env, "has no deploy config" in note) == (True, True)


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        ("new/v2.yaml", "new/policy.pt"),
        ("new/configs/walk.yaml", "new/weights/policy.pt"),
        ("old/v2.yaml", "old/second.pt"),
    ],
)
def test_a_candidates_config_is_found_under_any_name(tmp_path, config, policy):
    (tmp_path / "old").mkdir()
    written = deployed(tmp_path / "old", LEGGED_GYM)
    facts = yaml.safe_load(LEGGED_GYM) | {"action_scale": 1.5, "policy_path": policy}
    (tmp_path / config).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / config).write_text(yaml.safe_dump(facts))
    paths = (tmp_path / "old/policy.pt", tmp_path / policy)
    assert env_from(written).for_candidate(*paths)[0].described().facts.action_scale == 1.5
    with pytest.raises(GateError, match=r"changes `action_scale`.*would hide"):
        env_from(written | {"action_scale": 0.25}).for_candidate(*paths)


def test_a_key_that_a_config_repeats_is_refused(tmp_path):
    with pytest.raises(GateError, match="'action_scale' is given twice"):
        env_from(deployed(tmp_path, f"{LEGGED_GYM}\naction_scale: 2")).described()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LEGGED_GYM.replace("23", "45"), "num_obs is 45.*add up to 21"),
        (DEPLOY.replace("joint_pos_rel", "height_scan"), "height_scan"),
        (DEPLOY.replace("JointPosition", "JointVelocity"), "takes joint positions"),
        (DEPLOY.replace("step_dt", "dt"), "'step_dt' is missing"),
        ("seed: 1", "no deploy config"),
        (LEGGED_GYM.replace("num_obs: 23", "num_obs:"), "num_obs: a number is left blank"),
        (LEGGED_GYM.replace("decimation: 10", "decimation: ten"), "control_decimation: expected"),
        (DEPLOY.replace("[1, 2, 3, 4]", ""), "JointPositionAction.scale: a number is left blank"),
        (DEPLOY.replace("length: 2", "length: "), "joint_pos_rel.history_length: a number is"),
        (DEPLOY.replace("[2, 0, 3, 1]", "[2, 0.5, 3, 1]"), "joint_ids_map: expected a whole"),
        (DEPLOY.replace("[10, 20, 30, 40]", "40"), "stiffness: expected a list"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, config, cause):
    with pytest.raises(GateError, match=f"(?s)deploy.yaml.*{cause}"):
        opened(deployed(tmp_path, config))


@pytest.mark.parametrize("config", [LEGGED_GYM, DEPLOY])
def test_quoted_numbers_in_a_config_are_numbers(tmp_path, config):
    quoted = re.sub(r"(?<=[ \[])([\d.]+)(?=[,\]}\n])", r'"\1"', config)
    assert quoted.count('"') > 40
    clean = env_from(deployed(tmp_path, config)).described()
    assert env_from(deployed(tmp_path, quoted)).described() == clean


@pytest.mark.parametrize("unclipped", ["[-.inf, .inf]", "null", "[-inf, 50]"])
def test_a_clip_may_have_open_ends(tmp_path, unclipped):
    clips = f"clip: [{unclipped}, [0, 1], [null, 1], [-1, .inf]]\n"
    rig = opened(deployed(tmp_path, DEPLOY.replace("clip: null\n", clips))).simulator.rig
    assert rig.drive.targets(np.full(4, -9)) == pytest.approx([-8.99, 0, -26.97, -1])
    assert rig.drive.targets(np.full(4, 9)) == pytest.approx([9.01, 1, 1, 36.04])
