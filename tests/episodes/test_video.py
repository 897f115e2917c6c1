"""Chosen frames against decoding the whole file, for each way in which codecs order their frames."""

import struct

import av
import numpy as np
import pytest

from thinkworld_episodes.media.video import Video

ENCODINGS = {
    "av1.mp4": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
    "av1-long.mp4": ("libsvtav1", {"g": "32", "preset": "12", "svtav1-params": "lp=1"}),
    "b-frames.mp4": ("libx264", {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0"}),
    "b-frames.mkv": ("libx264", {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0"}),
    "short-groups.mp4": ("libx264", {"x264-params": "keyint=3:bframes=1:b-adapt=0:scenecut=0"}),
    "open-groups.mp4": ("libx264", {"x264-params": "keyint=16:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc.mov": ("libx265", {"x265-params": "keyint=16:b-adapt=0:scenecut=0:log-level=none:pools=none"}),
    "mpeg4.mp4": ("mpeg4", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "mpeg4.avi": ("mpeg4", {"g": "12"}),
    "vp9.webm": ("libvpx-vp9", {"g": "20", "cpu-used": "8", "deadline": "realtime"}),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_choice_of_frames_equals_a_full_decode(make, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SVT_LOG", "1")
    path = make.video(tmp_path / name, range(70), 30, *ENCODINGS[name], height=64)
    with av.open(path) as file:
        expected = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    random = np.random.default_rng(0)
    choices = [[i] for i in range(70)] + [range(70)]
    choices += [sorted(random.choice(70, size, replace=False)) for size in (2, 3, 5, 9, 30) * 3]
    with Video(path) as video:
        assert video.extent().frames == 70
        np.testing.assert_allclose(video.times(), np.arange(70) / 30, atol=1e-3)
        for choice in choices:
            pictures = video.read([i / 30 for i in choice], 1 / 60)
            assert all(np.array_equal(p, expected[i]) for p, i in zip(pictures, choice, strict=True)), choice
        with pytest.raises(OSError, match="no frame at"):
            video.read([70 / 30], 1 / 60)


@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_files_range_and_matrix(tmp_path, full_range):
    # Y, Cb and Cr of RGB (200, 40, 90) by the BT.709 equations.
    luma = 0.2126 * 200 + 0.7152 * 40 + 0.0722 * 90
    blue, red = (90 - luma) / 1.8556, (200 - luma) / 1.5748
    planes = (luma, blue, red) if full_range else (16 + luma * 219 / 255, blue * 224 / 255, red * 224 / 255)
    pixels = np.repeat(np.round(np.add(planes, (0, 128, 128))), (1024, 256, 256)).astype(np.uint8)
    with av.open(tmp_path / "colour.webm", "w") as file:
        stream = file.add_stream("libvpx-vp9", rate=10, options={"lossless": "1"}, width=32, height=32)
        frame = av.VideoFrame.from_ndarray(pixels.reshape(48, 32), format="yuv420p")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_range = 1, 1 + full_range
        file.mux([*stream.encode(frame), *stream.encode()])
    with Video(tmp_path / "colour.webm") as video:
        np.testing.assert_allclose(video.read([0], 0.01)[0][9, 9], (200, 40, 90), atol=3)


@pytest.mark.parametrize(("matrix", "turns"), [((0, 1, -1, 0), -1), ((-1, 0, 0, -1), 2), ((0, -1, 1, 0), 1)])
def test_a_phones_rotation_tag(make, tmp_path, matrix, turns):
    """An upright iPhone writes the first matrix, which asks players for a quarter turn clockwise."""
    path = make.video(tmp_path / "IMG_0001.MOV", [5])
    with Video(path) as video:
        stored = video.read([0], 0.01)[0]
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    with Video(path) as video:
        assert np.array_equal(video.read([0], 0.01)[0], np.rot90(stored, turns))


def test_frames_that_a_trim_hides_are_not_shown(make, tmp_path):
    """Phones trim without encoding again: the early frames stay in the file, at negative times."""
    path = make.video(tmp_path / "trim.mp4", range(20), 10, options={"g": "50"}, times=np.arange(-5, 15) / 10)
    with Video(path) as video:
        assert video.extent().frames == 15
        assert [make.number(p) for p in video.read(video.times().tolist(), 1e-6)] == list(range(5, 20))
