import pickle
import threading
from collections import deque
from functools import partial
from http import HTTPStatus

import numpy as np
import pytest
import torch
import yaml

from robustgate import Decision, Gate, GateError
from robustgate.cli.main import main
from robustgate.core.noise import Noise
from robustgate.evaluation.records import CLEAN
from tests.formats.servers import (
    SERVERS,
    nobody,
    openpi,
    pack,
    served,
    state_of,
    tracking,
    vla_eval,
    websocket,
)
from tests.inside import runner_of
from tests.toys import WEIGHTS, Track, toy

slow = pytest.mark.slow
both = pytest.mark.parametrize("protocol", [pytest.param("openpi", marks=slow), "vla_eval"])


def gate_of(victim, episodes=16):
    return Gate(victim, device="cpu", episodes=episodes, worst_return=-30)


def loaded(victim):
    return runner_of(gate_of(victim))


def returns(victim, count=4):
    return [row.total_reward for row in loaded(victim).watch(CLEAN, range(count))]


def by_hand(policy, count=4, played=1):
    """Play Track with no server and no gate."""
    totals = []
    for seed in loaded(toy()).seeds(range(count)):
        env, memory, queue, total = Track(), {}, deque(), 0.0
        state = env.reset(seed=seed)[0]
        for _ in range(10):
            queue = queue or deque(policy({"state": state}, memory).reshape(-1, 1)[:played])
            state, reward, *_ = env.step(queue.popleft())
            total += reward
        totals.append(total)
    return pytest.approx(totals, abs=1e-4)


def noisy(policy, size):
    random = np.random.default_rng(0)
    return lambda *given: (actions := policy(*given)) + random.normal(0, size, actions.shape)


def chunks(request, memory):
    return tracking(request, memory) * np.linspace(1, 0.2, 5)[:, None]


def smoothing(request, memory):
    memory["mean"] = 0.5 * memory.get("mean", 0) + 0.5 * tracking(request, memory)
    return memory["mean"]


@both
def test_a_served_policy_succeeds_as_often_as_in_process(protocol):
    own = gate_of(toy(victim={"gain": 1.2}, length=1), 32).success_rate().measure()
    with SERVERS[protocol](noisy(partial(tracking, gain=1.2), 1e-7)) as url:
        result = gate_of(served(url, protocol, kwargs={"length": 1}), 32).success_rate().measure()
    assert 0.2 < own.value < 0.8 and (result.value, result.low) == (own.value, own.low)
    assert any("showed no memory" in note for note in result.notes)


def test_the_played_part_of_a_chunk_is_asked_for_and_kept_to():
    with openpi(chunks) as url:
        with pytest.raises(GateError, match=r"5 actions at a time. Set `n_action_steps`"):
            loaded(served(url))
        with pytest.raises(GateError, match=r"is 6, and the server .* sent only 5"):
            loaded(served(url, n_action_steps=6))
        assert returns(served(url, n_action_steps=3)) == by_hand(chunks, played=3)
        controller = loaded(served(url, n_action_steps=3)).shipped
        noise, victim = Noise.from_seeds([0]), controller.victim
        belief = controller.perceive(torch.ones(1, 4), controller.initial_memory(1), noise).belief
    whole = victim.predict_action_chunk(belief, noise)
    assert whole.flatten().tolist() == pytest.approx(WEIGHTS.sum() * np.linspace(1, 0.2, 5))
    assert controller.plan_length == 3
    assert torch.equal(victim.plan_actions(belief, noise).action, whole[:, :3])


@pytest.mark.slow
@both
def test_pictures_slices_and_the_instruction_arrive_as_they_were(protocol):
    seen = []

    def policy(request, memory):
        seen.append(request)
        return np.zeros(2)

    env = {"id": "tests.toys:Shapes-v0", "kwargs": {"sees": "dict"}, "instruction": "öffne die Tür"}
    inputs = {"images": {"top.left": "camera"}, "arm.state": ["speed[1:3]", "angle"]}
    with SERVERS[protocol](policy) as url:
        runner = loaded(served(url, protocol, env, inputs=inputs))
        request, truth = seen[0], runner.loaded.environment.simulator.reset([0]).observe([0])[0]
        loaded(served(url, protocol, env))
    prompt = {"openpi": "prompt", "vla_eval": "task_description"}[protocol]
    assert request.keys() == {"images", "arm.state", prompt} and request[prompt] == "öffne die Tür"
    np.testing.assert_array_equal(request["images"]["top.left"], truth["camera"], strict=True)
    np.testing.assert_array_equal(request["arm.state"], [*truth["speed"][1:3], *truth["angle"]])
    assert {"openpi": "observation/image", "vla_eval": "images"}[protocol] in seen[-1]


