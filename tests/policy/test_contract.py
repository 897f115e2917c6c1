"""The contract between data, checkpoint and robot: the manifest, `adopt`, relative actions and bounds."""

import json
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from thinkworld_episodes import (
    ActionChannel,
    InputError,
    LeRobotWriter,
    MixtureConfig,
    Observation,
    Scale,
    SourceConfig,
    Statistics,
    open_source,
    open_sources,
    training_statistics,
)
from thinkworld_episodes.sampling.statistics import percentile_statistics
from thinkworld_policy import AugmentationConfig, Manifest, Policy, StageRecord
from thinkworld_policy.checkpoint.adoption import adopt
from thinkworld_policy.processing.actions import ActionSpace

CONFIG = MixtureConfig(validation_fraction=0.3)
FILE = """
setup = "our lab's arm"
control = "absolute joint"
cameras = ["side", "front"]
horizon = 0.5
"""


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKWORLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Writes a robot whose channels are sine waves, and whose actions lead its state by a frame."""
    root, numbers = tmp_path_factory.mktemp("data"), count()

    def write(size=1.0, names="abc", cameras=("front", "side"), kind="my_arm", episodes=range(3)):
        folder, rng = root / f"set{next(numbers)}", np.random.default_rng(0)
        names = {"state_names": list(names), "action_names": list(names)}
        with LeRobotWriter(folder, fps=8, robot_type=kind, cameras=list(cameras), **names) as writer:
            for episode in episodes:
                phases = [ord(name) for name in names["state_names"]]
                rows = size * np.sin(np.arange(25)[:, None] / 4 + phases + episode)
                images = {camera: rng.integers(1, 255, (24, 16, 16, 3), dtype=np.uint8) for camera in cameras}
                writer.add_episode(images=images, state=rows[:-1], actions=rows[1:], task="open the drawer")
        return folder

    return write


@pytest.fixture(scope="module")
def data(record):
    return record()


@pytest.fixture(scope="module")
def trained(make_model, data):
    """Gives a model the manifest that training on `data` with an embodiment file would have left."""
    model = make_model()
    untrained = model.manifest

    def make(version=2, text=FILE, relative=False):
        (file := data.parent / "lab.toml").write_text(text)
        sources = open_sources([SourceConfig(path=data, embodiment=file)])
        measure = training_statistics if version == 2 else percentile_statistics
        changes = {"embodiments": untrained.embodiments | {"lab": sources[0].embodiment}, "max_side": 12}
        changes |= {"statistics": untrained.statistics | measure(sources, CONFIG), "acts_for": ("arm", "lab")}
        manifest = untrained.model_copy(update=changes | {"relative_actions": relative})
        model.manifest = manifest.with_split(sources, CONFIG) if version == 2 else manifest
        assert Manifest.model_validate_json(model.manifest.model_dump_json()) == model.manifest
        return model

    return make


def observe(state):
    images = {name: np.full((16, 16, 3), ord(name[0]), np.uint8) for name in ("front", "side")}
    return Observation(images, "open the drawer", np.float32(state))


def test_a_version_1_manifest_opens_and_means_the_same(model, make_sample):
    keys = "prompt target future_queries embodiments pretrained max_side thinks acts_for environments"
    stored = json.loads(model.manifest.model_dump_json(include=set(keys.split())))
    scales = {
        "state": {"low": [-1, 0, 0], "high": [1, 10, 1]},
        "actions": {"low": [100, 0], "high": [200, 1]},
    }
    manifest = Manifest.model_validate(stored | {"version": 1, "statistics": {"arm": scales}})
    assert manifest == model.manifest
    assert (manifest.version, manifest.history, manifest.relative_actions) == (2, (), False)
    assert not manifest.expert_is_stale

    space = model.processor.action_space(manifest.robot())
    assert space.encode([[900, 0.75]], None).tolist() == [[1, 0.5]]
    assert space.decode([[-7, 0.5]], [0, 0, 0]).tolist() == [[100, 0.75]]


@pytest.mark.parametrize(
    ("acts_for", "stages", "stale"),
    [
        ((), ["vlm"], False),
        (("arm",), ["vlm"], True),
        (("arm",), ["vlm", "expert"], False),
        (("arm",), ["expert", "vlm", "future_head"], True),
        (("arm",), ["expert", "vlm", "vlm expert"], False),
    ],
)
def test_an_expert_is_stale_once_the_vlm_has_moved_under_it(model, acts_for, stages, stale):
    manifest = model.manifest.model_copy(update={"acts_for": acts_for})
    for parts in stages:
        manifest = manifest.with_stage(StageRecord(stage="any", steps=1, losses=(), trained=parts.split()))
    assert manifest.expert_is_stale == stale


def test_held_out_episodes_are_known_by_their_content(model, record, data, tmp_path):
    source = open_source(data)
    assert model.manifest.held_out_episodes(source) is None
    manifest = model.manifest.with_split([source], MixtureConfig())
    (held,) = manifest.held_out_episodes(source)
    assert manifest.held_out_episodes(open_source(shutil.copytree(data, tmp_path / "moved"))) == [held]

    grown = open_source(record(names="cab", episodes=[7, 0, 1, 2]))
    assert manifest.held_out_episodes(grown) == [0, 1 + held]
    later = manifest.with_split([source], MixtureConfig(validation_fraction=0.99))
    assert later.held_out_episodes(source) == [held]
    assert manifest.with_split([grown], MixtureConfig(validation_fraction=0)).held_out_episodes(source) == []


@pytest.mark.parametrize(("version", "relative"), [(1, False), (2, False), (2, True)])
def test_more_data_of_a_known_robot_changes_no_action(trained, record, version, relative):
    model = trained(version, relative=relative)
    old, observation = model.manifest, observe([0.1, 0.2, 0])
    before = Policy(model, "lab").infer(observation)
    new = record(0.3, names="cab", cameras=("extra", "front", "side"))
    model.manifest, (source,), config = adopt(old, open_sources([new]), CONFIG)

    np.testing.assert_array_equal(Policy(model).infer(observation), before)
    assert (model.manifest.embodiments, model.manifest.acts_for) == (old.embodiments, old.acts_for)
    assert (config.max_side, config.history_frames) == (12, 4)
    sample = source.sample(0, 0, config)
    assert (sample.embodiment, list(sample.observation.images)) == (old.embodiments["lab"], ["side", "front"])
    expected = 0.3 * np.sin(np.arange(1, 5)[:, None] / 4 + [97, 98, 99])
    np.testing.assert_allclose(sample.actions, expected, atol=1e-6)
    assert sample.future_id[-1] == 4
    assert "extra" in source.problems[-1]


@pytest.mark.parametrize(("version", "relative"), [(1, False), (2, True)])
def test_data_outside_the_old_range_is_learnable(trained, record, version, relative):
    model, wide = trained(version, relative=relative), record(5)
    old, robot = model.processor, model.manifest.embodiments["lab"]
    model.manifest, (source,), _ = adopt(
        model.manifest, open_sources([wide]), MixtureConfig(validation_fraction=0)
    )

    for frame in range(0, 24, 3):
        sample = source.sample(0, frame)
        targets = model.processor.example(sample, 0, {"actions"}).actions
        commands = model.processor.commands(targets, robot, sample.observation.state)
        np.testing.assert_allclose(commands, sample.actions, atol=1e-4)
        assert np.abs(targets).max() < 5

    def tokens(processor, state):
        return processor.prompt(observe(state), robot).ids.tolist()

    assert tokens(old, [3, 0, 0]) == tokens(old, [4, 0, 0])
    assert tokens(model.processor, [3, 0, 0]) != tokens(model.processor, [4, 0, 0])
    assert tokens(model.processor, [0.9, -1, 0]) == tokens(old, [0.9, -1, 0])
    normal, state = np.full((4, 3), 0.5), [0.1, 0.2, 0]
    np.testing.assert_array_equal(
        model.processor.commands(normal, robot, state), old.commands(normal, robot, state)
    )


def test_the_embodiment_file_need_not_be_given_again(trained, data):
    model = trained(text=FILE + 'actions = "action[1:3]"\naction_names = ["lift", "grip"]')
    manifest, (source,), _ = adopt(model.manifest, open_sources([data]), CONFIG)
    assert source.embodiment == model.manifest.embodiments["lab"]
    assert manifest.statistics == model.manifest.statistics


def test_other_units_are_refused_and_other_robots_are_added(trained, record):
    model = trained()
    with pytest.raises(InputError, match="same unit"):
        adopt(model.manifest, open_sources([record(57.3)]), CONFIG)

    others = open_sources([record(57.3, kind="arm"), record(0.5, cameras=("top",))])
    manifest, (other, variant), _ = adopt(model.manifest, others, CONFIG)
    assert (other.embodiment.name, variant.embodiment.name) == ("arm-2", "lab-2")
    assert manifest.embodiments.items() >= model.manifest.embodiments.items()
    assert manifest.statistics["arm-2"].state.high[0] == pytest.approx(57.3, rel=0.01)
    assert variant.embodiment.setup == "our lab's arm"
    assert manifest.statistics["lab-2"].actions == model.manifest.statistics["lab"].actions


def test_relative_targets_need_no_state_in_the_prompt(trained, data):
    model = trained(relative=True)

    def read(withhold):
        return adopt(model.manifest, open_sources([SourceConfig(path=data, withhold=withhold)]), CONFIG)[1][0]

    shown, withheld = read([]).sample(0, 5), read(["state"]).sample(0, 5)
    expected = model.manifest.statistics["lab"].offsets.normalize(shown.actions - shown.observation.state)
    dropout = AugmentationConfig(state_dropout=1, history_dropout=1, wrist_dropout=0, images=False)
    examples = model.processor.example(shown, 0, {"actions"}, dropout), model.processor.example(withheld, 0)
    for example in examples:
        np.testing.assert_allclose(example.actions, expected, atol=1e-5)
    bare = replace(shown.observation, state=None, history=())
    assert examples[0].prompt.ids.tolist() == model.processor.prompt(bare, shown.embodiment).ids.tolist()


def test_a_relative_policy_keeps_committed_steps_and_refuses_other_units(trained):
    policy, remaining = Policy(trained(relative=True), "lab"), [[0.9, -0.9, 0.1], [0.8, -0.8, 0.2], [0, 0, 0]]
    actions = policy.infer(observe([-0.9, 0.9, 0]), remaining=remaining, committed=2)
    np.testing.assert_allclose(actions[:2], remaining[:2], atol=1e-6)
    with pytest.raises(InputError, match="other units"):
        policy.infer(observe([100, 600, 200]))
    assert np.abs(policy.infer(observe([2, 0, 0]))).max() <= 2


def test_commands_stay_in_the_demonstrated_range_or_where_the_robot_is():
    channels = ActionChannel(kind="position", state=1, relative=True), ActionChannel(kind="delta")
    scale = Scale(low=(0, -1), high=(8, 1), minimum=(0, -2), maximum=(10, 2))
    space = ActionSpace(scale, channels, Scale(low=(-1,), high=(1,), minimum=(-3,), maximum=(3,)))
    normal = [[0, 0], [0.5, 1.5], [99, 99], [-99, -99]]
    assert space.decode(normal, [50, 9]).tolist() == [[9, 0], [9.5, 1.5], [10, 2], [6, -2]]
    assert space.decode(normal, [50, 12]).tolist() == [[12, 0], [12, 1.5], [12, 2], [9, -2]]
    assert replace(space, offsets=None).decode(normal, [50, 12])[:, 0].tolist() == [4, 6, 12, 0]


def test_a_policy_that_never_saw_a_state_is_shown_none(make_model, make_sample):
    model, observation = make_model(), make_sample().observation
    statistics = {"arm": Statistics(actions=model.manifest.statistics["arm"].actions)}
    model.manifest = model.manifest.model_copy(update={"statistics": statistics})
    np.testing.assert_array_equal(
        Policy(model).infer(observation), Policy(model).infer(replace(observation, state=None))
    )
