"""Checkpoint formats, each with a loader of its own. Importing this imports no torch."""

from robustgate.formats import builtin, python
from robustgate.formats.base import FORMATS
from robustgate.formats.lerobot.spec import LeRobotSpec
from robustgate.formats.server.spec import ServerSpec

# `init` asks in this order, and those that go by their weights' names refuse any other file.
FORMATS.update(
    lerobot=LeRobotSpec,
    onnx=builtin.OnnxSpec,
    sb3=builtin.Sb3Spec,
    torch_export=builtin.ExportedSpec,
    torchscript=builtin.ExportedSpec,
    torch_module=builtin.ExportedSpec,
    python=python.PythonSpec,
    dreamerv3=builtin.DreamerV3Spec,
    dreamerv3_torch=builtin.DreamerV3TorchSpec,
    r2dreamer=builtin.R2DreamerSpec,
    tdmpc2=builtin.TdMpc2Spec,
    lewm=builtin.StableWorldModelSpec,
    pldm=builtin.StableWorldModelSpec,
    rsl_rl=builtin.RslRlSpec,
    cleanrl=builtin.CleanRlSpec,
    server=ServerSpec,
)
