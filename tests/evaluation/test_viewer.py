import numpy as np

from robustgate.evaluation.film.viewer import mujoco, viewer
from robustgate.evaluation.replay import Pose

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
    pose = Pose(data.qpos, data.mocap_pos, data.mocap_quat)
    with viewer(model, 1, pose) as draw:
        is_lit = np.array(draw(pose)).any(axis=(1, 2))
    rows = np.flatnonzero(is_lit)
    assert 0.5 < is_lit.mean() < 0.9
    assert is_lit[rows[0] : rows[-1]].all(), "the leg has a gap"
