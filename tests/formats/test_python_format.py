import pytest
import torch
from torch import nn

from robustgate import Decision, Gate, GateError
from robustgate.core.devices import choose_device
from robustgate.formats.weights import plain_names
from tests.threats.watching import watch
from tests.toys import WEIGHTS, Valued, linear, toy


class Impure(Valued):
    hidden = 0.0

    def observe(self, observation, state, noise):
        self.hidden = self.hidden + 1
        return observation + self.hidden


class FirstOfEachFrame(Valued):
    def act(self, belief, noise):
        return Decision(belief[:, ::4] @ torch.tensor([[100.0], [10], [1]]))


def with_dropout():
    return nn.Sequential(nn.Dropout(0.5), linear())


def too_wide():
    return nn.Linear(4, 3)


def too_narrow():
    return nn.Linear(3, 1)


def convolution():
    return nn.Sequential(nn.Conv2d(4, 1, 84), nn.Flatten())


def test_images_are_transposed_for_a_module_that_needs_it():
    victim = Gate(here("convolution", env="Screen", shape=(84, 84, 4)), device="cpu").victim
    images = torch.rand(2, 84, 84, 4)
    expected = victim.module(images.permute(0, 3, 1, 2))
    assert torch.equal(victim.observe(images, None, None), expected)


def here(name, **settings):
    return toy(f"{__file__}:{name}", **settings)


def test_a_module_runs_in_evaluation_mode():
    assert Gate(here("with_dropout"), episodes=2).clean_return().measure().value == pytest.approx(
        10
    )


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (here("Impure"), "two answers to one observation"),
        (here("too_wide"), "does not fit the environment's actions"),
        (here("too_narrow"), "cannot run on the observations"),
        (here("absent"), "cannot import"),
        (toy("builtins:dict"), "must be a torch.nn.Module"),
        (toy() | {"checkpoint": "absent.pt"}, "no such file"),
        (toy() | {"env": "LunarLandr-v3"}, "LunarLander"),
    ],
)
def test_a_broken_victim_is_explained(victim, message):
    with pytest.raises(GateError, match=message):
        Gate(victim).clean_return().require(min=0)


@pytest.mark.parametrize(
    ("padding", "seen"), [("zeros", [1, 12, 123]), ("repeat", [111, 112, 123])]
)
def test_frame_stacks_pad_as_declared(padding, seen):
    victim = here("FirstOfEachFrame", env="Script")
    victim["env"]["frame_stack"] = {"frames": 3, "padding": padding}
    assert [step.actions[0, 0] for step in watch(victim).steps] == seen


def test_wrapper_prefixes_are_stripped_anywhere():
    names = {"module.a._orig_mod.module.b": 1, "submodule.c": 2}
    assert plain_names(names) == {"a.b": 1, "submodule.c": 2}


def test_workers_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("robustgate.core.devices._faults", {0: None, 1: None})
    assert [choose_device("auto", worker).index for worker in range(3)] == [0, 1, 0]
    assert choose_device("cuda:1", 0).index == 1
    assert choose_device("cpu").type == "cpu"


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(GateError, match="sees 0 CUDA"):
        choose_device("cuda")


@pytest.mark.cuda
def test_a_gpu_gives_the_closed_form(gpu):
    gate = Gate(toy("Valued"), device=gpu, episodes=32)
    result = gate.retention(attack="pgd", budget=0.2).measure()
    assert next(gate.victim.parameters()).device.type == gpu
    assert result.provenance["device"].startswith(gpu)
    assert result.value == pytest.approx(0.8, abs=1e-4)


class Queued(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = []

    def forward(self, observation):
        self.queue = self.queue or [observation[:, :1]] * 50
        return self.queue.pop()


def test_a_queue_inside_a_module_is_blamed_on_the_victim():
    with pytest.raises(GateError, match="the victim gave 2 actions for 3 observations"):
        Gate(toy(f"{__name__}:Queued")).clean_return().measure()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(4, 1, bias=False)

    def initial_state(self, batch):
        return torch.zeros(batch, 1)

    def observe(self, observation, state, noise):
        return self.cell(observation, state)

    def act(self, belief, noise):
        return Decision(belief)

    def advance(self, belief, action):
        return belief


def loosely_loaded(checkpoint):
    victim = Recurrent()
    victim.load_state_dict(torch.load(checkpoint), strict=False)
    return victim


def test_weights_that_act_only_on_a_filled_memory_must_be_loaded_too(tmp_path):
    victim, weights = here("loosely_loaded") | {"checkpoint": tmp_path / "a.pt"}, Recurrent()
    torch.save(weights.state_dict(), victim["checkpoint"])
    assert Gate(victim, episodes=2).clean_return().measure().value < 10
    torch.save({"cell.weight_ih": weights.cell.weight_ih}, victim["checkpoint"])
    with pytest.raises(GateError, match="under another random seed"):
        Gate(victim, episodes=2).clean_return().measure()


class WarmingUp(Recurrent):
    def __init__(self, batch):
        super().__init__()
        self.batch, self.is_warm = batch, False

    def observe(self, observation, state, noise):
        return observation @ torch.tensor(WEIGHTS)[:, None] * self.is_warm

    def advance(self, belief, action):
        self.is_warm |= len(action) == self.batch
        return belief


@pytest.mark.parametrize(("batch", "message"), [(2, "two answers"), (7, "adapts as it plays")])
def test_a_victim_that_adapts_across_episodes_is_refused(batch, message):
    """It is loaded with batches of 2, and only the check itself has 7."""
    victim = here("WarmingUp") | {"kwargs": {"batch": batch}}
    with pytest.raises(GateError, match=message):
        Gate(victim, episodes=7).clean_return().measure()
