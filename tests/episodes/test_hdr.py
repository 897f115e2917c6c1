"""HDR video is tone-mapped. It is made here from known colours by the forward formulas of ITU-R BT.2100."""

import av
import numpy as np
import pytest

from thinkworld_episodes import open_source

COLOURS = np.array(
    [[0, 0, 0], [40, 40, 40], [128, 128, 128], [200, 60, 50], [60, 160, 80], [70, 90, 190], [255] * 3]
)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMINANCE = np.array([0.2627, 0.6780, 0.0593])


def pq(light):
    power = (light / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    scene = light / 1000 * np.maximum(light @ LUMINANCE / 1000, 1e-9)[:, None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(("transfer", "encode"), [(16, pq), (18, hlg)])
def test_hdr_video_shows_the_colours_that_ordinary_video_would(tmp_path, transfer, encode):
    light = np.r_[203 * (COLOURS / 255) ** 2.4 @ BT709_TO_BT2020.T, [[1000] * 3]]
    signal = encode(light)
    luma = signal @ LUMINANCE
    levels = (
        64 + 876 * luma,
        512 + 896 * (signal[:, 2] - luma) / 1.8814,
        512 + 896 * (signal[:, 0] - luma) / 1.4746,
    )
    with av.open(tmp_path / "IMG_0001.mov", "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"qp": "0", "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = 128, 16, "yuv420p10le"
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace, codec.color_range = transfer, 9, 9, 1
        for index in range(12):
            frame = av.VideoFrame(128, 16, "yuv420p10le")
            for plane, values in zip(frame.planes, levels, strict=True):
                rows = np.tile(np.repeat(values.round().astype("<u2"), plane.width // 8), (plane.height, 1))
                # The first rows change, or the camera would count as frozen.
                rows[:2] = 512 + 20 * index
                plane.update(rows)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    source = open_source(tmp_path)
    seen = source.sample(0, 0).observation.images["main"][12, 8::16].astype(int)
    assert np.abs(seen[:6] - COLOURS[:6]).max() <= 8
    assert 235 <= seen[6].min() < seen[7].min() <= 255
    assert not any("HDR" in problem for problem in source.problems)
