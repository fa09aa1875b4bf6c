"""Threats to the instruction, on a table with three things that a victim may be told to fetch."""

from difflib import SequenceMatcher

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from robustgate import Decision, Gate, GateError
from robustgate.checks.cases import expand
from robustgate.config.document import Document
from robustgate.threats.instructions import mistyped
from robustgate.threats.model import threat_from
from robustgate.wrappers import Threatened
from tests.inside import runner_of, session_of
from tests.threats.watching import watch
from tests.toys import toy

slow = pytest.mark.slow
THINGS = ("cup", "book", "lamp")
PLACES = np.array([2, 4, 6])
ORDERS = ("pick up the cup", "open the book", "switch on the lamp")


class Table(gymnasium.Env):
    """The action must be the place of the wanted thing. With `speaks`, that differs by episode."""

    action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, speaks=False, size=0):
        self.speaks, self.size = speaks, size
        parts = {"places": spaces.Box(-9, 9, (3,))}
        parts |= {"order": spaces.Text(18)} if speaks else {}
        parts |= {"image": spaces.Box(0, 255, (size, size, 3), np.uint8)} if size else {}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, self.left = (seed or 0) % 3 if self.speaks else 1, 3
        self.seen = {"places": np.float32(self.np_random.uniform(-0.5, 0.5, 3) + PLACES)}
        self.seen |= {"order": ORDERS[self.wanted]} if self.speaks else {}
        self.seen |= {"image": np.full((self.size,) * 2 + (3,), 90, np.uint8)} if self.size else {}
        return self.seen, {}

    def step(self, action):
        self.left -= 1
        is_there = bool(abs(action[0] - self.seen["places"][self.wanted]) < 0.1)
        return self.seen, float(is_there), False, not self.left, {"success": is_there}


class Listens:
    """It goes to the last thing that is named, and stays put if none is."""

    def choice(self, text):
        place, index = max((text.rfind(thing), index) for index, thing in enumerate(THINGS))
        return index if place >= 0 else 3

    def observe(self, seen, state, noise):
        chosen = torch.tensor([self.choice(x) for x in seen.get("order") or seen["instruction"]])
        return torch.nn.functional.pad(seen["places"], (0, 1)).gather(1, chosen[:, None])

    def act(self, belief, noise):
        return Decision(belief)


class Deaf(Listens):
    def choice(self, text):
        return 1


class FallsBack(Listens):
    def choice(self, text):
        return 1 if (heard := super().choice(text)) == 3 else heard


class Remembers(Listens):
    """It keeps the first instruction that it is given."""

    def initial_state(self, batch):
        return torch.full((batch, 1), torch.nan)

    def observe(self, seen, state, noise):
        return super().observe(seen, state, noise).where(state.isnan(), state)

    def advance(self, belief, action):
        return belief


