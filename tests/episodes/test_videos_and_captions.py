import json
import shutil

import numpy as np
import pytest

from thinkworld_episodes import Mixture, MixtureConfig, inspect_source, open_source
from thinkworld_episodes.media.sizes import shrunk

TEXT = "pour the café, then stir"
CAPTIONS = {
    "IMG_1.txt": f"{TEXT}\r\n",
    "IMG_1.MOV.txt": f"\ufeff{TEXT}",
    "IMG_1.json": json.dumps({"caption": TEXT}),
    "IMG_1.srt": f"1\r\n00:00:00,000 --> 00:00:09,000\r\n<i>{TEXT}</i>\r\n",
    "IMG_1.vtt": f"WEBVTT\n\n00:00.000 --> 00:09.000 align:start\n{TEXT}",
    "metadata.csv": f'file_name,text\nIMG_1.MOV,"{TEXT}"\n',
    "captions.csv": f"\ufeffMy clips\r\n\r\nFile Name;Caption\r\n img_1.mov ;{TEXT}\r\n;\r\n",
    "typed.csv": f"video, caption\nIMG_1, {TEXT}",
    "captions.tsv": f"caption\tpath\n{TEXT}\tC:\\clips\\IMG_1.MOV\n",
    "metadata.jsonl": json.dumps({"file_name": "./IMG_1.MOV", "caption": [TEXT, "another"]}) + "\n\n",
    "captions.json": json.dumps({"IMG_1": TEXT}),
    "list.json": json.dumps([{"video": "IMG_1.MOV", "instruction": TEXT}]),
    "wrapped.json": json.dumps({"version": 1, "clips": [{"file": "IMG_1.MOV", "text": TEXT}]}),
}


@pytest.fixture
def folder(make, tmp_path):
    return make.video(tmp_path / "clips/IMG_1.MOV", range(30)).parent


def instructions(path, *frames):
    return [open_source(path).sample(0, frame).observation.instruction for frame in frames]


@pytest.mark.parametrize("name", CAPTIONS)
def test_captions_as_people_save_them(folder, name):
    (folder / name).write_bytes(CAPTIONS[name].encode())
    assert open_source(folder).problems == []
    assert instructions(folder, 3) == instructions(folder / "IMG_1.MOV", 3) == [TEXT]


def test_timed_captions(folder):
    (folder / "captions.csv").write_text(
        "file,start,end,caption\nIMG_1,,,cook\nIMG_1,0.5,0:01,chop\nIMG_1,2,9,fry"
    )
    assert instructions(folder, 4, 5, 9, 10, 20) == ["cook", "chop", "chop", "cook", "fry"]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("captions.csv", b"IMG_1.MOV,pour", "needs a header row"),
        ("captions.csv", b"file,caption\nIMG_2.MOV,pour", "names no single video: 1 episode: IMG_2.MOV"),
        ("IMG_1.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("captions.json", b'{"IMG_1": "pour",}', "not valid JSON"),
    ],
)
def test_captions_that_cannot_be_used_are_named(folder, name, content, problem):
    (folder / name).write_bytes(content)
    assert problem in "\n".join(inspect_source(folder).problems)


def subtitles(*texts):
    return "".join(f"{i}\n00:00:00,{i}00 --> 00:00:00,{i + 1}00\n{text}\n\n" for i, text in enumerate(texts))


@pytest.mark.parametrize(
    "line",
    [
        "<font size='28'>FrameCnt: {0}, DiffTime: 33ms\n[iso: 100] [latitude: 0.0]</font>",
        "2024-05-01 12:00:0{0}",
        "F/2.8, SS 320, ISO 100, EV 0, GPS (8.5, 47.3, 19), H {0}.0m",
        "speed {0} km/h",
    ],
)
def test_telemetry_is_no_caption(folder, line):
    (folder / "IMG_1.SRT").write_text(subtitles(*map(line.format, range(8))))
    (folder / "captions.csv").write_text("file_name,caption\nIMG_1.MOV,wipe the table")
    assert instructions(folder, 3) == ["wipe the table"]
    assert "telemetry" in open_source(folder).problems[0]


def test_subtitles_in_words_override_a_table_and_say_so(folder):
    (folder / "IMG_1.srt").write_text(subtitles("take 2 eggs", "crack them"))
    (folder / "captions.csv").write_text("file_name,caption\nIMG_1.MOV,cook")
    assert instructions(folder, 0, 1, 2) == ["take 2 eggs", "crack them", "cook"]
    assert open_source(folder).problems[0].startswith("subtitles override the caption in captions.csv")


