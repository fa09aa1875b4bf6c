"""A pytest plugin that shortens the audit's loops, whose length does not change their memory."""

import pytest

from robustgate.threats import audit

_SHORTEST = {"_RIVAL_QUERIES": 2, "_MORE_STEPS": 1, "_CELLS_A_SIDE": 1, "_MOST_VECTOR_GROUPS": 1}


@pytest.fixture(autouse=True)
def brief_audit(monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in _SHORTEST.items():
        monkeypatch.setattr(audit, name, value)