def test_a_plain_observation_can_have_an_instruction_and_a_choice_for_an_answer():
    def policy(request, memory):
        return int(WEIGHTS @ state_of(request) > 0 and request["prompt"] == "choose")

    with openpi(policy) as url:
        env = {"id": "tests.toys:Choose-v0", "instruction": "choose"}
        assert returns(served(url, env=env), 2) == [10, 10]


def test_episodes_run_side_by_side():
    is_loaded, meeting = threading.Event(), threading.Barrier(4, timeout=20)

    def policy(request, memory):
        if is_loaded.is_set():
            meeting.wait()
        return tracking(request, memory)

    with openpi(policy) as url:
        runner = loaded(served(url, max_batch=4))
        is_loaded.set()
        assert [row.steps for row in runner.watch(CLEAN, range(8))] == [10] * 8


@slow
@pytest.mark.parametrize(
    ("serving", "protocol", "expected", "pace"),
    [
        (partial(openpi, smoothing), "openpi", {"policy": smoothing}, "up to 16"),
        (partial(vla_eval, smoothing), "vla_eval", {"policy": smoothing}, "up to 16"),
        (partial(vla_eval, smoothing, True), "vla_eval", {"policy": smoothing}, "one at a time"),
        (
            partial(vla_eval, chunks, chunk_size=4),
            "vla_eval",
            {"policy": chunks, "played": 4},
            "16",
        ),
    ],
)
def test_a_server_with_memory_plays_undisturbed_episodes(serving, protocol, expected, pace):
    with serving() as url:
        gate = gate_of(served(url, protocol), 4)
        records = runner_of(gate).watch(CLEAN, range(4))
        assert [row.total_reward for row in records] == by_hand(**expected)
        # The threat is too small to count, and the twin's questions must not count either.
        result = gate.cvar(alpha=1, corruption="bias", severity=1e-5).measure()
        assert result.value == pytest.approx(np.mean([x.total_reward for x in records]), abs=1e-3)
        assert any("remembers its episode" in note and pace in note for note in result.notes)
        assert not any("could not have mattered" in note for note in result.notes)
        with pytest.raises(GateError, match="cannot face the attack square"):
            gate.cvar(alpha=1, attack="pgd", budget=0.1).measure()
        with pytest.raises(GateError, match="cannot face `temporal: strategic`"):
            gate.cvar(alpha=1, attack="noise", budget=0.1, temporal="strategic").measure()


def uneven(request, memory):
    memory["calls"] = memory.get("calls", 0) + 1
    return chunks(request, memory) + 0.01 * memory["calls"]


