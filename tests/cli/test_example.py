"""`robustgate example`, against the files in fixtures/."""

from pathlib import Path

import pytest

from robustgate.cli.main import main
from robustgate.tools import example
from tests.project import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return sorted(path for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(("name", "count"), [("quadruped", 5), ("reacher", 5)])
def test_an_example_is_a_copy_of_the_fixtures_and_a_second_run_keeps_it(name, count, capsys):
    assert main(["example", name]) == main(["example", name]) == 0
    assert len(files()) == count
    assert not any(path.is_symlink() for path in Path().rglob("*"))
    assert all(path.read_bytes() == (ROOT / path).read_bytes() for path in files())
    said = [f"{verb} {path}" for verb in ("wrote", "kept") for path in files()]
    assert capsys.readouterr().out.splitlines() == said


@pytest.mark.parametrize("text", ["", "format: onnx"])
def test_a_file_that_differs_stops_the_whole_copy(text, capsys):
    own = Path("fixtures/quadruped_unpushed/victim.yaml")
    own.parent.mkdir(parents=True)
    own.write_text(text)
    assert main(["example", "quadruped"]) == 1
    assert (files(), own.read_text()) == ([own], text)
    assert f"{own} exists and differs" in capsys.readouterr().err


def test_an_installation_without_the_files_says_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(example, "_SOURCE", tmp_path / "absent")
    assert main(["example", "reacher"]) == 1
    assert "lacks the example's reacher_plain" in capsys.readouterr().err
    assert not files()
