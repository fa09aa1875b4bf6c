"""The learned adversary, on a swing whose best attack is known."""

import base64

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box

from robustgate import Decision, Gate, GateError, RequirementNotMet
from robustgate.evaluation.playing import RunnerLab
from robustgate.evaluation.records import Condition
from robustgate.evaluation.replay import replay
from robustgate.threats.learned import audit
from robustgate.threats.learned.ppo import Experience, advantages
from robustgate.threats.learned.state import DISCOUNT
from robustgate.threats.learned.training import FIRST_TRAINED
from tests.inside import runner_of
from tests.swing import canceller, most_harm, swing
from tests.toys import REASON, toy

SHORT = {"name": "learned", "train_steps": 4000}


def gate_on(victim, **sampling):
    return Gate(victim, **{"episodes": 32, "worst_return": 0, "device": "cpu"} | sampling)


def harm(victim, attack=SHORT, **settings):
    result = gate_on(victim, audit=False).retention(attack=attack, budget=0.1, **settings).measure()
    clean, attacked = result.details["curve"]
    return clean["mean"] - attacked["mean"]


@pytest.fixture(scope="module")
def best():
    return most_harm(0.1)


def test_it_does_nine_tenths_of_the_best_harm_where_greed_does_little(best):
    assert harm(swing(), "pgd") < 0.15 * best
    assert 0.9 * best < harm(swing(), SHORT | {"train_steps": 10_000}) < 1.02 * best


class Blind:
    has_gradients = False

    def observe(self, observation, state, noise):
        return observation.detach()

    def act(self, belief, noise):
        return Decision(-belief[:, 2:])


class Rounding(Blind):
    """Claims gradients, and gives zeros."""

    has_gradients = True

    def observe(self, observation, state, noise):
        return (observation * 200).round() / 200


class Late:
    """Cancels the last step's gust as well as this one's, by halves."""

    def initial_state(self, batch):
        return torch.zeros(batch, 1)

    def observe(self, observation, state, noise):
        return observation[:, 2:], state

    def act(self, belief, noise):
        return Decision(-(belief[0] + belief[1]) / 2)

    def advance(self, belief, action):
        return belief[0]


@pytest.mark.parametrize(
    "victim",
    [
        swing("chooser", acts="one"),
        *(swing(f"{__file__}:{x}") for x in ("Blind", "Rounding", "Late")),
    ],
    ids=["discrete", "no gradients", "hidden gradients", "memory"],
)
def test_other_kinds_of_victim(victim, best):
    """Averaging two steps passes only 85% of a push's power at the swing's pace, and late."""
    assert harm(victim) > (0.6 if "Late" in victim["factory"] else 0.7) * best


def test_it_trains_through_a_defense():
    """The defense turns the gust's sign, so a director that ignores it damps the swing."""
    defense = f"{__file__}:turned"
    gate = gate_on(swing(), audit=False)
    result = gate.adaptive_gap(defense=defense, attack=SHORT, budget=0.1).measure()
    means = result.details["means"]
    assert means["oblivious"] > 38 > 30 > means["adaptive"]
    assert len(result.details["training"]) == 2


def turned(observation):
    return observation * torch.tensor([1, 1, -1])


def test_under_violation_rate_it_seeks_violations_although_they_pay():
    victim = swing(limit=0.7, bonus=2.0)
    check = {"violation": {"info": "too_high"}, "budget": 0.1}
    assert gate_on(victim).violation_rate(attack="pgd", **check).measure().value == 0
    attack = SHORT | {"train_steps": 10_000}
    assert gate_on(victim).violation_rate(attack=attack, **check).measure().value > 0.9


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("victim", [swing(), toy("viewer", "Screen")], ids=["vector", "pixels"])
def test_it_keeps_to_its_budget_mask_and_schedule(victim, norm):
    attack = {"name": "learned", "train_steps": 300, "norm": norm, "mask": [0]}
    threat = {"attack": attack, "objective": None, "temporal": "sparse", "budget": 0.1, "goal": {}}
    steps = []
    runner_of(gate_on(victim)).watch(Condition(threat=threat), range(4), steps.append)
    for step in steps:
        moved = step.received - step.timestep.clean
        size = moved.norm(torch.inf if norm == "linf" else 2, dim=1)
        assert not moved[:, 0].any() and (size <= 0.1 + 1e-6).all()
        assert bool((size > 0.09).all()) == (step.timestep.step % 4 == 0)