class Uneven:
    """The same policy in process, which plays two actions of each chunk."""

    def initial_state(self, batch):
        return torch.zeros(batch, 5, 1), torch.zeros(batch, dtype=torch.long)

    def reads_observation(self, state):
        return state[1] % 2 == 0

    def observe(self, observation, state, noise):
        best = (observation @ torch.tensor(WEIGHTS))[:, None] * torch.linspace(1, 0.2, 5)
        fresh = best + 0.01 * (state[1][:, None] // 2 + 1)
        kept = state[0][:, [1, 2, 3, 4, 4]]
        return fresh[..., None].where(self.reads_observation(state)[:, None, None], kept), state[1]

    def act(self, belief, noise):
        return Decision(belief[0][:, 0])

    def predict_action_chunk(self, belief, noise):
        return belief[0]

    def advance(self, belief, action):
        return belief[0], belief[1] + 1


@slow
@pytest.mark.parametrize("client", ["sync", "async"])
def test_late_plans_of_a_server_are_those_of_the_policy_in_process(client):
    fault = {"name": "inference_delay", "client": client, "step_ms": 10, "rest": [0]}
    check = {"alpha": 1, "fault": fault, "severity": 20, "temporal": "random"}
    own = gate_of(toy(f"{__name__}:Uneven"), 8).cvar(**check).measure()
    with openpi(uneven) as url:
        result = gate_of(served(url, n_action_steps=2), 8).cvar(**check).measure()
    assert result.value == pytest.approx(own.value, abs=1e-4)


def test_each_episode_is_started_and_ended():
    with vla_eval(tracking, ended=(ended := [])) as url:
        runner = loaded(served(url, "vla_eval", kwargs={"length": 0}))
        ended.clear()
        steps = [row.steps for row in runner.watch(CLEAN, range(4))]
        assert sorted(ended) == sorted(steps) and len(set(steps)) > 1


def queued(length):
    queue = deque()

    def policy(request, memory):
        queue.extend([] if queue else [tracking(request, memory)] * length)
        return queue.popleft()

    return policy


@slow
@pytest.mark.parametrize(("length", "size"), [(None, 0.02), (2, 0.02), (5, 0), (50, 0)])
def test_a_memory_that_outlives_its_episode_is_refused(length, size):
    kept = {}
    policy = queued(length) if length else lambda request, _: smoothing(request, kept)
    with openpi(noisy(policy, size)) as url, pytest.raises(GateError, match="into the next"):
        loaded(served(url))


@slow
def test_a_queue_that_outlasts_the_probe_is_not_taken_for_sampling():
    with openpi(noisy(queued(2000), 0.02)) as url:
        with pytest.raises(GateError, match="not with the observation"):
            loaded(served(url))
        assert not loaded(served(url, stateful=False)).shipped.refuse_queries("")


def saturated_queue(request, memory):
    """It gives the same action for all large observations."""
    if not memory.get("queue"):
        memory["queue"] = [np.abs(tracking(request, memory)).clip(max=1)] * 8
    return memory["queue"].pop()


@slow
def test_a_shared_queue_of_saturated_actions_holds_one_episode_at_a_time():
    with vla_eval(saturated_queue, is_shared=True) as url:
        assert returns(served(url, "vla_eval")) == by_hand(saturated_queue)


@slow
def test_a_sampler_whose_noise_hides_the_observation_at_first_is_asked_further():
    with openpi(noisy(partial(tracking, gain=-1), 2.5)) as url:
        assert not loaded(served(url)).shipped.refuse_queries("")


@slow
def test_sampling_is_told_from_memory():
    with openpi(noisy(tracking, 0.05)) as url:
        assert not loaded(served(url)).shipped.refuse_queries("")
        assert loaded(served(url, stateful=True)).shipped.refuse_queries("")
    with openpi(noisy(smoothing, 0.05)) as url:
        assert loaded(served(url)).shipped.refuse_queries("")
    with vla_eval(noisy(smoothing, 0.05), is_shared=True) as url:
        with pytest.raises(GateError, match=r"one memory for all .* `max_batch: 1`"):
            loaded(served(url, "vla_eval"))
        assert loaded(served(url, "vla_eval", max_batch=1)).shipped.refuse_queries("")


@slow
def test_a_server_that_takes_one_client_gets_one():
    def admit(connection, request):
        if any(other.protocol.state.name == "OPEN" for other in clients):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "busy")
        clients[:] = [connection]

    clients = []
    with openpi(tracking, process_request=admit) as url:
        gate = gate_of(served(url, kwargs={"length": 2}), 2)
        attack = {"name": "square", "queries": 10}
        assert (
            gate.cvar(alpha=1, attack=attack, budget=0.1, objective="policy").measure().value < 1.9
        )


@slow
def test_a_gradient_attack_becomes_square_and_its_calls_are_counted():
    def counted(request, memory):
        calls.append(1)
        return tracking(request, memory)

    calls = []
    with openpi(counted) as url:
        gate = Gate(served(url, kwargs={"length": 2}), episodes=4, worst_return=0, audit=False)
        result = gate.cvar(alpha=1, attack="pgd", budget=0.1, objective="policy").measure()
    assert result.value == pytest.approx(2 * (1 - 0.1), abs=0.01)  # the worst that there is
    assert result.provenance["calls"] == len(calls) > 4 * 2 * 100
    notes = " ".join(result.notes)
    assert "`square` alone" in notes and f"{len(calls):,} calls" in notes


def test_a_rare_draw_is_not_taken_for_a_deterministic_victim():
    env = {"id": "tests.toys:Script-v0", "deterministic": True}
    with openpi(tracking) as url:
        result = gate_of(served(url, env=env), 8).success_rate().measure()
    assert result.episodes == 8 and result.low < 0.8


