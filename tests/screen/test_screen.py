"""On a linear world model, whose latent is its observation and halves at every step."""

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from robustgate import Decision, Gate, GateError, RequirementNotMet
from robustgate.cli.main import main
from robustgate.envs.logs.episodes import LoggedEpisode
from robustgate.envs.logs.own import write_log
from robustgate.stats.acpc import PlanCosts, acpc, labelled_neighbours
from robustgate.stats.clusters import effective_size, quantile_interval
from tests.project import ROOT
from tests.toys import LinearWorld, toy

BIAS = {"shift": "bias", "severity": 0.1}  # moves all four features, so the latent by 0.2
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def decay(horizon):
    return 0.5 ** np.arange(1, horizon + 1)


def world(**victim):
    return Gate(toy("LinearWorld", victim=victim, length=20))


@pytest.fixture
def line(tmp_path):
    """Episodes of one window. Each moves 0.5 a step, from its own place along one axis."""

    def write(places, length):
        def episode(place):
            rows = np.zeros((length, 4), np.float32)
            rows[:, 0], rows[:, 1] = place, 0.5 * np.arange(length)
            return LoggedEpisode({None: rows}, np.full((length, 1), place / 100), {"state": rows})

        write_log(tmp_path / "log.npz", spaces.Box(-2, 2, (1,)), map(episode, places))
        return tmp_path / "log.npz"

    return write


def test_the_basic_protocol_has_its_closed_form(line):
    log = line([0.0] * 4 + [3.0] * 4 + [3.1] * 4, 9)
    details = world().acpc_screen(**BIAS, log=log, pairs=20_000).measure().details
    assert details["acpc_by_step"] == pytest.approx(0.2 * decay(5), rel=1e-4)
    assert details["histories"]["acpc"] == pytest.approx([0.2 * decay(5).mean()] * 12, rel=1e-4)
    assert details["raw_ir"] == pytest.approx(0.2 * decay(5).mean(), rel=1e-4)
    # Of the 66 pairs, 18 lie 0 apart, 16 lie 0.1 apart, and 32 lie about 3 apart.
    assert details["ir"]["value"] == pytest.approx(0.2 / 0.1, rel=1e-3)
    assert details["sr"]["value"] == pytest.approx(32 / 66, abs=0.015)


def test_the_normalized_protocol_has_its_closed_form(line):
    log = line([-9, -6, -0.6, -0.1, 0.05, 0.4, 6, 9], 12)
    screen = world().acpc_screen(**BIAS, log=log, protocol="normalized", labels=0)
    details, shrink = screen.measure().details, np.sqrt((decay(8) ** 2).mean())
    assert details["ir"]["value"] == pytest.approx(0.2 * shrink / 0.5, rel=1e-4)
    # Only the middle four have a near neighbour across the median: 0.65, 0.15, 0.15 and 0.5 away.
    apart = np.array([0.65, 0.15, 0.15, 0.5]) * shrink / 0.5 > 0.2 * shrink / 0.5 + 0.1
    assert (details["pairs"], details["sr"]["value"]) == (4, apart.mean())


@pytest.mark.parametrize("protocol", [{}, {"protocol": "normalized", "labels": [0, 1]}])
def test_no_shift_gives_exactly_0_with_sampled_latents(protocol):
    result = world(spread=1.0).acpc_screen(shift="bias", severity=0, **protocol).measure()
    assert result.value == 0
    assert not any(result.details["histories"]["acpc"])


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_rescaling_the_latents_changes_no_verdict(size):
    gate = world(size=size)
    assert gate.acpc_screen(**BIAS).require(max_ir=0.2, min_sr=0.9).value == pytest.approx(
        0.125, abs=0.01
    )
    with pytest.raises(RequirementNotMet, match=r"\nSR .* IR .*: fail"):
        gate.acpc_screen(**BIAS).require(max_ir=0.1, min_sr=0.9)


def test_a_collapsed_model_fails():
    with pytest.raises(RequirementNotMet, match=r"fail: SR is 0: .*collapsed"):
        world(size=0.0).acpc_screen(**BIAS).require(max_ir=0.2, min_sr=0.9)


def test_an_attack_as_the_shift_reaches_a_corner():
    result = world().acpc_screen(shift="pgd", budget=0.1).measure()
    assert result.verdict is None
    assert result.details["raw_ir"] == pytest.approx(0.2 * decay(5).mean(), rel=1e-4)


def test_a_shift_that_changes_nothing_gives_no_pass():
    with pytest.raises(RequirementNotMet, match="never happened"):
        screen = world().acpc_screen(shift={"name": "bias", "mask": [0, 1, 2, 3]}, severity=1)
        screen.require(max_ir=0.2, min_sr=0.9)


class Blindfolded(LinearWorld):
    """Its latent holds its past actions and random draws, and next to nothing of what it sees."""

    def initial_state(self, batch):
        return torch.zeros(batch, 4)

    def observe(self, observation, state, noise):
        return state + noise.normal(4) + 0 * observation

    def advance(self, belief, action):
        return belief + action

    def act(self, belief, noise):
        return Decision(self.policy(belief).tanh())


@pytest.mark.parametrize("protocol", [{}, {"protocol": "normalized", "labels": [0, 1]}])
def test_actions_and_sampling_noise_separate_no_states(protocol):
    screen = Gate(toy(f"{__file__}:Blindfolded", length=20)).acpc_screen(**BIAS, **protocol)
    assert screen.measure().details["sr"]["value"] == 0


