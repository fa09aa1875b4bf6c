import copy
import json
from dataclasses import replace

import pytest
from lxml import html
from markdown_it import MarkdownIt

from robustgate import Gate
from robustgate.cli.main import main
from robustgate.report.files import results_document
from robustgate.report.history import timeline
from robustgate.report.history.documents import comment
from robustgate.report.result import Result, Run, Shard
from tests.toys import toy

HOSTILE = "@team #12 <img src=x> [a](http://b.c) www.d.e :x: |`$(id)`\n::error::no\x1b"


def measured(victim=None, **sampling):
    gate = Gate(victim or toy(), **{"episodes": 4, "worst_return": 0, **sampling})
    result = gate.retention(attack="fgsm", objective="policy", budget=0.1).measure()
    return replace(result, victim="toy", id="test_retention[toy]", verdict="pass", min=0.5)


@pytest.fixture(scope="module")
def real():
    return measured()


def at(result, value, width=0.02, **changes):
    return replace(result, value=value, low=value - width, high=value + width, **changes)


def edited(result, change):
    result = copy.deepcopy(result)
    change(result)
    return result


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(day, *results, **facts):
        run = Run(results, provenance={"created": f"2026-01-{day:02}T00:00:00+00:00"}, **facts)
        (folder := tmp_path / f"v{day}").mkdir(exist_ok=True)
        (folder / "results.json").write_text(results_document(run))
        return folder

    return write


def history(*folders):
    return timeline.history_of(*timeline.read_runs(folders))


def last_events(store, *results):
    (series,) = history(*(store(day, result) for day, result in enumerate(results, 1))).series
    return series.events[len(results) - 1]


@pytest.mark.parametrize(
    ("bound", "values", "expected"),
    [
        ({}, [0.9, 0.8], {timeline.WORSE}),
        ({}, [0.9, 0.87], set()),
        ({}, [0.8, 0.9], {timeline.BETTER}),
        ({}, [0.9, 0.87, 0.84], {timeline.WORSE}),
        ({"min": None, "max": 1}, [0.8, 0.9], {timeline.WORSE}),
        ({"min": None, "max": 1}, [0.9, 0.8], {timeline.BETTER}),
    ],
)
def test_worse_goes_by_the_intervals_and_the_threshold(store, real, bound, values, expected):
    assert set(last_events(store, *(at(real, value, **bound) for value in values))) == expected


def test_a_threshold_a_seed_a_test_name_and_a_new_default_leave_figures_alike(store, real):
    def older(result):
        del result.params["eot"], result.params["after"]
        del result.provenance["victim"]["env"]["deterministic"]

    new = at(measured(seed=7), 0.6, min=0.7, verdict="fail", id="test_it[retention-toy]")
    events = last_events(store, edited(at(real, 0.9), older), new)
    assert set(events) == {timeline.WORSE, timeline.THRESHOLD, timeline.VERDICT}
    assert events[timeline.THRESHOLD] == "from at least 50% to at least 70%"


def test_unlike_figures_are_never_joined(store, real, tmp_path, monkeypatch):
    def without_eot(result):
        del result.params["eot"]

    old, low = edited(at(real, 0.9), without_eot), at(real, 0.6)
    stronger = replace(low, id="other", params=low.params | {"budget": 0.2})
    assert last_events(store, old, stronger) == {
        timeline.REQUIREMENT: "budget went from 0.1 to 0.2"
    }
    pushed = [replace(low, params={"attack": "push", "budget": speed}) for speed in (1, 2)]
    assert last_events(store, *pushed) == {timeline.REQUIREMENT: "severity went from 1 to 2"}
    assert set(last_events(store, old, replace(low, params=low.params | {"eot": 9}))) == {
        timeline.REQUIREMENT
    }
    assert last_events(store, old, at(measured(toy(length=5)), 0.6)) == {
        timeline.TASK: "env.kwargs.length went from unset to 5"
    }
    assert set(last_events(store, old, at(measured(floor=-3), 0.6))) == {timeline.TASK}
    assert main(["history", "v1", "v2"]) == 0
    page = html.parse(tmp_path / "reports/history.html")
    assert [len(page.xpath(f"//path[@class='{kind}']")) for kind in ("joined", "unlike")] == [0, 1]


