import numpy as np
import pytest

from robustgate.evaluation.film.viewer import mujoco, viewer
from robustgate.evaluation.replay import Pose, Push

MASS = '<inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>'
LEG_WITHOUT_MESHES = f"""
<mujoco><worldbody><body pos="0 0 1"><freejoint/>{MASS}
  <body pos="0 0 -0.5"><joint/>{MASS}
    <body pos="0 0 -0.5"><joint/>{MASS}<geom size="0.01"/></body>
  </body>
</body></worldbody></mujoco>
"""


def test_a_robot_whose_meshes_were_left_out_is_seen_whole():
    model = mujoco.MjModel.from_xml_string(LEG_WITHOUT_MESHES)
    data = mujoco.MjData(model)
    pose = Pose(data.qpos, data.mocap_pos, data.mocap_quat, data.xfrc_applied[:, :3])
    with viewer(model, 1, pose) as draw:
        is_lit = np.array(draw(pose, None)).any(axis=(1, 2))
    rows = np.flatnonzero(is_lit)
    assert 0.5 < is_lit.mean() < 0.9
    assert is_lit[rows[0] : rows[-1]].all(), "the leg has a gap"


@pytest.mark.parametrize("is_force", [False, True])
@pytest.mark.parametrize(("towards", "side"), [(35, -1), (215, 1)])
def test_an_arrow_comes_from_the_side_of_the_push(is_force, towards, side):
    """The camera looks along 125 degrees, so a push towards 35 comes from the picture's left."""
    model = mujoco.MjModel.from_xml_string(LEG_WITHOUT_MESHES)
    data, angle = mujoco.MjData(model), np.radians(towards)
    data.xfrc_applied[1, :2] = is_force * np.array([np.cos(angle), np.sin(angle)])
    pose = Pose(data.qpos, data.mocap_pos, data.mocap_quat, data.xfrc_applied[:, :3])
    with viewer(model, 1, pose) as draw:
        picture = np.array(draw(pose, None if is_force else Push("push", 1, towards, 0, None)), int)
    _, columns = np.nonzero(picture[..., 0] - picture[..., 2] > 150)
    assert side * (columns.mean() - picture.shape[1] / 2) > 5