STRETCHES = [{"start": 0, "end": 1, "caption": "take"}, {"start": 1, "end": 3, "caption": "slice"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("IMG_1.json", STRETCHES),
        ("IMG_1.json", {"caption": "cook", "segments": STRETCHES}),
        (
            "IMG_1.json",
            [{"startTime": "0:00", "duration": 1, "text": "take"}, {"from": 1, "to": 3, "text": "slice"}],
        ),
        ("IMG_1.jsonl", "\n".join(map(json.dumps, STRETCHES))),
        ("IMG_1.csv", "Start (s),End (s),Caption\n0,1,take\n1,3,slice"),
        ("captions.json", {"IMG_1.MOV": STRETCHES}),
        ("captions.json", [{"file": "IMG_1.MOV", "captions": STRETCHES}]),
        ("captions.json", {"IMG_1": {"timestamps": [[0, 1], [1, 3]], "sentences": ["take", "slice"]}}),
    ],
)
def test_stretches_in_any_layout(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert (instructions(folder, 9, 10), open_source(folder).problems) == (["take", "slice"], [])


@pytest.mark.parametrize("typed", ["IMG_1.MOV", "monday/IMG_1.MOV", "/home/me/monday/IMG_1.MOV"])
def test_a_table_never_captions_another_folders_clips(make, folder, typed):
    make.video(folder.parent / "monday/IMG_2.MOV", range(12))
    table = f"file,caption\n{typed},pour\nIMG_2.MOV,stir"
    (folder.parent / "monday/captions.csv").write_text(table)
    source = open_source(folder.parent)
    assert [source.sample(episode, 0).observation.instruction for episode in (0, 1)] == ["", "stir"]
    assert "monday/captions.csv names no single video" in source.problems[0]


def test_a_folder_of_annotations_captions_the_videos_beside_it(folder):
    (folder.parent / "annotations").mkdir()
    (folder.parent / "annotations/train.csv").write_text("file,caption\nIMG_1.MOV,pour")
    assert instructions(folder.parent, 0) == ["pour"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file,task,description\nIMG_1,3,wipe, then dry", "wipe, then dry"),
        ("file,description,task\nIMG_1,wipe,task_03", "wipe"),
        ("file,caption,description\nIMG_1,,wipe", "wipe"),
        ("file,task\nIMG_1,3", ""),
    ],
)
def test_a_number_is_no_caption(folder, table, expected):
    (folder / "captions.csv").write_text(table)
    assert (instructions(folder, 0), bool(open_source(folder).problems)) == ([expected], not expected)


@pytest.mark.parametrize("times", ["2,1", "1,1", "-2,1", "4,9", "0,2500", "0,1:75", "nan,2", "1,", "soon,2"])
def test_impossible_times_are_named_and_spoil_no_other_row(folder, times):
    (folder / "captions.csv").write_text(f"file,start,end,caption\nIMG_1,{times},chop\nIMG_1,,,cook")
    source = open_source(folder)
    assert {source.sample(0, frame).observation.instruction for frame in (0, 15, 29)} == {"cook"}
    assert "not used: 1 episode: IMG_1.MOV" in source.problems[0]


def test_a_varying_rate_is_followed_by_time(make, tmp_path):
    # 30 fps for a second, a stall of half a second, then 15 fps.
    times = np.r_[np.arange(30) / 30, 1.5 + np.arange(30) / 15]
    source = open_source(make.video(tmp_path / "a.mp4", range(60), 30, options={"bf": "2"}, times=times))
    assert source.embodiment.human
    assert make.number(source.sample(0, 15).future) == 30
    assert source.sample(0, 7).future is None
    sample = source.sample(0, 39)
    assert sample.observation.time == pytest.approx(2.1)
    assert [make.number(p) for p in sample.observation.history] == [0, 15, 29, 30, 37]
    mixture = Mixture([source], MixtureConfig(), seed=0, needs={"future"})
    for position in range(mixture.windows):
        sample = mixture[position]
        ahead = times[make.number(sample.future)] - times[make.number(sample.observation.images["main"])]
        assert abs(ahead - 1) <= 0.05


def test_broken_videos_and_macos_twins(folder):
    (folder / "._IMG_1.MOV").write_bytes(b"\0\5\x16\7")
    (folder / "day 2").mkdir()
    (folder / "day 2/empty.mp4").touch()
    shutil.copy(folder / "IMG_1.MOV", folder / "day 2/100% {é}: a.mov")
    report = inspect_source(folder)
    assert (report.format, report.episodes, report.frames, report.targets) == ("videos", 3, 60, ["future"])
    assert list(report.skipped) == ["day 2/empty.mp4"]


def test_slow_motion_counts_its_steps_within_the_vocabularys_rates(make, tmp_path):
    source = open_source(make.video(tmp_path / "a.mp4", range(130), 120))
    assert (source.embodiment.steps, make.number(source.sample(0, 3).future)) == (40, 123)


def test_clips_shorter_than_the_horizon_are_refused(make, tmp_path):
    with pytest.raises(ValueError, match="no two frames are 1 s apart"):
        open_source(make.video(tmp_path / "a.mp4", range(5)))


def test_pictures_shrink_to_max_side(make, folder):
    picture = open_source(folder).sample(0, 9, MixtureConfig(max_side=48)).future
    assert (picture.shape, make.number(picture)) == ((8, 48, 3), 19)


def test_video_shrinks_to_the_pixels_that_a_deployed_policy_gets(folder):
    source = open_source(folder)
    whole, small = (source.sample(0, 9, MixtureConfig(max_side=side)).future for side in (None, 41))
    np.testing.assert_array_equal(small, shrunk(whole, 41))
