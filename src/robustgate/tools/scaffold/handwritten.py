"""The files for a checkpoint whose network its owner must write down."""

from functools import partial
from pathlib import Path

from gymnasium import spaces

from robustgate.config.base import merged
from robustgate.core.errors import blame
from robustgate.envs.batch import Environment, open_simulator
from robustgate.formats.base import Recognised
from robustgate.formats.reading import read_victim
from robustgate.tools.scaffold import templates
from robustgate.tools.scaffold.portable import as_yaml, portable_victim
from robustgate.tools.scaffold.project import Scaffold, gate_files, victim_file
from robustgate.tools.scaffold.recognition import Contents, contents_of

_MODULE = "policy.py"
_FACTORY = '''\
"""Builds the controller from its checkpoint. Complete the three places marked FILL IN."""

{imports}from torch import nn

from robustgate import GateError

# The checkpoint holds:
{listing}

UNFINISHED = "the victim is not written yet. Complete each place marked FILL IN in " + __file__


class Policy(nn.Module):
    """If your training code has this class, import it in place of this one."""

    def __init__(self):
        super().__init__()
        # FILL IN 1: replace the next line with the layers, named as in the list above.
        raise GateError(UNFINISHED)

    def forward(self, observation):
        # FILL IN 2: replace the last line with all that the deployed policy does, including any
        # normalising of observations and scaling of actions.
        # It gets a float32 batch of: {observations}
        # It returns, for each row, {output}
        raise GateError(UNFINISHED)


def load(checkpoint):
    saved = {reading}
    policy = Policy()
    # FILL IN 3: check that these are the policy's weights, and load any statistics too.
    policy.load_state_dict({weights})
    return policy
'''


def _one_line(space: spaces.Space) -> str:
    text = " ".join(str(space).split())
    return f"Box with the shape {space.shape}" if len(text) > 60 and space.shape else text


def _factory(contents: Contents, environment: Environment) -> str:
    actions = environment.actions
    output = "an action in" if isinstance(actions, spaces.Box) else "one score for each action of"
    return _FACTORY.format(
        imports=contents.imports,
        listing="\n".join(f"#   {line}" for line in contents.lines),
        observations=_one_line(environment.simulator.observation_space),
        output=f"{output}: {_one_line(actions)}",
        reading=contents.reading,
        weights=contents.weights,
    )


def plan_by_hand(
    found: Recognised, checkpoint: Path, settings: dict[str, object], name: str
) -> Scaffold:
    """The environment is tried, so that what is left to go wrong is the network alone."""
    with blame("cannot read the checkpoint"):
        folder, contents = Path("fixtures", name), contents_of(found.checkpoint)
    victim = merged(
        {"format": "python", "factory": "torch.nn:Module", "checkpoint": str(checkpoint)}, settings
    )
    spec, _ = read_victim(victim)
    environment = Environment.around(open_simulator(spec.env), spec.env)
    victim = portable_victim(victim, spec, folder) | {"factory": f"{_MODULE}:load"}
    requirements = partial(templates.unmeasured, has_pixels=bool(environment.sensors.images))
    files: dict[Path, str | bytes] = {folder / _MODULE: _factory(contents, environment)}
    files[victim_file(name)] = as_yaml(victim)
    files |= gate_files(name, victim_file(name), spec, requirements)
    left = (
        f"not finished: the gate is red until you complete the places marked FILL IN in "
        f"{folder / _MODULE}.\nIf this is a LeWM or PLDM checkpoint, remove {folder} and its "
        "thresholds, and add --set format=lewm or --set format=pldm."
    )
    return Scaffold(files, [f"environment: {spec.env.id}"], works=False, left_to_do=left)