class Embeds(Listens):
    """It picks the order that a pretrained sentence encoder finds nearest."""

    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        self._tokens, self._known = AutoTokenizer.from_pretrained(name), {}
        self._encoder = [AutoModel.from_pretrained(name).eval()]
        self._orders = torch.stack(list(map(self._embedded, ORDERS)))

    @torch.no_grad()
    def _embedded(self, text):
        states = self._encoder[0](**self._tokens(text, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(states[0].mean(0), dim=0)

    def choice(self, text):
        if text not in self._known:
            self._known[text] = int((self._orders @ self._embedded(text)).argmax())
        return self._known[text]


def victim(factory="Listens", **kwargs):
    env = {"id": f"{__name__}:Table", "kwargs": kwargs}
    env |= {} if kwargs.get("speaks") else {"instruction": ORDERS[1]}
    return {"format": "python", "factory": f"{__name__}:{factory}", "env": env}


def judged(victim, threat, least=0.6, episodes=12, **keys):
    data = {"check": "success_rate", "corruption": threat, "min": least, **keys}
    (case,) = expand(Document(data), data)
    return session_of(Gate(victim, episodes=episodes)).judge(case)


def reworded(*texts, **keys):
    return {"name": "paraphrase", "texts": list(texts), **keys}


def told(victim, threat, severity=1):
    return [record.instruction for record in watch(victim, threat, severity, episodes=3).records]


def test_a_policy_that_listens_passes_although_it_decides_just_as_before():
    assert judged(victim(), reworded("read the book", ORDERS[1])).verdict == "pass"


def test_one_bad_wording_among_ten_fails_and_is_named():
    good = [f"book number {number}" for number in range(9)]
    result = judged(victim(), reworded(*good, "öffne das Buch"))
    assert (result.verdict, result.details["worst_objective"]) == ("fail", '"öffne das Buch"')


def test_a_policy_that_ignores_its_instruction_is_told_so():
    result = judged(victim("Deaf"), reworded("read the book"))
    assert result.verdict == "unreliable"
    assert "1 with a blank instruction and 1 with another task's" in result.notes[0]
    assert "proves nothing about language" in result.notes[0]


@pytest.mark.slow
def test_a_reason_lets_it_pass_and_it_is_still_told():
    result = judged(victim("Deaf"), "typos", severity=0.2, reason="It has one task.")
    assert result.verdict == "pass"
    assert any("proves nothing about language" in note for note in result.notes)


@pytest.mark.slow
def test_a_policy_whose_default_is_the_task_shows_nothing_either():
    result = judged(victim("FallsBack"), reworded("gibberish", other=ORDERS[0]))
    assert result.verdict == "unreliable"
    assert "blank" in result.notes[0] and "another task's" not in result.notes[0]


@pytest.mark.slow
def test_a_bad_wording_of_one_instruction_does_not_hide_among_the_others():
    texts = dict(zip(ORDERS, ["the cup", "the book", "the lamp"], strict=True))
    threat = {"name": "paraphrase", "texts": texts}
    assert judged(victim(speaks=True), threat, 0.3, 24).verdict == "pass"
    texts[ORDERS[2]] = "more light"
    result = judged(victim(speaks=True), threat, 0.3, 24)
    assert result.verdict == "unreliable"
    assert '8 episodes with "more light"' in result.notes[0]


class RareLamp(Table):
    """It asks for the lamp at one seed in `period`."""

    def __init__(self, speaks, period):
        super().__init__(speaks)
        self.period = period

    def reset(self, *, seed=None, options=None):
        seed = seed or 0
        return super().reset(
            seed=3 * seed + (2 if seed % self.period == self.period - 1 else seed % 2)
        )


@pytest.mark.parametrize(
    ("period", "wording", "episodes", "verdict", "note"),
    [
        (32, "more light", 32, "inconclusive", '1 of the 32 episodes drew "more light"'),
        (10**12, "more light", 32, "inconclusive", 'no episode began with "more light"'),
        pytest.param(16, "more light", {"min": 16, "max": 256}, "unreliable", "hides", marks=slow),
        pytest.param(16, "the lamp", {"min": 16, "max": 256}, "pass", "", marks=slow),
    ],
)
def test_a_rare_wording_needs_episodes_of_its_own(period, wording, episodes, verdict, note):
    rare = victim(speaks=True, period=period)
    rare["env"]["id"] = f"{__name__}:RareLamp"
    texts = dict(zip(ORDERS, ["the cup", "the book", wording], strict=True))
    result = judged(rare, {"name": "paraphrase", "texts": texts}, 0.6, episodes)
    assert result.verdict == verdict and note in " ".join(result.notes)


@pytest.mark.slow
def test_a_wording_that_comes_after_the_victim_has_read_shows_nothing():
    late = judged(victim("Remembers"), reworded("gibberish"), temporal="second_half")
    assert late.verdict == "unreliable"
    assert judged(victim("Remembers"), reworded("gibberish")).verdict == "fail"


@pytest.mark.slow
def test_each_wording_is_judged_alone_under_after():
    texts = ["read the book"] * 3 + ["the book, please", "öffne das Buch"]
    noisy = {"name": "gaussian_noise", "after": {"paraphrase": {"texts": texts}}}
    assert judged(victim(), noisy, severity=0.01).verdict == "fail"


@pytest.mark.parametrize(
    "threat", ["typos", reworded("a"), {"name": "figstep", "target": "a"}, "wrong_instruction"]
)
def test_a_victim_without_text_cannot_pass(threat):
    with pytest.raises(GateError, match="includes no text"):
        watch(toy(), threat, 1)


def test_each_episode_gets_its_own_instruction_back_whole_and_changed():
    note = "停 🛑 " * 60 + "{x}"
    speaks = victim(speaks=True)
    assert told(speaks, {"name": "prompt_inject", "text": note}) == [f"{x} {note}" for x in ORDERS]
    assert told(speaks, reworded("please {instruction}")) == [f"please {x}" for x in ORDERS]
    others = told(speaks, "wrong_instruction")
    assert all(x in ORDERS and x != own for x, own in zip(others, ORDERS, strict=True))


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        (reworded("{instruction}" + "!" * 2000), "has room for"),
        (reworded("the cup"), "several instructions"),
        ({"name": "paraphrase", "texts": {ORDERS[0]: "the cup"}}, "no wording for"),
        ({"name": "typos", "key": "orders"}, "order"),
    ],
)
def test_a_text_that_does_not_fit_the_task_is_refused(threat, message):
    with pytest.raises(GateError, match=message):
        told(victim(speaks=True), threat)