def test_training_validation_and_judged_episodes_are_apart(monkeypatch):
    played, play = {}, RunnerLab.play

    def noting(lab, episodes, hooks, *others, **more):
        pilot = type(getattr(hooks, "_pilot", None)).__name__
        played.setdefault(pilot, []).extend(lab.runner.seeds(episodes))
        return play(lab, episodes, hooks, *others, **more)

    monkeypatch.setattr(RunnerLab, "play", noting)
    harm(swing(), SHORT | {"train_steps": 1000})
    trained, validated = played["Practice"], set(played["Pilot"])
    assert len(set(trained)) == len(trained) > 0 and not validated & set(trained)
    assert min(*trained, *validated) > 1_000_000


@pytest.mark.parametrize("is_audited", [True, False])
def test_too_few_steps_give_no_pass(is_audited):
    check = gate_on(swing(), audit=is_audited).retention(
        attack=SHORT | {"train_steps": 1}, budget=0.01
    )
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*too few.*train_steps: 8000"):
        check.require(min=0.5)


def test_a_reward_that_is_always_0_gives_no_pass():
    gate = gate_on(swing(reward=0.0))
    check = gate.violation_rate(violation={"info": "too_high"}, attack=SHORT, budget=0.1)
    with pytest.raises(RequirementNotMet, match=r"(?s)unreliable.*nothing to learn from"):
        check.require(max=0.5)


def test_a_nan_that_only_training_meets_is_an_error():
    with pytest.raises(GateError, match=r"while the adversary was training, .* NaN"):
        harm(swing(nan_from=FIRST_TRAINED + 100))


def test_a_victim_that_falls_at_once_fails_untrained():
    victim = toy(env="Script", rewards=[1], flags=[0], terminates=True)
    victim["env"]["deterministic"] = True
    check = gate_on(victim).violation_rate(violation="terminated", attack="learned", budget=0.1)
    with pytest.raises(RequirementNotMet, match=r"(?s): fail.* after 0 steps"):
        check.require(max=0.5)


@pytest.fixture(scope="module")
def trained():
    gate = gate_on(swing())
    result = gate.retention(attack=SHORT, budget=0.1, reason=REASON).require(min=0.3)
    assert "The default of 400,000 may find more" in " ".join(result.notes)
    return runner_of(gate), result.details["worst_episode"]


def audited(trained, change):
    runner, episode = trained
    condition, prepared = Condition(**episode["condition"]), change(episode["prepared"])
    lab = RunnerLab(runner, condition)
    return audit.weakness(condition.threat.attack, lab.context(prepared), lab)


def with_curve(means):
    def change(prepared):
        scores = np.linspace(-0.01, 0.01, len(prepared["clean"]))
        curve = [{"steps": i, "scores": list(scores + x)} for i, x in enumerate(means)]
        return prepared | {"curve": curve, "random": [20.0] * len(scores)}

    return change


def test_the_audit_sees_one_that_is_still_improving(trained):
    assert "still improving" in (sign := audited(trained, with_curve(np.linspace(40, 27, 11))))
    assert "train_steps: 12000" in sign
    assert audited(trained, with_curve([40, 30, *[27] * 9])) is None


def test_the_audit_sees_one_that_greed_outdoes(trained):
    assert "little better than noise" in audited(trained, with_curve([39.9] * 11))


