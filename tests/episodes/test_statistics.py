"""Scales, channel kinds, units and pooling."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinkworld_episodes import (
    ActionChannel,
    InputError,
    Mixture,
    MixtureConfig,
    Scale,
    SourceConfig,
    Statistics,
    open_source,
    open_sources,
    training_statistics,
)
from thinkworld_episodes.sampling import ranges
from thinkworld_episodes.sampling.quantiles import quantiles
from thinkworld_episodes.sampling.statistics import glitches, percentile_statistics
from thinkworld_episodes.sampling.units import check_same_units, check_state_units

ALL = MixtureConfig(validation_fraction=0)
FRAMES = 600
WAVE = np.sin(np.arange(FRAMES) / 15)
NOISE = np.random.default_rng(0).normal(size=FRAMES)


@pytest.fixture
def robot(make, tmp_path):
    """Writes a dataset of equally long episodes, from columns by channel name."""
    numbers = count()

    def write(actions, state=None, episodes=3, cameras=("top",), **options):
        named = {"observation.state": actions if state is None else state, "action": actions}
        columns = {key: np.stack(list(own.values()), 1).astype("f4") for key, own in named.items()}
        lengths = [len(columns["action"]) // episodes] * episodes
        root = tmp_path / f"set{next(numbers)}"
        make.lerobot(root, lengths=lengths, cameras=cameras, columns=columns, **options)
        for key, own in named.items():
            make.edit_info(root, key, names=list(own))
        return root

    return write


def statistics_of(path):
    (statistics,) = training_statistics([open_source(path)], ALL).values()
    return statistics


def changed(column, where, values):
    column = column.copy()
    column[where] = values
    return column


@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    arrays(np.float32, st.tuples(st.integers(1, 150), st.just(2)), elements=st.floats(-1e6, 1e6, width=32))
)
def test_quantiles_equal_numpys(rows):
    found = quantiles(lambda: iter(np.array_split(rows, 3)), (0, 0.01, 0.99, 1))
    np.testing.assert_allclose(
        found, np.quantile(rows.astype(float), (0, 0.01, 0.99, 1), axis=0), 1e-12, 1e-9
    )


def test_scales_are_of_the_training_split_pooled_by_embodiment(make, tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 75, 2)).astype(np.float32)
    for number, own in enumerate(values):
        make.lerobot(tmp_path / f"{number}", cameras=["top"], columns={"state": own, "action": -own[:, :1]})
    sources, config = open_sources([tmp_path]), MixtureConfig()
    mixture = Mixture(sources[:1], config, seed=0, needs={"actions"})
    rows = [(0, 25, 55)[e] + f for _, e, f in map(mixture.locate, range(mixture.windows))]
    assert len(rows) < 75
    trained = values[:, rows].reshape(-1, 2).astype(float)
    low, high = np.percentile(trained, (1, 99), axis=0)

    statistics = training_statistics(sources, config)["robot"]
    np.testing.assert_array_equal(statistics.state.limits, [trained.min(0), trained.max(0)])
    assert (*statistics.actions.low, *statistics.actions.high) == pytest.approx((-high[0], -low[0]))
    assert Statistics.model_validate_json(statistics.model_dump_json()) == statistics
    assert training_statistics(sources, config) == {"robot": statistics}

    assert percentile_statistics(sources, config)["robot"].model_dump(mode="json") == {
        "state": {"low": pytest.approx(low), "high": pytest.approx(high)},
        "actions": {"low": pytest.approx([-high[0]]), "high": pytest.approx([-low[0]])},
    }


def test_every_demonstrated_action_is_learnable_and_reachable(robot):
    channels = {
        "busy": WAVE,
        "opens once": changed(2 + 0.05 * NOISE, slice(50, 54), 60),
        "pulses": changed(0.01 * NOISE, [20, 220, 420], 1),
        "moves once": changed(1e-3 * NOISE, slice(300, 305), [0.2, 0.6, 0.9, 0.6, 0.2]),
        "one frame": changed(0 * WAVE, 5, 1),
        "heavy tails": np.random.default_rng(1).laplace(size=FRAMES) / 100,
        "constant": 0 * WAVE + 0.7,
        "noise": 0.3 + 1e-4 * NOISE,
        "gripper": changed(1 + WAVE / 200, [598, 599], [0.8, 0.5]),
    }
    source = open_source(robot(channels))
    (statistics,), rows = training_statistics([source], ALL).values(), np.stack(list(channels.values()), 1)
    for scale in statistics.actions, statistics.state:
        normal = scale.normalize(rows)
        np.testing.assert_allclose(scale.denormalize(normal), rows, atol=1e-5)
        assert np.abs(normal).max() <= 3 + 1e-5
        # Sensor noise stays small beside the motion, also where there is nothing else.
        assert (normal[100:200, [1, 2, 3, 7]].std(axis=0) < 0.05).all()
    np.testing.assert_array_equal(statistics.actions.limits, np.float32([rows.min(0), rows.max(0)]))
    assert glitches([source], ALL) == []


def test_glitches_change_no_scale_and_are_named(robot):
    spoilt = {
        "one frame": changed(WAVE, 70, 1e4),
        "downwards": changed(WAVE, 0, -8),
        "two frames": changed(WAVE, [300, 301], 40),
        "in each episode": changed(WAVE, [9, 209, 409], 4095),
        "a burst": changed(WAVE, slice(30, 36), 1e30),
    }
    source = open_source(robot(spoilt))
    (statistics,) = training_statistics([source], ALL).values()
    for scale in statistics.state, statistics.actions:
        np.testing.assert_allclose([scale.low, scale.high, *scale.limits], [[-1] * 5, [1] * 5] * 2, atol=2e-3)
    assert np.abs(statistics.offsets.limits).max() < 0.8
    lines = glitches([source], ALL)
    assert len(lines) == 10
    assert "in each episode in the state has a glitch in 3 of its frames" in lines[3]


def test_the_size_of_a_block_changes_no_range(robot, monkeypatch):
    channels = {"a": changed(WAVE, 70, 1e4), "b": np.arange(FRAMES)}
    whole = statistics_of(robot(channels))
    monkeypatch.setattr(ranges, "ROWS_AT_ONCE", 150)
    assert statistics_of(robot(channels)).actions == whole.actions


def test_no_action_of_a_real_robot_is_altered(samples):
    source = open_source(samples / "lerobot_v30_g1_mini")
    rows = source.index.rows(0, int(source.index.starts[-1]))["actions"]
    (statistics,) = training_statistics([source], ALL).values()
    np.testing.assert_allclose(
        statistics.actions.denormalize(statistics.actions.normalize(rows)), rows, atol=1e-6
    )
    assert [channel.state for channel in statistics.channels] == list(range(26))


def test_a_version_1_scale_clips_and_checks_its_width():
    scale = Scale(low=(0, 10), high=(2, 30))
    assert scale.normalize([[0.5, 99]]).tolist() == [[-0.5, 1]]
    assert scale.denormalize([5, -1]).tolist() == [6, 10]
    with pytest.raises(ValueError, match="2 channels"):
        scale.normalize([1.0])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(-100, 100), st.sampled_from([0, 1e-3, 1, 50]), st.floats(1, 1e3), st.floats(0, 1))
def test_a_widened_scale_keeps_its_mapping_and_reaches_the_new_range(low, width, beyond, share):
    old = Scale(low=(low,), high=(low + width,))
    wide = old.widened(Scale(low=(low,), high=(low + width + beyond,)))
    inside, outside = [low + share * width], [low + width + share * beyond]
    assert wide.normalize(inside) == pytest.approx(old.normalize(inside), abs=1e-6)
    assert wide.denormalize(wide.normalize(outside)) == pytest.approx(outside, rel=1e-4, abs=1e-3)
    assert wide.normalize(outside) < 18


def test_channel_kinds_follow_names_and_values(robot):
    other, third = np.cos(np.arange(FRAMES) / 23), np.sin(np.arange(FRAMES) / 7)
    closed = (third > 0).astype(float)
    state = {"elbow.pos": np.roll(WAVE, 2), "q7": other, "idle": 0.5 + 1e-4 * NOISE, "x": 5 + third}
    state |= {"gripper": np.roll(closed, 1), "base.vel": other**2}
    actions = {"gripper": closed, "elbow.cmd": WAVE, "motor": other + 0.01, "idle": 0 * WAVE + 0.52}
    actions |= {"x": np.gradient(third), "base.vel": other**2, "mode": np.arange(FRAMES) // 50 % 3}
    statistics = statistics_of(robot(actions, state))
    assert statistics.channels == (
        ActionChannel(kind="position", state=4),
        ActionChannel(kind="position", state=0, relative=True),
        ActionChannel(kind="position", state=1, relative=True),
        ActionChannel(kind="position", state=2, relative=True),
        ActionChannel(kind="delta"),
        ActionChannel(kind="delta"),
        ActionChannel(kind="other"),
    )
    assert statistics.hold_still([1, 2, 3, 4, 5, 6], [9] * 7).tolist() == [5, 1, 2, 3, 0, 0, 9]

    chunks = [(WAVE[t : min(t + 10, t // 200 * 200 + 200)] - state["elbow.pos"][t]) for t in range(FRAMES)]
    offsets = np.concatenate(chunks)
    assert np.array(statistics.offsets.limits)[:, 0] == pytest.approx([offsets.min(), offsets.max()])


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("lerobot_v30_droid_5hz", ["position"] * 8), ("lerobot_v30_bridge_images", ["delta"] * 6 + ["other"])],
)
def test_channel_kinds_of_real_robots(samples, name, kinds):
    assert [channel.kind for channel in statistics_of(samples / name).channels] == kinds
    assert glitches([open_source(samples / name)], ALL) == []


def test_a_state_that_is_always_withheld_has_no_scale_and_anchors_nothing(robot):
    statistics = statistics_of(SourceConfig(path=robot({"a": WAVE}), withhold=["state"]))
    assert (statistics.state, statistics.offsets) == (None, None)
    assert statistics.channels == (ActionChannel(kind="position", state=0),)


def test_sources_of_one_robot_are_aligned_by_name(robot):
    a, b = WAVE[:30], 10 + WAVE[:30]
    paths = [robot({"a": a, "b": b}, cameras=["one", "two"]), robot({"b": b, "a": a}, cameras=["two", "one"])]
    first, second = open_sources(paths)
    assert first.embodiment == second.embodiment
    np.testing.assert_array_equal(first.sample(0, 3).actions, second.sample(0, 3).actions)
    np.testing.assert_array_equal(first.sample(0, 3).observation.state, second.sample(0, 3).observation.state)
    assert training_statistics([first, second], ALL)["robot"].actions.maximum == pytest.approx(
        (1, 11), abs=0.01
    )


def test_degrees_and_radians_are_not_pooled(robot):
    sources = open_sources([robot({"a": size * WAVE[:90], "b": -size * WAVE[:90]}) for size in (1.4, 80)])
    with pytest.raises(InputError, match="set0 and set1 cannot be in the same unit: a runs from"):
        training_statistics(sources, ALL)


def test_different_embodiments_never_share_a_name(make, tmp_path):
    paths = [
        make.lerobot(tmp_path / f"{i}/set", fps=fps, cameras=["top"]) for i, fps in enumerate((10, 5, 10))
    ]
    with pytest.raises(ValueError, match="open_sources"):
        training_statistics([open_source(path) for path in paths], MixtureConfig())
    sources = open_sources(paths)
    assert [source.embodiment.name for source in sources] == ["robot", "robot-2", "robot"]
    assert [source.name for source in sources] == ["set", "set-2", "set-3"]
    assert sources[1].sample(0, 0).embodiment.name == "robot-2"


JOINTS = ["pan", "lift", "elbow", "roll", "gripper"]
POSE = ["x", "y", "z", "yaw", "gripper"]
RADIANS = [-1, -1.5, 0.4, -1e-3, 0], [1, -0.5, 1.6, 1e-3, 1]
DEGREES = [-57, -86, 23, -0.05, 0], [57, -29, 92, 0.05, 100]
METRES = [-0.2, 0.4, 0.05, -90, 0], [0.2, 0.8, 0.3, 90, 100]
MILLIMETRES = [-200, 400, 50, -1, 0], [200, 800, 300, 1, 1]


@pytest.mark.parametrize(
    ("names", "trained", "state", "refused"),
    [
        (JOINTS, RADIANS, [3, -50, 60, 0, 0.5], True),
        (JOINTS, RADIANS, [0, -1, 1, 0, 80], True),
        (JOINTS, DEGREES, [0.1, -1, 1, 0, 50], True),
        (POSE, METRES, [0, 600, 200, 0, 50], True),
        (POSE, MILLIMETRES, [0, 0.6, 0.2, 0.5, 1], True),
        (JOINTS, RADIANS, [3, 1, -2, 0, 1.2], False),
        (JOINTS, RADIANS, [0, -1, 1, 6.5, 0.5], False),
        (JOINTS, DEGREES, [170, 40, -60, 0, 100], False),
        (JOINTS, DEGREES, [0, -50, 60, 170, 0], False),
        (JOINTS, DEGREES, [0, 0, 0, 0, 0], False),
        (JOINTS, DEGREES, [0, -1, 60, 0, 0], False),
        (JOINTS, ([-1, -1, -1, -1, 0], [1, 1, 1, 1, 0.01]), [0, 0, 0, 0, 100], False),
        (JOINTS, ([-90, -90, -90, -6, 0], [90, 90, 90, 6, 1]), [0, 0, 0, 120, 1], False),
        ("abcdef", ([-80] + [-0.1] * 5, [80] + [0.1] * 5), [0, 40, -60, 20, 90, 30], False),
        ("abcdef", ([-1] * 5 + [0], [1] * 5 + [255]), [5, 40, -60, 20, 9, 30], True),
        (["pan", "lift", "force.z"], ([-1, -1, -1], [1, 1, 1]), [0, 0, 60], False),
        (POSE, METRES, [0.9, 0.1, 1.2, 179, 0], False),
    ],
)
def test_a_state_is_refused_only_for_its_units(names, trained, state, refused):
    if refused:
        with pytest.raises(InputError, match="other units"):
            check_state_units(state, trained, names)
    else:
        check_state_units(state, trained, names)


@pytest.mark.parametrize(
    ("names", "first", "second", "refused"),
    [
        (JOINTS, RADIANS, DEGREES, True),
        (POSE, MILLIMETRES, METRES, True),
        (JOINTS, DEGREES, ([1400, 1000, 2300, 2047, 2000], [2700, 1700, 3100, 2049, 3400]), True),
        (JOINTS, DEGREES, (DEGREES[0], [*DEGREES[1][:4], 1]), True),
        (["dx", "dy"], ([-0.004] * 2, [0.004] * 2), ([-4] * 2, [4] * 2), True),
        (JOINTS, RADIANS, np.multiply(RADIANS, 0.05), False),
        (JOINTS, DEGREES, ([-57, -86, 23, -170, 0], [57, -29, 92, 170, 0.1]), False),
        (JOINTS, DEGREES, np.add(DEGREES, 90), False),
    ],
)
def test_ranges_are_refused_only_for_their_units(names, first, second, refused):
    if refused:
        with pytest.raises(InputError, match="same unit"):
            check_same_units((first, second), ("A", "B"), names)
    else:
        check_same_units((first, second), ("A", "B"), names)