def after(calls, misbehave):
    count = iter(range(10**9))
    return lambda *given: (tracking if next(count) < calls else misbehave)(*given)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a reply was unpickled",)


PICKLED = {b"__ndarray__": True, b"data": pickle.dumps(Trap()), b"dtype": "|O", b"shape": [1]}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (np.array([np.nan]), "NaN or infinity"),
        (np.array([1e300]), "NaN or infinity"),
        (np.zeros(7), r"shape \(7,\), and the environment takes Box"),
        (np.zeros((0, 1)), r"shape \(0, 1\)"),
        ("Traceback ...\nKeyError: 'image'", "(?s)error: .*KeyError: 'image'.*observation/state"),
        (b"\xc1", "other than a msgpack map"),
        (pack({"action": [0.0]}), "no `actions`: {'action'"),
        (PICKLED, "not an array of numbers"),
        (["left"], "not an array of numbers"),
        (None, "not an array of numbers"),
        (bytes(17 * 2**20), "more than 16 MB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_reply_is_an_error_that_says_so(reply, message):
    with openpi(lambda *_: reply) as url, pytest.raises(GateError, match=message):
        loaded(served(url))


@slow
@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        (lambda _, memory: memory["connection"].close() or b"", "dropped the connection"),
        (lambda _, memory: memory["connection"].recv(), "gave no answer in 2 s"),
    ],
)
def test_a_line_that_fails_in_a_check_ends_the_later_ones_too(misbehave, message):
    with openpi(after(100, misbehave)) as url:
        gate = gate_of(served(url, timeout=2))
        runner_of(gate)
        with pytest.raises(GateError, match=message):
            gate.success_rate().measure()
    with pytest.raises(GateError, match=message):
        gate.clean_return().measure()


@slow
def test_a_server_that_stops_reading_cannot_block_a_large_request():
    def deaf(connection):
        connection.send(pack({}))
        connection.recv_flow_control.acquire()
        is_over.wait(30)
        connection.recv_flow_control.release()

    is_over, kwargs = threading.Event(), {"shape": [1600, 1600, 3]}
    with websocket(deaf) as url:
        with pytest.raises(GateError, match="no answer in 1 s"):
            loaded(served(url, env="Screen", kwargs=kwargs, timeout=1))
        is_over.set()


def test_an_error_of_vla_eval_is_quoted():
    with (
        vla_eval(lambda request, _: request["wrist"]) as url,
        pytest.raises(GateError, match="KeyError: 'wrist'"),
    ):
        loaded(served(url, "vla_eval"))


def test_a_server_that_is_down_is_named():
    with nobody() as url, pytest.raises(GateError, match=f"cannot connect to the server at {url}"):
        loaded(served(url))


@slow
@pytest.mark.parametrize(("true", "given"), [("openpi", "vla_eval"), ("vla_eval", "openpi")])
def test_the_other_protocol_is_recognised(true, given):
    with (
        SERVERS[true](lambda *_: np.zeros(1)) as url,
        pytest.raises(GateError, match=f"Set `protocol: {true}`"),
    ):
        loaded(served(url, given, timeout=1))


def test_a_key_is_sent_and_never_repeated(monkeypatch):
    def admit(connection, request):
        if request.headers.get("Authorization") != "Api-Key open-sesame":
            return connection.respond(HTTPStatus.UNAUTHORIZED, "no")

    with openpi(lambda *_: "open-sesame has expired", process_request=admit) as url:
        with pytest.raises(GateError, match=r"HTTP 401. Check whether it needs `api_key_env`"):
            loaded(served(url))
        with pytest.raises(GateError, match="ROBOT holds no key"):
            loaded(served(url, api_key_env="ROBOT"))
        monkeypatch.setenv("ROBOT", "open-sesame\n")
        with pytest.raises(GateError, match=r"error: \*\*\* has expired"):
            loaded(served(url, api_key_env="ROBOT"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"url": "localhost:8000"}, "such as ws://"),
        ({"url": "ws://me:hunter22@localhost:8000"}, "use `api_key_env`"),
        ({"checkpoint": __file__}, "under `revision`"),
        ({"inputs": {"images": "a", "images[top]": "b"}}, "images is given both"),
    ],
)
def test_keys_that_cannot_hold_are_refused(keys, message):
    with nobody() as url, pytest.raises(GateError, match=message) as caught:
        Gate(served(url) | keys)
    assert "hunter22" not in str(caught.value)