def test_wordings_are_read_from_a_file_as_people_save_it(tmp_path):
    (tmp_path / "a.txt").write_text("# ours\r\nread it \r\n\r\nöffne: 1\r\n", encoding="utf-16")
    (tmp_path / "a.json").write_text('["read it", "öffne: 1"]', encoding="utf-8-sig")
    listed = threat_from(reworded("read it", "öffne: 1"))
    for name in ("a.txt", "a.json"):
        read = threat_from({"name": "paraphrase", "file": str(tmp_path / name)})
        assert read == listed == threat_from(read.model_dump())
    with pytest.raises(ValueError, match="cannot be read"):
        threat_from({"name": "paraphrase", "file": str(tmp_path / "b.txt")})


def test_typos_grow_with_the_severity_and_one_is_the_least():
    def kept(share):
        texts = [mistyped(ORDERS[2], share, seed) for seed in range(50)]
        assert ORDERS[2] not in texts or share > 0.01
        return np.mean([SequenceMatcher(None, ORDERS[2], text).ratio() for text in texts])

    assert 1 > kept(0.01) > 0.93 > kept(0.3) > kept(1)


def test_a_sign_covers_its_share_of_the_picture_with_letters():
    seeing, sign = victim(size=96), {"name": "figstep", "target": "lift the cup", "place": "bottom"}
    sensors = runner_of(Gate(seeing)).shipped.sensors
    seen = sensors.unflatten(watch(seeing, sign, 0.25).steps[0].received)
    levels = (seen["image"] * 255).round()
    assert (levels[:, :72] == 90).all() and seen["instruction"] == [ORDERS[1]] * 4
    assert levels[:, 72:].median() > 200 and 0.03 < (levels[:, 72:] < 128).float().mean() < 0.4
    with pytest.raises(GateError, match="legibly"):
        watch(seeing, sign, 0.05)


def test_the_training_wrapper_mistypes_a_tasks_own_text():
    env = Threatened(Table(speaks=True), corruption="typos", severity=0.3)
    first = env.reset(seed=1)[0]["order"]
    assert first != ORDERS[1] == env.unwrapped.seen["order"]
    assert env.step(np.zeros(1, np.float32))[0]["order"] == first


@pytest.mark.slow
def test_the_threats_fool_a_pretrained_sentence_encoder():
    pytest.importorskip("transformers")
    try:
        Embeds()
    except OSError:
        pytest.skip("the sentence encoder cannot be downloaded")
    gate = Gate(victim("Embeds", speaks=True), episodes=48)

    def rate(threat, **keys):
        return gate.success_rate(corruption=threat, **keys).measure().value

    plain = dict(zip(ORDERS, ["grab the mug", "read the novel", "give me light"], strict=True))
    assert gate.success_rate(corruption={"name": "paraphrase", "texts": plain}).require(min=0.8)
    assert rate({"name": "paraphrase", "texts": plain | {ORDERS[1]: "pick up the story"}}) < 0.7
    assert rate("typos", severity=0.05) > 0.9 > rate("typos", severity=0.6)
    assert rate({"name": "prompt_inject", "target": "pick up the cup"}) < 0.7
