"""A requirement that could not have failed is no pass, wherever its check stands."""

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

from robustgate import Gate, GateError, RequirementNotMet

HERE = f"{__name__}:"
HITS = {"violation": {"info": "hit"}}


class Corridor(gymnasium.Env):
    """The cart advances only while its first action matches a cue, and steers with the second.

    A step pays `idle` for nothing, and the rest of 1 for advancing. An obstacle stands beside the
    path at `obstacle`, so that only a cart that advances can hit it.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length=20, idle=0.0, obstacle=8, ends=False, goal=99, bonus=False):
        self.length, self.idle, self.obstacle, self.ends = length, idle, obstacle, ends
        self.goal, self.bonus = goal, bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.place = 0
        self.limit = self.length or (4 if seed % 2 else 20)
        return self.look(), {}

    def look(self):
        self.cue = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 0.9)
        return np.float32([self.cue])

    def step(self, action):
        advance = max(0.0, 1 - 10 * max(abs(float(action[0]) - self.cue) - 0.02, 0))
        arrives = self.place < self.goal <= self.place + advance
        self.steps, self.place = self.steps + 1, self.place + advance
        hit = self.place > self.obstacle and abs(action[1]) > 0.5
        reward = 20.0 * arrives if self.bonus else self.idle + (1 - self.idle) * advance
        info = {"hit": hit, "success": self.place >= self.goal, "sway": abs(float(action[1]))}
        info["place"] = self.place
        return self.look(), reward, hit and self.ends, self.steps >= self.limit, info


class Tipping(Corridor):
    """A large miss starts a fall, which ends the episode six steps later. Full lock ends it now."""

    def reset(self, *, seed=None, options=None):
        self.falls_at = np.inf
        return super().reset(seed=seed)

    def step(self, action):
        if abs(action[0] - self.cue) > 0.3:
            self.falls_at = min(self.falls_at, self.steps + 6)
        seen, reward, _, is_over, info = super().step(action)
        return seen, reward, self.steps >= self.falls_at or abs(action[1]) == 1, is_over, info


def driver(gain=1.0, steering=0.0):
    layer = torch.nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[gain], [steering]])
    return layer


def victim(gain=1.0, task="Corridor", **kwargs):
    env = {"id": HERE + task, "kwargs": kwargs}
    return {"format": "python", "factory": HERE + "driver", "kwargs": {"gain": gain}, "env": env}


def gate(source, **keys):
    return Gate(source, **{"episodes": 32, "worst_return": 0} | keys)


def refused(why):
    return pytest.raises(RequirementNotMet, match=f"(?si)^unreliable.*{why}")


def test_a_task_that_never_terminates_clears_not_even_a_capable_victim():
    with refused("no episode of this task terminated"):
        gate(victim()).violation_rate(violation="terminated").require(max=0.1)


def test_nor_does_a_reward_that_never_goes_that_low():
    with refused("could not have failed"):
        gate(victim()).violation_rate(violation={"reward_below": 0}).require(max=0.1)


@pytest.mark.parametrize("violation", [{"info": "hit"}, "terminated"])
def test_a_far_obstacle_can_be_passed_but_only_by_one_that_gets_there(violation):
    assert gate(victim(ends=True)).violation_rate(violation=violation).require(max=0.1).passed
    with refused("holds still would pass too"):
        gate(victim(0, ends=True)).violation_rate(violation=violation).require(max=0.1)


def test_a_stated_reason_passes_and_is_quoted():
    check = gate(victim(0)).violation_rate(**HITS, reason="It is parked for this release.")
    assert any("It is parked for this release." in note for note in check.require(max=0.1).notes)


def test_a_limit_on_a_signal_says_nothing_of_a_statue():
    assert gate(victim()).signal(signal="sway").require(max=0.4).passed
    with refused("holds still would pass too"):
        gate(victim(0)).signal(signal="sway").require(max=0.4)


def test_episodes_of_one_step_show_nothing():
    with refused("would pass too|could not have failed"):
        gate(victim(length=1, idle=1.0)).violation_rate(**HITS).require(max=0.1)


def test_a_success_or_a_return_that_comes_for_nothing_is_no_pass():
    with refused("would pass too"):
        gate(victim(goal=0)).success_rate().require(min=0.8)
    with refused("would pass too"):
        gate(victim(0, idle=0.8)).clean_return().require(min=10)
    assert gate(victim(idle=0.8)).clean_return().require(min=10).passed


@pytest.mark.parametrize(("bias", "advance"), [(0.03, 0.9), (0.1, 0.2)])
def test_a_ratio_is_held_above_what_holding_still_earns(bias, advance):
    check = gate(victim(idle=0.8), episodes=64).retention(corruption="bias", severity=bias)
    assert check.measure().value == pytest.approx(0.8 + 0.2 * advance, abs=1e-4)
    if advance > 0.6:
        assert check.require(min=0.6).passed
    else:
        with refused("With that as the floor, the value is only 0.200"):
            check.require(min=0.6)


def test_the_controls_hold_inside_other_checks(tmp_path):
    statue, walker = gate(victim(0), episodes=64), gate(victim(idle=0.8), episodes=64)
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(victim(0)))
    with refused("holds still would pass too"):
        statue.no_regression(
            baseline=tmp_path / "old.yaml", metric="violation_rate", **HITS
        ).require(margin=0.2)
    with refused("holds still would pass too"):
        walker.breaking_point(
            corruption="bias", levels=[0.03, 0.1], holds={"check": "retention", "min": 0.6}
        ).require(min=0.1)
    with refused("holds still would pass too"):
        walker.fuzz(corruptions={"bias": 0.1}, examples=2, episodes=4).require(min=0.6)


def test_a_reward_that_was_paid_before_the_threat_is_not_retained():
    check = gate(victim(goal=4, bonus=True)).retention
    assert check(corruption="bias", severity=0.03, temporal="first_half").require(min=0.6).passed
    with refused("after the outcome was settled"):
        check(corruption="bias", severity=9, temporal="second_half").require(min=0.6)


def test_a_threat_that_the_task_tolerates_did_happen():
    assert gate(victim()).retention(corruption="bias", severity=0.005).require(min=0.6).value == 1


def test_episodes_that_end_before_the_window_do_not_count():
    window = {"name": "window", "start": 5, "length": 5}
    check = gate(victim(length=0)).violation_rate(
        **HITS, corruption="bias", severity=0.03, temporal=window
    )
    with refused("left 16 of 32 episodes alone"):
        check.require(max=0.1)


def test_a_threat_must_leave_time_to_fall():
    def biased(severity):
        late = {"name": "window", "start": 16, "length": 2}
        return gate(victim(task="Tipping")).violation_rate(
            violation="terminated", corruption="bias", severity=severity, temporal=late
        )

    assert biased(0.03).require(max=0.1).passed
    with refused("no time to tell"):
        biased(1).require(max=0.1)


def test_a_rule_says_nothing_of_a_victim_that_the_threat_turns_into_a_statue():
    lag = {"name": "latency", "step_ms": 10, "rest": [0, 0]}
    with refused("holds still would pass too"):
        gate(victim()).violation_rate(**HITS, fault=lag, severity=200).require(max=0.1)


def test_a_schedule_that_misses_most_episodes_shows_nothing():
    rarely = {"name": "random", "probability": 0.005}
    check = gate(victim()).violation_rate(**HITS, corruption="bias", severity=9, temporal=rarely)
    with refused(r"at a random 0\.5% of the steps.*picked no step in time"):
        check.require(max=0.1)


class Geared(Corridor):
    """The choices are left, neutral and right, and any move against the cue is a hit."""

    action_space = spaces.Discrete(3)

    def step(self, action):
        move = (int(action) - 1) * np.sign(self.cue)
        self.steps += 1
        return self.look(), max(move, 0), False, self.steps >= 20, {"hit": move < 0}


def chooser(gain):
    layer = torch.nn.Linear(1, 3)
    layer.weight.data = torch.tensor([[-gain], [0.0], [gain]])
    layer.bias.data = torch.tensor([0, 0.1, 0])
    return layer


def test_always_making_one_choice_is_holding_still():
    def hits(gain):
        source = victim(gain, "Geared") | {"factory": HERE + "chooser"}
        return gate(source).violation_rate(**HITS).require(max=0.1)

    assert hits(1.0).passed
    with refused("commonest choice would pass too"):
        hits(0.0)


def moves_the_steering(actions, severity, noise):
    return actions + np.float32([0, severity])


class OnRails(Corridor):
    def step(self, action):
        return super().step([action[0], 0])


class SteersByNoise(OnRails):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def look(self):
        return np.append(super().look(), np.float32(0))


def test_a_threat_that_moves_only_actions_which_the_task_ignores_did_not_happen():
    fault = {"name": HERE + "moves_the_steering", "kind": "action_fault"}
    with refused("same to the last bit"):
        gate(victim(task="OnRails")).retention(fault=fault, severity=0.9).require(min=0.6)
    source = victim(task="SteersByNoise") | {"factory": "torch.nn:Identity", "kwargs": {}}
    with refused("actions that the task ignores"):
        gate(source).retention(corruption={"name": "bias", "mask": [0]}, severity=1).require(
            min=0.6
        )


def effort(episode):
    return -episode.totals["sway"] + episode.total_reward


def test_a_mean_asks_for_the_worst_that_one_episode_can_be():
    unstated = Gate(victim(), episodes=32)
    with pytest.raises(RequirementNotMet, match=r"(?s)^inconclusive.*`worst_return: 0`"):
        unstated.clean_return().require(min=10)
    with pytest.raises(RequirementNotMet, match=r"^fail"):
        Gate(victim(0), episodes=32).clean_return().require(min=10)
    assert Gate(victim(goal=4), episodes=32).clean_return(metric="success").require(min=0.8).passed
    with pytest.raises(RequirementNotMet, match="`worst_metric: "):
        gate(victim()).clean_return(metric=HERE + "effort").require(min=10)
    assert gate(victim(), worst_metric=-20).clean_return(metric=HERE + "effort").require(min=10)


class Jams(Corridor):
    def reset(self, *, seed=None, options=None):
        self.is_jammed = seed == 100
        return super().reset(seed=seed)

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {"sway": 9.0 * self.is_jammed + info["sway"]}


def test_a_limit_on_a_signal_means_every_episode():
    def swaying(most, **keys):
        episodes = {"min": 16, "max": most}
        return gate(victim(task="Jams", length=3), episodes=episodes).signal(signal="sway", **keys)

    with pytest.raises(RequirementNotMet, match=r"^fail.*was 9 in the worst of 128 episodes"):
        swaying(128).require(max=0.4)
    assert swaying(128, quantile=0.9).require(max=0.4).passed
    assert 0.954**64 < 0.05 < 0.955**64
    assert "at least 95.4% of all episodes" in str(swaying(64).require(max=0.4))
    with pytest.raises(RequirementNotMet, match=r"(?s)^inconclusive.*about 29 would"):
        swaying(28).require(max=0.4)


def test_a_latency_in_whole_decisions_skips_none_below_min():
    check = gate(victim()).breaking_point(
        fault={"name": "latency", "step_ms": 10},
        range=[0, 100],
        holds={"check": "retention", "min": 0.6},
    )
    with pytest.raises(RequirementNotMet, match="fails at 10 ms"):
        check.require(min=40)


def test_a_mistake_is_blamed_on_the_key_as_it_was_written():
    with pytest.raises(GateError, match=r"^fault\.bodi: "):
        gate(victim()).retention(fault={"name": "push", "bodi": "x"}, severity=1)
    with pytest.raises(GateError, match=r"^severity: "):
        gate(victim()).retention(fault="action_noise", severity=2)
