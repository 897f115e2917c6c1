"""Files of wrist poses beside plain videos."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from thinkworld_episodes import InputError, SourceConfig, open_source
from thinkworld_episodes.readers.tracks import TrackFile

CLEAN = "time_s,x_m,y_m,z_m,pinch_m\n0,0.5,-0.25,1,0.08\n0.1,0.6,-0.25,1,0.02\n"
SAME = np.eye(3).tolist()


def read(tmp_path, text):
    (path := tmp_path / "a.wrists.csv").write_bytes(text.encode())
    return TrackFile(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffMy track\r\n\r\nTime (ms);X [cm];Y [cm];Z [cm];Pinch (mm);\r\n"
        "0;50;-25;100;80;\r\n;;;;\r\n100;60,0;-25;100;20\r\n",
        "frame\tz_mm\ty_mm\tx_mm\topening\ttime_s\n2\t1e3\t\u2212250\t600\t0\t.1\n1\t1000\t-250\t+500\t1\t0\n",
        "time_s, x_m, y_m, z_m, qw, qx, qy, qz, opening\n"
        "0, 0.5, -0.25, 1, 1, 0, 0, 0, 1\n0.1, 0.6, -0.25, 1, -1, 0, 0, 0, 0",
    ],
)
def test_the_header_decides_units_and_order(tmp_path, text):
    poses, opening = read(tmp_path, text).at("hand", np.array([0.025]))
    np.testing.assert_allclose(poses, [[0.525, -0.25, 1, 0, 0, 0, 1]])
    np.testing.assert_allclose(opening, [[0.75]])


@pytest.mark.parametrize(
    "row", ["", "0.2,,,,", "0.2,NaN,0,1,1", "0.2,0,0,0,1", "0.2,1,0,1,0.1", "0.2,9,0,1,1"]
)
def test_a_lost_hand_is_a_gap(tmp_path, row):
    text = f"time_s,x_m,y_m,z_m,confidence\n0,1,0,1,1\n0.1,1,0,1,1\n{row}\n0.3,1,0,1,1\n0.4,1,0,1,1\n"
    poses, _ = read(tmp_path, text).at("hand", np.array([-0.1, 0, 0.15, 0.25, 0.4, 0.5]))
    assert np.isfinite(poses).all(axis=1).tolist() == [False, True, False, False, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("x_m", "x"), "column x .* name it x_m or x_cm or x_mm"),
        (CLEAN.replace("time_s", "time"), "name it time_s"),
        (CLEAN.replace("z_m", "depth"), "needs a column z_m"),
        (CLEAN.replace("pinch_m", "yaw"), "give the rotation as qx"),
        (CLEAN.replace("pinch_m", "opening").replace("0.08", "80"), "line 2 .* from 0 to 1"),
        (CLEAN.replace("0.6", "0,6"), "line 3 .* more cells"),
        (CLEAN.replace("0.6", '"1,200"'), "x_m in line 3"),
        (CLEAN.replace("0.1", "0"), "line 3 .* repeats a time"),
        (
            "time_s,x_m,y_m,z_m\n" + "".join(f"{i / 30},{5 * i},0,1\n" for i in range(9)),
            "check the header's units",
        ),
        ("0,1,2,3\n", "needs a header row"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_tracks_follow_their_videos_at_the_sources_rate(tmp_path, make):
    rows = "".join(f"{t / 20},{t / 200},1,0,0,{t / 100},1\n" for t in range(41))
    header = "time_s,right_x_m,right_y_m,right_z_m,left_x_m,left_y_m,left_z_m\n"
    for name in "A.MOV", "b.mp4":
        make.video(tmp_path / name, range(120), fps=60)
    (tmp_path / "a.wrists.csv").write_text(header + rows)
    (tmp_path / "c.wrists.csv").write_text(header + rows)
    assert "set `to_robot_frame`" in open_source(tmp_path).lacks["wrists"]
    source = open_source(SourceConfig(path=tmp_path, to_robot_frame=SAME))
    sample = source.sample(0, 15)
    assert [make.number(sample.observation.images["main"]), make.number(sample.future)] == [30, 90]
    np.testing.assert_allclose(sample.wrists.poses[-1, :, :3], [[0, 0.3, 1], [0.15, 1, 0]], atol=1e-3)
    assert source.sample(1, 15).wrists is None
    problems = "\n".join(source.problems)
    assert "add b.wrists.csv" in problems and "c.wrists.csv bears no video's name" in problems


def test_the_manuals_track_and_transform(tmp_path):
    page = (Path(__file__).parents[2] / "docs/videos.md").read_text()
    track = read(tmp_path, re.findall(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    poses, opening = track.at("hand", np.array([0, 0.07]))
    recipe = tomllib.loads(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    transform = SourceConfig(**recipe["data"]["sources"][1]).to_robot_frame
    np.testing.assert_allclose(np.array(transform) @ [*poses[0, :3], 1], (0.35, 0.1205, 0.3402, 1))
    assert opening[0] == pytest.approx(55 / 60) and np.isnan(poses[1]).all()
