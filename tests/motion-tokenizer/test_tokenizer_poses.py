import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from motion_tokenizer import actor_frame, path_errors, wrist_deltas


def random_poses(*shape):
    random = np.random.default_rng(0)
    quaternions = random.normal(size=(*shape, 4))
    quaternions /= np.linalg.norm(quaternions, axis=-1, keepdims=True)
    return np.concatenate([random.normal(size=(*shape, 3)), quaternions], axis=-1)


def test_a_known_step():
    half = np.sqrt(0.5)
    # Already turned 90 degrees about x, the wrist turns 90 degrees about the world's z.
    poses = [[[1, 2, 3, half, 0, 0, half]], [[1.1, 2, 2.5, 0.5, 0.5, 0.5, 0.5]]]
    np.testing.assert_allclose(wrist_deltas(poses), [[0.1, 0, -0.5, 0, 0, np.pi / 2]], atol=1e-12)


def test_deltas_match_scipy_for_two_hands_in_a_batch_of_frames():
    poses, frames = random_poses(3, 9, 2), Rotation.random(3, 1)
    deltas = wrist_deltas(poses, frames.as_matrix())
    assert deltas.shape == (3, 8, 12)
    for index, hand in np.ndindex(3, 2):
        facing = frames[index] * Rotation.from_quat(poses[index, :, hand, 3:])
        moves = np.diff(frames[index].apply(poses[index, :, hand, :3]), axis=0)
        expected = np.hstack([moves, (facing[1:] * facing[:-1].inv()).as_rotvec()])
        np.testing.assert_allclose(deltas[index, :, 6 * hand : 6 * hand + 6], expected, atol=1e-12)


def test_a_still_wrist_gives_exact_zeros_even_when_its_quaternion_flips_sign():
    poses = np.repeat(random_poses(1, 2), 4, axis=0)
    poses[2, :, 3:] *= -1
    assert not wrist_deltas(poses).any()


def test_actor_frame_in_a_y_up_world():
    frame = actor_frame([0, -3, -2], [0, 5, 0])
    np.testing.assert_allclose(frame, [[0, 0, -1], [-1, 0, 0], [0, 1, 0]], atol=1e-12)


@pytest.mark.parametrize("up", [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0.3, -0.2, 0.9]])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_head_looking_straight_down_or_up_still_gives_a_rotation(up, sign):
    frame = actor_frame(sign * np.array(up), up)
    np.testing.assert_allclose(frame @ frame.T, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(frame @ up, [0, 0, np.linalg.norm(up)], atol=1e-12)
    assert np.linalg.det(frame) == pytest.approx(1)


def test_path_errors_by_hand():
    decoded = np.zeros((2, 12))
    decoded[0, :2] = 3, 4  # The left hand is 5 off at both steps.
    decoded[1, 11] = 2  # The right hand is turned by 2 at the last.
    assert path_errors(np.zeros((2, 12)), decoded) == pytest.approx((np.sqrt(50 / 4), 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wrist_deltas(random_poses(5)), "shape"),
        (lambda: wrist_deltas(random_poses(1, 1)), "at least 2"),
        (lambda: wrist_deltas(random_poses(5, 1) * np.nan), "NaN"),
        (lambda: wrist_deltas(np.zeros((5, 1, 7))), "unit length"),
        (lambda: wrist_deltas(random_poses(5, 1), np.eye(4)), "rotation matrix"),
        (lambda: wrist_deltas(random_poses(5, 1), np.diag([1, 1, -1])), "rotation matrix"),
        (lambda: wrist_deltas(random_poses(5, 1), [np.eye(3)] * 2), "one per window"),
        (lambda: actor_frame([0, 0, 0], [0, 0, 1]), "forward"),
        (lambda: actor_frame([1, 0, 0], [0, np.nan, 1]), "up"),
        (lambda: path_errors(np.zeros((5, 6)), np.zeros((4, 6))), "shapes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
