"""The examples in the README and the manual run as they are written."""

import re
import tomllib
from pathlib import Path

import numpy as np

from thinkworld_episodes import LeRobotWriter, SourceConfig, open_source, preset_names

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme(make, tmp_path, monkeypatch, capsys):
    make.lerobot(tmp_path / "my_dataset")
    monkeypatch.chdir(tmp_path)
    exec(blocks("libs/episodes/README.md", "python")[0], {})
    assert "feeds future, actions" in capsys.readouterr().out


def test_a_new_robot(make, tmp_path, monkeypatch):
    _, body, recipe, jointed = blocks("docs/data.md", "toml")
    columns = {
        "observation.state": [0] * 6,
        "observation.gripper": [1],
        "observation.tcp": [1] * 6,
        "action": [0] * 7,
    }
    make.lerobot(tmp_path / "my_dataset", cameras=["wrist", "front"], columns=columns)
    monkeypatch.chdir(tmp_path)
    config = SourceConfig(**tomllib.loads(recipe)["data"]["sources"][0])
    Path("ur5.toml").write_text(body)
    assert open_source(config).targets == {"future", "wrists", "actions"}

    links = ["base", "upper", "lower", "tool"]
    urdf = "".join(f'<link name="{link}"/>' for link in links)
    for joint, parent, child in zip(["shoulder", "elbow", "wrist"], links, links[1:], strict=False):
        ends = f'<parent link="{parent}"/><child link="{child}"/>'
        urdf += f'<joint name="{joint}" type="continuous">{ends}<origin xyz="0 0 1"/></joint>'
    Path("arm.urdf").write_text(f'<robot name="arm">{urdf}</robot>')
    Path("ur5.toml").write_text(jointed)
    assert open_source(config).sample(0, 0).wrists.poses[0, 0, :3].round(6).tolist() == [0, -1, 2]


def test_every_robot_preset_is_listed():
    page = (ROOT / "docs/datasets.md").read_text()
    assert {name for name in preset_names() if f"`{name}`" not in page} == {"video", "tracked", "questions"}


def test_recording(make, tmp_path):
    rows = np.ones((3, 2))
    given = {
        "folder": tmp_path,
        "names": ["a", "b"],
        "frames": [make.picture(1)] * 3,
        "states": rows,
        "actions": rows,
    }
    exec(blocks("docs/data.md", "python")[0], {"LeRobotWriter": LeRobotWriter, **given})
    assert open_source(tmp_path).sample(0, 2).observation.instruction == "open the drawer"


def test_videos_and_captions(make, tmp_path):
    for name in ("IMG_0001.MOV", "IMG_0002.MOV"):
        make.video(tmp_path / name, range(60))
    (tmp_path / "captions.csv").write_text(blocks("docs/videos.md", "csv")[0])
    (tmp_path / "arm.toml").write_text(blocks("docs/videos.md", "toml")[0])
    source = open_source(SourceConfig(path=tmp_path, embodiment=tmp_path / "arm.toml"))
    assert [s.observation.instruction for s in source.samples(0, [44, 45])] == [
        "make a sandwich",
        "slice the bread",
    ]
    assert (source.problems, source.embodiment.human, source.embodiment.hands) == ([], False, 1)


def test_questions(make, tmp_path):
    for name in ("cup.jpg", "a.jpg", "b.jpg"):
        (tmp_path / name).write_bytes(make.encoded(1, "JPEG"))
    make.video(tmp_path / "pour.mp4", range(12))
    (tmp_path / "questions.jsonl").write_text(blocks("docs/videos.md", "jsonl")[0])
    source = open_source(tmp_path / "questions.jsonl")
    answers = [source.sample(entry, 0).answer for entry in range(4)]
    assert answers == ["[(0.31, 0.62)]", "The lid is off.", "1", "Water is poured into a glass."]