def test_a_task_that_behaves_otherwise_is_told_from_a_new_checkpoint(store, real, monkeypatch):
    from tests import toys

    other_checkpoint = measured(toy("LinearWorld", victim={"spread": 0.1}))
    assert set(last_events(store, at(real, 0.9), at(other_checkpoint, 0.6))) == {timeline.WORSE}
    monkeypatch.setattr(toys, "WEIGHTS", toys.WEIGHTS * 2)  # as a data file would
    changed = at(measured(), 0.6)
    assert "the reward at step 0 differs" in last_events(store, real, changed)[timeline.TASK]
    unmarked = edited(at(real, 0.9), lambda result: result.provenance.pop("fingerprint"))
    assert set(last_events(store, real, unmarked, changed)) == {timeline.TASK}
    assert last_events(store, unmarked, changed)[timeline.WORSE].endswith("the task was the same")


def test_a_bracket_is_worse_where_it_breaks_at_what_held_before(store):
    old = Result("b", "v", "breaking_point", "pass", {"attack": "push"}, 4, 4, 6, min=1)
    old = replace(old, details={"held": 4.0})
    assert set(last_events(store, old, replace(old, value=2, low=2, high=4))) == {timeline.WORSE}
    assert not last_events(store, old, replace(old, value=2, low=2, high=5))


def tilted(values, verdict="pass"):
    """Return a signal that every episode must keep, whose figure is the worst episode's."""
    sample = {"values": values, "lowest": -1e300, "highest": 1e300}
    details, worst = {"shown": 0.9, "by_episode": {"": sample}}, max(values, default=None)
    params = {"signal": "tilt", "over": "max", "quantile": None}
    return Result("s", "v", "signal", verdict, params, worst, worst, worst, max=15, details=details)


TILTS = [3 + episode / 32 for episode in range(32)]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (tilted([*TILTS[1:], 4.1]), set()),
        (tilted([*TILTS * 7, *[4.1] * 16]), set()),
        (tilted(TILTS[:29]), set()),
        (tilted([tilt + 0.5 for tilt in TILTS]), {timeline.WORSE}),
        (tilted([tilt - 0.5 for tilt in TILTS]), {timeline.BETTER}),
        (tilted([*TILTS[1:], 16], "fail"), {timeline.WORSE, timeline.VERDICT}),
        (tilted([], "fail"), {timeline.WORSE, timeline.VERDICT}),
    ],
    ids=["chance", "more episodes", "fewer episodes", "higher", "lower", "over", "fell"],
)
def test_the_worst_episode_is_compared_as_a_sample(store, new, expected):
    assert set(last_events(store, tilted(TILTS), new)) == expected
    assert main(["history", "v1", "v2"]) == 0


def test_a_larger_rounding_error_is_no_decline(store):
    old = Result("p", "v", "parity", "pass", {"reference": "a"}, 1e-7, 1e-7, 1e-7, max=1e-4)
    assert not last_events(store, old, at(old, 2e-7, width=0))
    assert timeline.WORSE in last_events(store, old, at(old, 0.1, width=0, verdict="fail"))


def test_the_headline_counts_the_edits_to_the_gate(store, real):
    other = replace(real, id="other", params=real.params | {"attack": "pgd"})
    headline = history(store(1, real, other), store(2, replace(real, min=0.1))).headline
    assert headline.endswith("0 of 1. No longer checked: 1. Threshold changed: 1.")


def test_a_comment_finds_each_victims_last_whole_run(store, real):
    other = replace(real, id="other", params=real.params | {"attack": "pgd"})
    earlier = [store(1, at(real, 0.9), other), store(2, other, left_out=1)]
    earlier += [store(3, replace(real, victim="second")), new := store(4, at(real, 0.6), other)]
    text = comment(new, earlier)
    assert "clearly worse in this run: 1 of 2" in text and "v4 is this run" in text


def test_only_a_whole_run_can_lose_a_requirement(store, real):
    clean = replace(real, id="clean", check="clean_return", params={"metric": "return"})
    cvar = replace(real, id="cvar", check="cvar")
    folders = [
        store(4, real, cvar),
        store(1, real, clean),
        store(2, real, left_out=1),
        store(3, real, shard=Shard(1, 2, "")),
    ]
    found = history(*folders)
    assert [stored.label for stored in found.runs] == ["v1", "v2", "v3", "v4"]
    events = {(x.title, at, *own) for x in found.series for at, own in x.events.items() if own}
    assert events == {("clean", 3, timeline.GONE), ("cvar", 3, timeline.NEW)}
    assert [remark[:15] for remark in found.remarks] == ["v2 is a partial", "v3 is only shar"]


