"""The one place where tests reach behind a `Gate`, for what its public methods do not show."""

from robustgate import Gate
from robustgate.api.session import Session
from robustgate.evaluation.runner import Runner


def session_of(gate: Gate) -> Session:
    return gate._session


def runner_of(gate: Gate) -> Runner:
    """Load the gate's victim, and return the runner that plays its episodes."""
    return session_of(gate).runner
