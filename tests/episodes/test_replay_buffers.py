"""The Zarr replay buffers of Diffusion Policy and UMI."""

import json
import pickle
import shutil

import numpy as np
import pytest
import zarr

from thinkworld_episodes import InputError, SourceConfig, inspect_source, open_source

COUNT = np.arange(24)
HALF = np.sqrt(0.5)


def buffer(path, arrays, zarr_format=2, ends=(12, 24), **image_options):
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("meta/episode_ends", data=np.array(ends))
    for key, values in arrays.items():
        options = {"chunks": (6, *values.shape[1:])} | (image_options if values.ndim == 4 else {})
        group.create_array(f"data/{key}", data=values, config={"write_empty_chunks": True}, **options)
    return path


@pytest.fixture
def arrays(make):
    images = np.array([make.picture(number) for number in COUNT])
    return {"img": images, "state": np.tile(COUNT[:, None], 5), "action": -np.tile(COUNT[:, None], 2)}


@pytest.mark.parametrize(
    "variation", ["folder", "zip", "zipped folder", "version 3", "floats", "unit channels first"]
)
def test_every_variation_gives_the_same_sample(make, tmp_path, arrays, variation):
    if variation == "floats":
        arrays["img"] = np.float32(arrays["img"])
    if variation == "unit channels first":
        arrays["img"] = np.float32(arrays["img"] / 255).transpose(0, 3, 1, 2)
    path = buffer(tmp_path / "pusht/replay.zarr", arrays, 3 if variation == "version 3" else 2)
    if "zip" in variation:
        path = shutil.make_archive(
            tmp_path / "replay.zarr", "zip", path if variation == "zip" else path.parent
        )
    source = pickle.loads(
        pickle.dumps(open_source(SourceConfig(path=path, embodiment="pusht", instruction="push")))
    )
    sample = source.sample(1, 1)
    assert (source.problems, source.embodiment.fps, sample.observation.state.tolist()) == ([], 10, [13, 13])
    np.testing.assert_array_equal(sample.observation.images["img"], make.picture(13))
    assert (make.number(sample.future), sample.actions[:, 0].tolist()) == (23, list(range(-13, -23, -1)))


def test_umi_with_jpeg_xl(make, tmp_path, arrays):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    gripper = {
        "robot0_eef_pos": np.tile(COUNT[:, None], 3),
        "robot0_eef_rot_axis_angle": np.tile([0, 0, np.pi / 2], (24, 1)),
        "robot0_gripper_width": np.full((24, 1), 0.5),
    }
    options = {"chunks": (1, 16, 96, 3), "compressors": codecs.Jpegxl(level=99, effort=1, numthreads=1)}
    path = buffer(tmp_path / "cups.zarr", gripper | {"camera0_rgb": arrays["img"]}, **options)
    # UMI's copy of the codec stores only these settings.
    description = json.loads((file := path / "data/camera0_rgb/.zarray").read_text())
    unset = "effort distance lossless decodingspeed photometric planar usecontainer index keeporientation"
    description["compressor"] = {"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1} | dict.fromkeys(
        unset.split()
    )
    file.write_text(json.dumps(description))
    path = shutil.make_archive(path, "zip", path)
    with pytest.raises(InputError, match=r"`umi` for its usual 59\.94 Hz"):
        open_source(path)
    sample = open_source(SourceConfig(path=path, fps=5)).sample(1, 2)
    assert (make.number(sample.observation.images["camera0_rgb"]), make.number(sample.future)) == (14, 19)
    np.testing.assert_allclose(sample.actions[1], [15, 15, 15, 0, 0, np.pi / 2, 0.5], atol=1e-6)
    np.testing.assert_allclose(sample.wrists.poses[-1, 0], [19, 19, 19, 0, 0, HALF, HALF], atol=1e-6)


def test_a_real_robots_videos_are_sampled_at_its_timestamps(make, tmp_path, arrays):
    numbers = {"robot_eef_pose": arrays["state"], "action": arrays["action"], "timestamp": 1.7e9 + COUNT / 10}
    buffer(tmp_path / "replay_buffer.zarr", numbers)
    for episode, frames in enumerate((36, 33)):
        make.video(tmp_path / f"videos/{episode}/0.mp4", range(100 * episode, 100 * episode + frames), fps=30)
    source = open_source(SourceConfig(path=tmp_path, instruction="push"))
    sample = source.sample(1, 2)
    assert (source.embodiment.fps, sample.observation.state[0], len(sample.actions)) == (10, 14, 9)
    assert make.number(sample.observation.images["camera_0"]) == 106
    assert source.problems == [
        "a video ends before the rows do, and the later rows are left out: 1 episode: episode 1"
    ]


def test_missing_chunks_are_not_read_as_black(tmp_path, arrays):
    path = buffer(tmp_path / "a.zarr", arrays, ends=(12, 24, 30))
    (path / "data/img/0.0.0.0").unlink()
    report = inspect_source(SourceConfig(path=path, fps=10))
    assert (report.usable_episodes, report.skipped["episode 0"]) == (1, "missing images: img")
    assert "episode 2" in report.skipped


def test_a_damaged_chunk_costs_only_its_own_episode(tmp_path, arrays):
    path = buffer(tmp_path / "a.zarr", arrays)
    (path / "data/action/3.0").write_bytes(b"not compressed")
    assert open_source(SourceConfig(path=path, fps=10)).episode_names == ("episode 0",)


def test_pickled_arrays_and_broken_archives_are_refused(tmp_path, arrays):
    path = buffer(tmp_path / "a.zarr", arrays)
    file = path / "meta/episode_ends/.zarray"
    for stored in ({}, {"dtype": "|O", "filters": [{"id": "vlen-utf8"}], "fill_value": None}):
        file.write_text(json.dumps(json.loads(file.read_text()) | stored | {"compressor": {"id": "pickle"}}))
        with pytest.raises(InputError, match="pickled objects"):
            open_source(path)
    (tmp_path / "b.zarr.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(InputError, match="not a whole replay buffer"):
        open_source(tmp_path / "b.zarr.zip")