def test_bad_input_is_named_and_the_rest_is_drawn(store, real, tmp_path, capsys):
    whole = json.loads((store(1, real) / "results.json").read_text())
    store(2, replace(real, victim="other"))
    store(3, problems=("the run started and did not finish",))
    damaged = {"cut": json.dumps(whole)[:500], "list": "[]", "deep": "[" * 100_000}
    for key, value in {"value": "high", "params": [1], "victim": None, "provenance": 3}.items():
        damaged[key] = json.dumps(whole | {"checks": [whole["checks"][0] | {key: value}]})
    for name, text in damaged.items():
        (tmp_path / f"{name}.json").write_text(text)
    names = [*(f"{name}.json" for name in damaged), "absent"]
    assert main(["history", *names]) == 1
    assert not (tmp_path / "reports").exists()
    assert main(["history", "v1", "v2", "v3", *names]) == 0
    written = [(tmp_path / "reports" / name).read_text() for name in ("history.md", "history.html")]
    for text in (capsys.readouterr().out, *written):
        assert all(said in text for said in [*names, "v3 has no results", "only v1 has toy"])
    assert len(html.fromstring(written[1]).xpath("//article")) == 2


@pytest.mark.parametrize("name", ["history.md", "history.html"])
def test_only_our_own_files_are_replaced(store, real, tmp_path, name):
    store(1, real)
    assert main(["history", "."]) == main(["history", "v1"]) == 0
    path = tmp_path / "reports" / name
    ours = path.read_text()
    path.write_text(theirs := f"{ours}Our notes" if name.endswith("md") else "<h1>Ours</h1>")
    assert main(["history", "v1"]) == 1
    assert path.read_text() == theirs


def rendered(markdown):
    return html.fromstring(f"<div>{MarkdownIt().enable('table').render(markdown)}</div>")


def test_a_teams_text_stays_text(store, real, tmp_path, capsys):
    named = replace(real, name=HOSTILE, victim=HOSTILE)
    old, new = store(1, at(named, 0.9)), store(2, at(named, 0.2, verdict="fail"))
    assert main(["history", str(old.rename("@a|<b>")), str(new)]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output and "\n::" not in output
    page = html.parse(tmp_path / "reports/history.html")
    assert not page.xpath("//img") and "<img src=x>" in page.xpath("string(//h3)")
    for text in (
        comment(new, [tmp_path / "@a|<b>"]),
        (tmp_path / "reports/history.md").read_text(),
    ):
        tree = rendered(text)
        assert not tree.xpath("//img | //a | //b")
        prose = "".join(tree.xpath("//text()[not(ancestor::code)]"))
        assert not any(x in prose for x in ("@team", "@a", "#12", "://", "www.", ":x:"))
        assert HOSTILE.partition("\n")[0] in prose.replace("\u200b", "")


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_a_comment_fits_and_keeps_the_verdict_and_the_worst(store, verdict):
    many = [
        Result(f"t[{n}]", "v", "cvar", verdict, {"alpha": n}, 5, 4, 6, min=1, name="\xe9" * 900)
        for n in range(40)
    ]
    text = comment(store(2, *many[:-1], at(many[-1], 2)), [store(1, *many)])
    assert 50_000 < len(text.encode()) < 65_000 and f"verdict: {verdict}" in text[:40]
    (heading,) = rendered(text).xpath("/html/body/div/h3[.='Beside the last release']")
    assert "Clearly worse:" in heading.xpath("string(following::tbody/tr[1])")


def test_the_stored_runs_of_earlier_releases_are_drawn(external, tmp_path):
    folders = sorted(external.glob("released/*/project/releases/*"))
    if not folders:
        pytest.skip("no stored releases")
    assert main(["history", *map(str, folders), "--out", str(tmp_path)]) == 0
    table = rendered((tmp_path / "history.md").read_text())
    stored = [json.loads((folder / "results.json").read_text())["checks"] for folder in folders]
    assert len(table.xpath("//td[contains(., '] pass')]")) == sum(map(len, stored))
