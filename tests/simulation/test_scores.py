import io
import json

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_simulation import Evaluation, Rollout, Score, encode_mp4, wilson_interval


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 300), st.integers(0, 300))
def test_the_intervals_ends_are_where_the_score_test_just_rejects(successes, failures):
    episodes = max(1, successes + failures)
    rate, (low, high) = successes / episodes, wilson_interval(successes, episodes)
    for end in low, high:
        assert episodes * (rate - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end), abs=1e-6)
    assert 0 <= low <= rate <= high <= 1


@pytest.mark.parametrize("counts", [(0, 0), (3, 2), (-1, 2)])
def test_impossible_counts_are_refused(counts):
    with pytest.raises(ValueError, match="successes"):
        wilson_interval(*counts)


def test_json_leaves_the_frames_out_and_refuses_a_newer_version():
    rollouts = (Rollout("reach", 0, True, 1, np.zeros((2, 4, 4, 3), np.uint8)), Rollout("reach", 1, False, 9))
    fields = {"tasks": {"reach": Score.of(rollouts)}, "seed": 0, "max_steps": 9, "mujoco_version": "3.3.0"}
    stored = json.loads(Evaluation.of(rollouts, videos={"reach": rollouts[:1]}, **fields).model_dump_json())
    assert stored["success"] == stored["tasks"]["reach"]["success"] == 0.5
    assert "videos" not in stored
    assert Evaluation.model_validate(stored) == Evaluation.of(rollouts, **fields)
    with pytest.raises(ValueError, match="version"):
        Evaluation.model_validate(stored | {"version": 2})


@pytest.mark.parametrize("shape", [(32, 48), (33, 47)])
def test_mp4_is_what_browsers_play(shape):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
    video = encode_mp4(np.broadcast_to(colours[:, None, None], (3, *shape, 3)))
    assert video.index(b"moov") < video.index(b"mdat")
    with av.open(io.BytesIO(video)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 20)
        decoded = [frame.to_ndarray(format="rgb24").mean((0, 1)) for frame in container.decode(stream)]
    np.testing.assert_allclose(decoded, colours, atol=6)


@pytest.mark.parametrize("frames", [np.zeros((2, 8, 8, 3)), np.zeros((0, 8, 8, 3), np.uint8)])
def test_mp4_refuses_what_is_no_film(frames):
    with pytest.raises(ValueError, match="uint8"):
        encode_mp4(frames)
