import shutil
from pathlib import Path

import pytest
import torch
import yaml

from robustgate import Gate, GateError
from robustgate.api.session import Session
from robustgate.api.thresholds import read_thresholds
from robustgate.cli.main import main
from tests.envs.test_layouts import LEGGED_GYM
from tests.envs.test_tracking import ANGLES, tracker
from tests.robots import DEPLOY, SCENE, opened, published, stool, victim

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def empty(project, monkeypatch):
    shutil.rmtree(project.folder / "robustness_tests")
    monkeypatch.chdir(project.folder)
    return project


def export(path, inputs):
    network = torch.nn.Linear(inputs, 4, bias=False)
    torch.nn.init.constant_(network.weight, -1e-3)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.script(network).save(path)


def test_an_isaac_lab_folder_gets_a_gate_that_gives_verdicts(empty, capsys, undiagnosed):
    empty.write("run 1/params/deploy.yaml", DEPLOY)
    empty.write("models/stool.xml", SCENE)
    export(empty.folder / "run 1/exported/policy.pt", 8)
    assert main(["init", "run 1", "--trust"]) != 0
    assert "--scene FILE" in capsys.readouterr().err
    options = ["--trust", "--scene", "models/stool.xml", "--set", "env.seconds=1"]
    assert main(["init", "run 1", *options]) == 1  # it only stands
    assert "fell in 0" in capsys.readouterr().out
    env = yaml.safe_load((empty.folder / "fixtures/run_1/victim.yaml").read_text())["env"]
    assert (env["scene"], env["deploy"]) == (
        "../../models/stool.xml",
        "../../run 1/params/deploy.yaml",
    )
    release = read_thresholds(empty.folder / "thresholds/release/run_1.yaml").cases
    assert {"rough", "stairs"} <= {case.params().get("attack") for case in release}
    pushes = [case.params() for case in release if case.params().get("attack") == "push"]
    assert {params.get("aim") for params in pushes} == {"worst"}
    outcome = empty.run("-k", "speed_error or payload")
    assert env["command"] == [0.5, 0, 0]
    assert "libegl1" in (empty.folder / ".github/workflows/robustness.yml").read_text()
    assert len(outcome.checks) == 2, outcome.output
    assert set(outcome.verdicts.values()) == {"fail", "unreliable"}, outcome.output


def test_a_robot_that_does_not_walk_is_told_the_usual_causes(empty, capsys):
    config = LEGGED_GYM.replace("/policy.pt", "/trained/stool.pt") + 'xml_path: "{ROOT}/a/b.xml"\n'
    empty.write("legged/deploy/configs/stool.yaml", config)
    empty.write("legged/a/b.xml", SCENE)
    export(empty.folder / "legged/trained/stool.pt", 23)
    assert main(["init", "legged", "--trust", "--set", "env.seconds=1"]) == 1
    output = capsys.readouterr().out
    assert "cannot walk" in output and "1. Joint order" in output and "fl, fr, rl, rr" in output
    assert "None of the" in output and "It can with" not in output  # it stands under most changes
    outcome = empty.run("-k", "speed_error")
    assert list(outcome.verdicts.values()) == ["fail"]


def gate_of(written):
    """Run init on a victim file. Return its exit status, and its requirements by name."""
    Path("it.yaml").write_text(text := yaml.safe_dump(written))
    status = main(["init", "it.yaml"])
    assert Path("it.yaml").read_text() == text and not Path("fixtures").exists()
    assert main(["validate"]) == main(["validate", "thresholds/release"]) == 0
    requirements = yaml.safe_load(Path("thresholds/it.yaml").read_text())["requirements"]
    return status, {requirement["name"]: requirement for requirement in requirements}


@pytest.fixture
def undiagnosed(monkeypatch):
    monkeypatch.setattr("robustgate.tools.scaffold.diagnosis._CPU_SECONDS_TO_SCREEN", -1)


def test_what_no_file_gives_is_marked_and_cannot_be_run(empty, capsys, undiagnosed):
    key = '<keyframe><key name="home" qpos="0 0 0.3 1 0 0 0 0 0 0 0"/></keyframe></mujoco>'
    empty.write("bare/scene.xml", SCENE.replace("</mujoco>", key))
    export(empty.folder / "bare/policy.pt", 7)
    assert main(["init", "bare/policy.pt", "--scene", "bare/scene.xml", "--trust", "--name", "it"])
    assert capsys.readouterr().out.endswith("next: robustgate init fixtures/it/victim.yaml\n")
    path = Path("fixtures/it/victim.yaml")
    text, env = path.read_text(), yaml.safe_load(path.read_text())["env"]
    assert "takes 7 numbers, and gives 4" in text and env["default_pose"] == "home"
    assert not Path("thresholds/it.yaml").exists()
    facts = {"control_dt": 0.02, "action_scale": 0.5, "stiffness": 40, "damping": 1}
    facts["observations"] = ["velocity_commands", "joint_pos_rel"]
    assert {key for key in env if env[key] == "FILL IN"} == set(facts)
    for left in (*facts, None):
        filled = text.replace("seconds: 10", "seconds: 0.2")
        for key in facts.keys() - {left}:
            filled = filled.replace(f"{key}: FILL IN", f"{key}: {facts[key]}")
        path.write_text(filled)
        if left:
            with pytest.raises(GateError):
                Gate(path, episodes=2).clean_return().measure()
            assert main(["init", str(path)]) == 1
            assert f"FILL IN for env.{left}" in capsys.readouterr().err
    main(["init", str(path)])
    assert read_thresholds(Path("thresholds/it.yaml")).victim.env.stiffness == 40
    assert main(["init", str(path)]) == 1 and "exists" in capsys.readouterr().err


