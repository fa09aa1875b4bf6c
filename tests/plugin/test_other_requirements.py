"""The one test that takes whatever no other test takes."""

import pytest

CLEAN, FAILING = {"check": "clean_return", "min": 5}, {"check": "cvar", "alpha": 0.5, "min": 11}


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_requirement_is_judged_once_and_old_ids_stay(project, workers):
    (project.folder / "robustness_tests/test_cvar.py").unlink()
    project.thresholds(CLEAN, FAILING, worst_return=0)
    outcome = project.run("-n", workers)
    assert outcome.verdicts == {
        "test_clean_return[toy]": "pass",
        "test_requirement[cvar-toy]": "fail",
    }
    assert outcome.is_red


def test_naming_only_that_test_does_not_clear_a_release(project):
    (project.folder / "robustness_tests/test_clean_return.py").unlink()
    project.thresholds(CLEAN, FAILING, worst_return=0)
    outcome = project.run("-k", "test_requirement")
    assert outcome.verdicts == {"test_requirement[clean_return-toy]": "pass"}
    assert outcome.results["verdict"] == "partial"


def test_the_words_of_a_name_select_its_test(project):
    project.thresholds(CLEAN | {"name": "Starts and walks"}, FAILING, worst_return=0)
    assert project.run("-k", "Starts and walks").verdicts == {"test_clean_return[toy]": "pass"}
