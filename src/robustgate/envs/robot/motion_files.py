"""Reads a tracker's motion from a CSV file, an .npz file or the tables of an ONNX graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robustgate.core.errors import GateError, blame

_WXYZ = [3, 0, 1, 2]
_MOST_BYTES = 2**28


@dataclass(frozen=True)
class Recording:
    """Each array has a row for each frame."""

    positions: np.ndarray
    orientations: np.ndarray
    """As quaternions with w first."""
    angles: np.ndarray
    speeds: np.ndarray | None = None
    fps: float | None = None
    joints: tuple[str, ...] | None = None
    body: str | None = None
    """The body that has these positions and orientations, if it is not the base."""
    is_of_anchor: bool = False
    """Whether that is the anchor, which the file does not name."""


def read_recording(path: Path) -> Recording:
    if not path.is_file():
        raise GateError("there is no such file")
    if path.stat().st_size > _MOST_BYTES:
        raise GateError("it is larger than 256 MiB")
    read = {".npz": _of_npz, ".onnx": _of_graph}.get(path.suffix.lower(), _of_csv)
    with blame("it cannot be read"):
        recording = read(path)
    arrays = [x for x in vars(recording).values() if isinstance(x, np.ndarray)]
    if len({len(array) for array in arrays}) > 1 or len(recording.angles) < 2:
        raise GateError("it needs at least two frames, and as many in each of its arrays")
    if not all(np.isfinite(array).all() for array in arrays):
        raise GateError("it holds a NaN or an infinite number")
    if not np.allclose(np.linalg.norm(recording.orientations, axis=1), 1, atol=0.05):
        raise GateError(
            "its orientations are no unit quaternions. A row of a CSV file has a position, a "
            "quaternion (x, y, z, w) and the angles"
        )
    return recording


def _of_csv(path: Path) -> Recording:
    rows: list[list[float]] = []
    header: list[str] = []
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        decimal = line.replace(",", ".") if re.search("[;\t]", line) else line
        cells = [cell.strip("\"'") for cell in re.split(r"[,;\s]+", decimal) if cell.strip("\"'")]
        try:
            values = list(map(float, cells))
        except ValueError:
            if rows or 2 * sum(cell[-1].isdigit() and "." in cell for cell in cells) > len(cells):
                raise GateError(f"line {number} holds something other than numbers") from None
            header = cells
            continue
        if values and len(values) != len((rows or [values])[0]):
            raise GateError(
                f"line {number} has {len(values)} numbers, and the first has {len(rows[0])}"
            )
        if values:
            rows.append(values)
    table = np.array(rows)
    if table.ndim != 2 or table.shape[1] < 8:
        raise GateError("each row needs a position, a quaternion (x, y, z, w) and the angles")
    names = tuple(header[7:]) if len(header) == table.shape[1] else None
    return Recording(table[:, :3], table[:, 3:7][:, _WXYZ], table[:, 7:], joints=names)


def _of_npz(path: Path) -> Recording:
    with np.load(path, allow_pickle=False) as saved:
        return _of_tables(saved)


def _of_tables(tables: Mapping[str, np.ndarray]) -> Recording:
    """BeyondMimic's arrays, and holosoma's two variations on them."""
    if "joint_pos" not in tables:
        raise GateError(f"it has no `joint_pos`, but only {', '.join(tables) or 'nothing'}")
    angles = np.asarray(tables["joint_pos"], float)
    speeds = np.asarray(tables["joint_vel"], float) if "joint_vel" in tables else None
    fps = float(np.ravel(tables["fps"])[0]) if "fps" in tables else None
    joints = tuple(map(str, tables["joint_names"])) if "joint_names" in tables else None
    if speeds is not None and angles.shape[1] == speeds.shape[1] + 1:  # `qpos` and `qvel`
        return Recording(angles[:, :3], angles[:, 3:7], angles[:, 7:], speeds[:, 6:], fps, joints)
    if "ref_quat_xyzw" in tables:
        turns = tables["ref_quat_xyzw"].reshape(-1, 4)[:, _WXYZ]
        positions = tables["ref_pos_xyz"].reshape(-1, 3)
        return Recording(positions, turns, angles, speeds, fps, joints, is_of_anchor=True)
    if missing := {"body_pos_w", "body_quat_w"}.difference(tables):
        raise GateError(f"it has no `{min(missing)}`")
    body = str(tables["body_names"][0]) if "body_names" in tables else None
    pose = tables["body_pos_w"][:, 0], tables["body_quat_w"][:, 0]
    return Recording(*pose, angles, speeds, fps, joints, body)


def _of_graph(path: Path) -> Recording:
    """An exporter keeps each array as a constant, from which an output picks one row."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    makers = {output: node for node in model.graph.node for output in node.output}
    tables = {}
    for output in model.graph.output:
        name, is_picked = output.name, False
        while (node := makers.get(name)) and node.input:
            name, is_picked = node.input[0], is_picked or node.op_type.startswith("Gather")
        tensor = node.attribute[0].t if node else constants.get(name)
        if is_picked and tensor is not None:
            tables[output.name] = onnx.numpy_helper.to_array(tensor, str(path.parent))
    bodies = {entry.key: entry.value for entry in model.metadata_props}.get("body_names", "")
    return replace(_of_tables(tables), body=bodies.partition(",")[0] or None)