def height(robot):
    return robot.data.qpos[2]


def test_the_gate_keeps_to_the_ranges_and_its_noise_reaches_each_sensor(empty, undiagnosed):
    terms = ["base_euler", "base_quat", {"term": "base_ang_vel", "name": "imu"}, "last_action"]
    terms += [{"sensor": "gyro"}, {"term": "height_scan", "size": [0.2, 0.2], "resolution": 0.2}]
    terms += [f"{__name__}:height", "velocity_commands"]
    env = stool(empty.folder, observations=terms, command_ranges=[[0, 0.3], 0, [0, 2]])
    status, gate = gate_of(victim(env))
    assert status == 1  # the file's command is 0, which does not excuse a statue
    assert {"Stops", "Turns left"} <= set(gate) and not {"Walks backwards", "Turns right"} & set(
        gate
    )
    assert "Walks to the left" not in gate and gate["Turns left without overshooting"]["max"] == 3
    assert gate["Stays up when shoved"]["env"] == {"command": [0.3, 0, 0]}
    assert gate["Stays up when shoved while it stands"]["env"]["command"] == [0, 0, 0]
    scale = gate["Tolerates noisy sensors"]["attack"]["scale"]
    assert set(scale) == {"base_euler", "base_quat", "imu", "gyro", "height_scan", "height"}
    assert min(scale.values()) > 0


def test_a_tracker_is_held_closer_than_any_pose_that_it_could_hold(empty, undiagnosed):
    status, gate = gate_of(victim(tracker(empty.folder)))
    nearest = min(abs(ANGLES - pose).mean() for pose in ANGLES)
    assert status == 1 and 0 < gate["Follows its motion"]["max"] < nearest
    assert gate["Faces as its motion does"]["signal"] == "facing_error" and "Stops" not in gate
    assert "motion_anchor_pos_b" in gate["Tolerates noisy sensors and lag"]["attack"]["scale"]


def test_limp_joints_are_named_with_a_way_to_hold_them(empty, capsys, undiagnosed):
    spare = '<body pos="0 0 9"><joint name="spare"/><geom size="0.1"/></body></worldbody>'
    xml = SCENE.replace("</worldbody>", spare).replace(
        "</actuator>", '<motor joint="spare"/></actuator>'
    )
    xml = xml.replace('<motor joint="rr"', '<position joint="rr"')
    env = stool(empty.folder, xml, joints=["fl", "fr"])
    assert [x for x in opened(env).simulator.notes if "not the policy's" in x] == [
        "these joints are not the policy's, and hang limp: rl.",
        "these joints are not the policy's, and hold their start: rr.",
        "these joints are not the policy's, and move no joint of the robot: spare.",
    ]
    held = env | {"joints": ["fl", "fr", "rl"], "action_joints": ["fl", "fr"]}
    assert not any("limp" in note for note in opened(held).simulator.notes)
    gate_of(victim(env) | {"factory": f"{__name__}:two_legs"})
    assert (
        "warning: these joints of the scene hang limp, since the policy does not have them: rl."
        in (capsys.readouterr().out)
    )


def two_legs():
    return torch.nn.Linear(10, 2)


def never_stops(robot):
    if robot.command.any():
        robot.memory["last"] = robot.command
    return robot.memory.get("last", robot.command)


def never_turns(robot):
    return robot.command * [1, 1, 0]


def never_reverses(robot):
    return robot.command.clip(min=[0, -9, -9])


def spins_at_rest(robot):
    return robot.command if robot.command.any() else [0, 0, -1]


def never_sidesteps(robot):
    return robot.command * [1, 0, 1]


def overdoes_it(robot):
    return 2 * robot.command


def never_moves(robot):
    return 0 * robot.command


@pytest.mark.slow
def test_a_robot_that_ignores_one_command_fails_that_requirement(empty, external):
    sound = published("go1", external, seconds=2)
    _, gate = gate_of(sound)
    planted = {
        "Stops": "never_stops",
        "Turns left": "never_turns",
        "Turns right": "never_turns",
        "Walks backwards": "never_reverses",
        "Starts": "never_moves",
        "Stands without turning": "spins_at_rest",
        "Stops without turning": "spins_at_rest",
        "Walks to the right": "never_sidesteps",
        "Turns left without overshooting": "overdoes_it",
    }

    def verdict(written, name):
        keys = {"victim": written, "episodes": 30, "requirements": [gate[name]]}
        empty.write("one.yaml", yaml.safe_dump(keys))
        thresholds = read_thresholds(Path("one.yaml"))
        return Session(thresholds, "cpu").judge(thresholds.cases[0]).verdict

    for name, fault in planted.items():
        terms = [
            *sound["env"]["observations"][:-1],
            {"term": f"{__name__}:{fault}", "sensed": False},
        ]
        faulty = sound | {"env": sound["env"] | {"observations": terms}}
        assert (verdict(sound, name), verdict(faulty, name)) == ("pass", "fail"), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("go1", {"joints": "breadth_first"}, "the joints in the order `actuators`"),
        ("g1", {"action_scale": 1}, "an action scale of 0.25"),
        ("g1_isaaclab", {"history_order": "by_frame"}, "the history in the order `by_term`"),
    ],
)
def test_a_planted_mistake_is_named_with_the_yaml_that_mends_it(
    empty, external, capsys, name, mistake, words
):
    written = published(name, external, seconds=4, **mistake)
    assert gate_of(written)[0] == 1
    output = capsys.readouterr().out
    assert f"It can with {words}:" in output
    cure = yaml.safe_load(output.partition("any such key:")[2].partition("wrote ")[0])
    Path("mended.yaml").write_text(yaml.safe_dump(written | {"env": written["env"] | cure}))
    assert main(["init", "mended.yaml"]) == 0