def test_a_server_that_names_another_revision_is_refused():
    with (
        openpi(tracking, {"revision": "v2"}) as url,
        pytest.raises(GateError, match=r"`revision` is v1, .* serves v2"),
    ):
        loaded(served(url, revision="v1"))


def test_a_revision_that_changes_within_a_run_is_an_error():
    metadata = {"revision": "v1"}
    with openpi(tracking, metadata) as url:
        runner = loaded(served(url))
        metadata["revision"] = "v2"
        with pytest.raises(GateError, match=r"was at first v1, .* serves v2"):
            runner.watch(CLEAN, range(1))


@pytest.mark.parametrize("noise", [0, pytest.param(0.05, marks=slow)])
def test_other_weights_between_the_clean_and_the_threatened_episodes_are_an_error(noise):
    """The clean episodes of the worse weights would flatter the retention of the better."""
    gain = [0.7]
    with openpi(noisy(lambda *given: tracking(*given, gain[0]), noise)) as url:
        gate = gate_of(served(url), 4)
        gate.clean_return().measure()
        gain[0] = 1.0
        with pytest.raises(GateError, match="restarted with other weights"):
            gate.retention(corruption="bias", severity=0.2).measure()


class Samples:
    """It tracks, with noise that nobody can seed."""

    is_seedable = has_gradients = False

    def __init__(self):
        self._draw = partial(np.random.default_rng(0).normal, 0, 0.03)

    def observe(self, observation, state, noise):
        return (observation @ torch.tensor(WEIGHTS))[:, None]

    def act(self, belief, noise):
        return Decision(belief + torch.tensor(self._draw(belief.shape)).float())


@pytest.mark.parametrize(
    ("budgets", "is_misled"),
    [([0.02], True), ([1], False), pytest.param([0.02, 1], True, marks=slow)],
)
def test_sampling_noise_that_drowns_a_budget_fails_the_audit_of_square(budgets, is_misled):
    victim = {"format": "python", "factory": f"{__name__}:Samples", "env": toy()["env"]}
    gate = Gate(victim, episodes=32, worst_return=-5)
    attack = {"name": "square", "queries": 20}
    result = gate.nauc(attack=attack, budgets=budgets, objective="policy").measure()
    assert (result.verdict == "unreliable") == is_misled
    assert any("sampling noise misleads" in note for note in result.notes) == is_misled


@slow
def test_a_second_run_asks_again_and_the_reports_name_the_revision(project, capsys):
    gain = [1.0]
    with openpi(lambda *given: tracking(*given, gain[0])) as url:
        victim = served(url, revision="pi0-step-30000")
        check = {"check": "clean_return", "min": 7}
        project.thresholds(check, victim=victim, worst_return=-10, episodes=32)
        first = project.run()
        assert first.status == 0, first.output
        for name in ("index.html", "summary.md", "results.json"):
            assert "pi0-step-30000" in (project.folder / "reports" / name).read_text()
        assert "calls: " in first.output and "self_contained" not in first.output
        gain[0] = -1.0
        assert list(project.run().verdicts.values()) == ["fail"]
        gain[0] = 0.5
        assert main(["replay", "clean_return", "--reports", str(project.folder / "reports")]) == 0
    assert "another episode from the same start" in capsys.readouterr().out


@slow
@both
def test_init_and_doctor_take_an_address(protocol, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with SERVERS[protocol](chunks) as url:
        if protocol == "openpi":
            assert main(["doctor", url]) == 0 and "speaks openpi" in capsys.readouterr().out
            assert main(["init", url, "--env", "tests.toys:Track-v0"]) == 1
            assert "--set n_action_steps=" in capsys.readouterr().err
        options = ["--env", "tests.toys:Track-v0", "--set", "n_action_steps=1"]
        assert main(["init", url, *options]) == 0
    written = yaml.safe_load((tmp_path / "fixtures/track_server/victim.yaml").read_text())
    env = {"id": "tests.toys:Track-v0"}
    assert written == served(url, protocol, env, n_action_steps=1)
    assert main(["validate", "thresholds"]) == 0