def test_a_few_long_episodes_are_no_evidence(line):
    with pytest.raises(RequirementNotMet, match="inconclusive"):
        world().acpc_screen(**BIAS, log=line([0.0, 9.0, 30.0], 400)).require(max_ir=0.2, min_sr=0.9)


def test_relative_ir(tmp_path):
    def against(**reference):
        path = tmp_path / "reference.yaml"
        path.write_text(yaml.safe_dump(toy("LinearWorld", victim=reference)))
        return world().acpc_screen(**BIAS, reference=path)

    assert against(size=7.0).measure().value == pytest.approx(1, rel=1e-4)
    with pytest.raises(GateError, match="reference has an IR of 0"):
        screen = world().acpc_screen(
            shift="bias", severity=0, reference=tmp_path / "reference.yaml"
        )
        screen.measure()


@pytest.mark.parametrize(
    ("victim", "given", "message"),
    [
        ("linear", {"max_ir": 1, "min_sr": 0.5}, "needs a victim with dynamics"),
        ("LinearWorld", {"max_ir": 1}, "min_sr: is required"),
        ("LinearWorld", {"min_sr": 0.5}, "needs `max_ir`"),
        ("LinearWorld", {"max": 1}, "takes `max_ir`"),
        ("LinearWorld", {"max_relative_ir": 1, "min_sr": 0.5}, "needs the victim file"),
        ("LinearWorld", {"max_ir": 1, "min_sr": 0.5, "horizon": 7}, "too short"),
        (
            "LinearWorld",
            {"max_ir": 1, "min_sr": 0.5, "protocol": "normalized"},
            "state coordinates",
        ),
        ("LinearWorld", {"max_ir": 1, "min_sr": 0.5, "labels": 0}, "does not apply"),
    ],
)
def test_a_screen_that_cannot_work(victim, given, message):
    with pytest.raises(GateError, match=message):
        Gate(toy(victim)).acpc_screen(**BIAS).require(**given)


@SEEDED
@given(
    seed=st.integers(0, 10**6),
    shift=st.floats(1e-3, 3),
    protocol=st.sampled_from(["basic", "normalized"]),
)
def test_neither_bound_is_breached_and_no_certified_winner_changes(seed, shift, protocol):
    clean, noise, future = np.random.default_rng(seed).normal(size=(3, 50, 8, 3))
    shifted = clean + shift * noise
    change = np.abs(acpc(shifted, future, protocol) - acpc(clean, future, protocol))
    assert (change <= acpc(clean, shifted, protocol) + 1e-12).all()
    costs = PlanCosts.of(clean, shifted, future[:, 0])
    assert (np.abs(costs.shifted - costs.clean) <= costs.bound + 1e-12).all()
    for best in (1, 3):
        before, after = (
            np.sort(each.argsort(1)[:, :best]) for each in (costs.clean, costs.shifted)
        )
        assert (before == after)[costs.certified(best)].all()


def test_the_diagnostics_obey_their_bounds_and_certify_small_shifts():
    small, large = (
        world().acpc_screen(shift="gaussian_noise", severity=size).measure().details
        for size in (1e-4, 9)
    )
    assert small["winner_certified"] > 0.9 > 0.2 > large["winner_certified"]
    histories = {key: np.array(each) for key, each in large["histories"].items()}
    assert (histories["error_change"] <= histories["acpc"] + 1e-6).all()
    assert (histories["cost_change"] <= histories["cost_bound"] + 1e-6).all()


def test_neighbours_must_differ_in_a_label():
    states = np.array([[0.0], [0.1], [0.2], [0.35], [5], [9]])
    assert labelled_neighbours(states, (0,)).tolist() == [[1, 3], [2, 3], [3, 2]]


@pytest.mark.parametrize("alike", [0.0, 0.5, 1.0])
def test_the_quantiles_bound_holds_however_alike_an_episodes_histories_are(alike):
    random, clusters = np.random.default_rng(0), np.arange(200) % 32

    def bound():
        shared, own = random.normal(size=32)[clusters], random.normal(size=200)
        values = np.exp(np.sqrt(alike) * shared + np.sqrt(1 - alike) * own)
        return quantile_interval(values, clusters, 0.9, 0.05).high

    assert np.mean([bound() < np.exp(1.2816) for _ in range(400)]) <= 0.05
    assert effective_size(random.normal(size=32)[clusters], clusters) == pytest.approx(32, abs=1)


def reference(name, log):
    gate = Gate(ROOT / "fixtures" / name / "victim.yaml")
    return gate.acpc_screen(shift="gaussian_noise", severity=0.05, log=log)


def recorded(name, path):
    assert main(["record", str(ROOT / "fixtures" / name / "victim.yaml"), "--out", str(path)]) == 0
    return path


@pytest.mark.slow
def test_the_screen_tells_the_jepas_apart(tmp_path):
    log, bounds = recorded("jepa_plain", tmp_path / "log.npz"), {"max_ir": 0.15, "min_sr": 0.9}
    raw = {"augmented": reference("jepa_augmented", log).require(**bounds).details["raw_ir"]}
    for name in ("plain", "collapsed"):
        with pytest.raises(RequirementNotMet, match=": fail"):
            reference(f"jepa_{name}", log).require(**bounds)
        raw[name] = reference(f"jepa_{name}", log).measure().details["raw_ir"]
    assert raw["collapsed"] < raw["augmented"] < raw["plain"]


@pytest.mark.slow
def test_the_screen_ranks_the_siblings_as_the_closed_loop_does(tmp_path):
    log = recorded("reacher_plain", tmp_path / "log.npz")
    robust, plain = (reference(f"reacher_{name}", log).measure() for name in ("robust", "plain"))
    assert robust.high < plain.low