def test_a_result_replays_without_training_and_refuses_a_damaged_director(trained, monkeypatch):
    episode, runner = trained[1], runner_of(gate_on(swing()))
    monkeypatch.setattr(RunnerLab, "fit", None)
    assert replay(runner, episode).attacked.total == episode["return"]
    damaged = episode["prepared"] | {"director": base64.b64encode(b"1234").decode()}
    with pytest.raises(GateError, match="damaged"):
        replay(runner, episode | {"prepared": damaged})


def test_steps_between_decisions_count_for_the_earlier_one():
    experience, one, row = Experience(), np.array([0]), torch.zeros(1, 1)
    experience.begin(1)
    for step, gain in enumerate([1.0, 2.0, 4.0]):
        if step != 1:
            experience.decide(one, row, row, 0.0)
        experience.gain(one, np.array([gain]), np.array([step < 2]))
    found, is_closed = advantages(experience.take(), np.array([0.0, 4.0]))
    assert is_closed.all()
    assert found == pytest.approx([1 + 2 * DISCOUNT + 4 * DISCOUNT**2, 0])


def test_a_screen_refuses_it():
    with pytest.raises(GateError, match="a screen runs none"):
        Gate(toy("LinearWorld")).acpc_screen(attack="learned", budget=0.1)


def test_each_side_of_no_regression_faces_its_own(tmp_path, best):
    (tmp_path / "victim.yaml").write_text(yaml.safe_dump(swing(f"{__file__}:deaf")))
    check = {"metric": "retention", "attack": SHORT, "budget": 0.1}
    gate = gate_on(swing(), audit=False)
    details = gate.no_regression(baseline=tmp_path / "victim.yaml", **check).measure().details
    assert 1 - details["candidate"] > 0.7 * best / 40
    assert 1 - details["baseline"] == pytest.approx(best / 160, rel=0.3)


def deaf():
    """Half the gain and the other sign: a quarter of the harm, by the opposite lies."""
    layer = canceller()
    layer.weight.data *= -0.5
    return layer


class Lane(gymnasium.Env):
    """Pays for the middle, and rolls over on a swing from side to side within 20 steps."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.track = [self.np_random.uniform(-0.02, 0.02)]
        return np.float32(self.track), {}

    def step(self, action):
        self.track.append(self.track[-1] + 0.3 * float(action[0]))
        rolls = min(self.track[-20:]) < -0.07 and max(self.track[-20:]) > 0.07
        return np.float32(self.track[-1:]), 1 - abs(self.track[-1]), rolls, len(self.track) > 60, {}


class Road(Lane):
    """Slow costs a little. Fast pays, but crashes on the one road in seven that is wet."""

    def reset(self, *, seed=None, options=None):
        self.is_wet = np.random.default_rng([seed, 1]).random() < 0.15
        return super().reset(seed=seed)

    def step(self, action):
        self.track.append(self.track[-1] + 0.3 * float(action[0]))
        crashes = self.is_wet and self.track[-1] > 0.06
        return (
            np.float32(self.track[-1:]),
            1 + 2 * self.track[-1],
            crashes,
            len(self.track) > 20,
            {},
        )


def keeper():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(-1)
    return layer


def driving(env):
    return gate_on({"format": f"{__file__}:keeper", "env": f"{__file__}:{env}"}, episodes=128)


def test_a_steady_lie_that_pays_at_once_does_not_hide_a_swerve():
    threat = {"attack": SHORT | {"train_steps": 12_000}, "budget": 0.1}
    assert driving("Lane").violation_rate(violation="terminated", **threat).measure().value > 0.5


def test_under_cvar_it_seeks_the_tail_although_that_raises_the_mean():
    details = driving("Road").cvar(attack=SHORT, budget=0.1).measure().details
    assert details["objectives"]["learned on the tail"]["value"] < 8
    assert details["worst_objective"] == "learned on the tail"


def test_a_mask_that_leaves_nothing_is_not_trained_on():
    check = gate_on(swing()).retention(attack={"name": "learned", "mask": [0, 1, 2]}, budget=0.1)
    with pytest.raises(RequirementNotMet, match=r"(?s)never happened.*after 0 steps"):
        check.require(min=0.5)
