import json

import numpy as np
import pytest
from PIL import Image

from thinkworld_episodes import Mixture, MixtureConfig, SourceConfig, inspect_source, open_source

QUESTION, ANSWER = "Point to the cup.", "[(0.25, 0.5)]"


def llava(question=f"<image>\n{QUESTION}", answer=ANSWER, **media):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, **(media or {"image": "7.png"})}


def chat(content, **media):
    turns = [("system", "Be brief."), ("user", content), ("assistant", [{"type": "text", "text": ANSWER}])]
    return {"messages": [{"role": role, "content": text} for role, text in turns], **media}


LAYOUTS = {
    "llava.json": json.dumps([llava()], indent=2),
    "after.json": "\ufeff" + json.dumps([llava(f"{QUESTION}\n<image>", image=["images\\7.png"])]),
    "lines.jsonl": "\r\n" + json.dumps(llava()) + "\r\n\r\n",
    "lines.json": json.dumps(llava()) + "\n" + json.dumps(llava()),
    "list.jsonl": json.dumps([llava()], indent=2),
    "wrapped.json": json.dumps({"info": "x", "data": [llava()]}),
    "sharegpt.json": json.dumps([chat(f"<image>{QUESTION}", images=["7.png"])]),
    "parts.jsonl": json.dumps(
        chat([{"type": "image", "image": "7.png"}, {"type": "text", "text": QUESTION}])
    ),
    "api.jsonl": json.dumps(
        chat(
            [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": "file://7.png"}}]
        )
    ),
    "flat.jsonl": json.dumps({"image": "7.png", "question": QUESTION, "answer": ANSWER}),
}


@pytest.fixture
def folder(make, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(10):
        (tmp_path / f"images/{number}.png").write_bytes(make.encoded(number))
    return tmp_path


@pytest.mark.parametrize("name", LAYOUTS)
def test_common_layouts_give_the_same_sample(make, folder, name):
    (folder / name).write_bytes(LAYOUTS[name].encode())
    for path in (folder, folder / name):
        source = open_source(path)
        sample = source.sample(0, 0, MixtureConfig(max_side=16))
        assert (source.targets, source.problems) == ({"answer"}, [])
        assert (sample.observation.instruction, sample.answer) == (QUESTION, ANSWER)
        assert np.array_equal(sample.observation.images["image"], make.picture(7))
        assert sample.future is sample.wrists is sample.actions is sample.observation.state is None


def test_turns_pictures_and_answers_that_are_not_text(make, folder):
    entry = llava("<image><image>How many?", 0, images=["1.png", "2.png"])
    entry["conversations"] += llava("Where?", [[1, 2]])["conversations"]
    source = open_source(make.jsonl(folder / "qa.jsonl", [entry, llava()]))
    asked = source.samples(0, [0, 1])
    assert [(s.observation.instruction, s.answer) for s in asked] == [
        ("How many?", "0"),
        ("Where?", "[[1, 2]]"),
    ]
    assert [make.number(asked[1].observation.images[name]) for name in source.embodiment.cameras] == [1, 2]
    assert list(source.sample(1, 0).observation.images) == ["image"]


@pytest.mark.parametrize(("frames", "shown"), [(21, [0, 5, 10, 15, 20]), (321, list(range(0, 321, 20)))])
def test_a_videos_frames_cover_all_of_it(make, folder, frames, shown):
    make.video(folder / "clip.mp4", range(frames))
    path = make.jsonl(folder / "qa.jsonl", [llava("<video>\nWhat happens?", video="clip.mp4")])
    seen = open_source(path).sample(0, 0).observation
    assert [make.number(p) for p in (*seen.history, seen.images["image"])] == shown


def test_a_photo_is_turned_as_its_viewer_saw_it(make, folder):
    picture = Image.fromarray(make.picture(7))
    (exif := picture.getexif())[0x0112] = 6
    picture.convert("RGBA").save(folder / "7.png", exif=exif)
    sample = open_source(make.jsonl(folder / "qa.jsonl", [llava()])).sample(0, 0)
    assert np.array_equal(sample.observation.images["image"], np.rot90(make.picture(7), -1))


def test_bad_entries_are_skipped_by_line_and_a_new_picture_is_noticed(make, folder):
    (folder / "junk.png").write_text("not a picture")
    bad = [
        llava(image="gone.png"),
        llava(image="junk.png"),
        llava(answer=" "),
        llava(id=1),
        [],
        llava(image="https://a.test/b.png"),
    ]
    path = make.jsonl(folder / "qa.jsonl", [llava(), *bad])
    path.write_text(path.read_text() + '{"image": "7.png", "conver')
    reasons = [reason.split(":")[0].split(" (")[0] for reason in inspect_source(path).skipped.values()]
    assert reasons == [
        "missing image or video",
        "unreadable image",
        "no answered question",
        "no image or video",
        "not a conversation",
        "a URL, not a file",
        "broken line",
    ]
    (folder / "gone.png").write_bytes(make.encoded(1))
    assert "qa.jsonl line 2" not in inspect_source(path).skipped


def test_pictures_in_another_folder(make, folder, tmp_path_factory):
    path = make.jsonl(tmp_path_factory.mktemp("text") / "qa.jsonl", [llava()])
    with pytest.raises(ValueError, match="`media` sets their folder"):
        open_source(path)
    assert open_source(SourceConfig(path=path, media=folder)).episodes == 1


def test_no_picture_is_on_both_sides_of_the_split(make, folder):
    source = open_source(make.jsonl(folder / "qa.jsonl", [llava(image=f"{i % 10}.png") for i in range(40)]))
    sides = []
    for split in ("train", "validation"):
        mixture = Mixture(
            [source], MixtureConfig(validation_fraction=0.3), seed=0, needs={"answer"}, split=split
        )
        sides.append({make.number(mixture[i].observation.images["image"]) for i in range(mixture.windows)})
    assert sides[1]
    assert sides[0] == set(range(10)) - sides[1]


@pytest.mark.parametrize(("text", "cause"), [("[{", "not valid JSON"), ("[" * 10**5, "nested too deeply")])
def test_a_file_that_is_not_json_is_refused(folder, text, cause):
    (folder / "qa.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        open_source(folder / "qa.json")
    with pytest.raises(ValueError, match=cause):
        open_source(folder)


def test_a_lost_question_is_skipped_but_a_bare_picture_is_not(make, folder):
    path = make.jsonl(folder / "qa.jsonl", [llava(None), llava(""), llava("<image>")])
    assert list(inspect_source(path).skipped) == ["qa.jsonl line 1", "qa.jsonl line 2"]
