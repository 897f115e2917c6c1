import multiprocessing
import os
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import Mixture, MixtureConfig, SourceConfig, open_source, open_sources, wrist_paths
from thinkworld_episodes.media.frame_cache import FRAMES
from thinkworld_episodes.sampling.order import Interleaving, shuffled, shuffled_in_groups

ALL = {"future", "wrists", "actions"}
WHOLE = MixtureConfig(validation_fraction=0)
quick = settings(derandomize=True, max_examples=100, deadline=None)


@pytest.fixture(scope="module")
def roots(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    pose = np.c_[np.arange(400), np.tile([0, 0, 0, 0, 0, 1], (400, 1))]
    columns = {"observation.state": pose[:, :4], "observation.pose": pose, "action": pose[:, :4]}
    simulated = {"fps": 20, "cameras": ["main"], "robot_type": "metaworld"}
    return {
        "robot": make.lerobot(folder / "robot"),
        "simulated": make.lerobot(folder / "simulated", lengths=[10] * 40, columns=columns, **simulated),
        "human": make.video(folder / "human/a.mp4", range(300)).parent,
    }


def shown(make, sample):
    pictures = (*sample.observation.history, *sample.observation.images.values(), sample.future)
    return [None if picture is None else make.number(picture) for picture in pictures]


def places(mixture, count):
    return [mixture.locate(position)[1:] for position in range(count)]


@quick
@given(st.integers(1, 300), st.integers(0, 2**64), st.integers(1, 6), st.integers(1, 40))
def test_every_pass_is_a_permutation(count, key, size, stride):
    drawn = [shuffled_in_groups(turn, count, key, size, stride) for turn in range(3 * count)]
    assert all(sorted(drawn[i : i + count]) == list(range(count)) for i in range(0, 3 * count, count))


def test_groups_stay_whole_after_a_pass_of_any_length():
    drawn = np.array([shuffled_in_groups(turn, 1203, 1, 4, 10) for turn in range(4 * 1203)]).reshape(-1, 4)
    assert (np.diff(drawn) % 1203 == 10).all(axis=1).mean() > 0.99


@pytest.mark.parametrize("count", [5, 37])
def test_shuffles_are_even(count):
    keys = np.random.default_rng(0).integers(0, 2**63, 3000).tolist()
    steps = Counter((shuffled(1, count, key) - shuffled(0, count, key)) % count for key in keys)
    expected = len(keys) / (count - 1)
    assert all(abs(steps[step] - expected) < 5 * expected**0.5 for step in range(1, count))


@quick
@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=9), st.integers(0, 99))
def test_interleaving_counts_turns_and_keeps_proportions(weights, key):
    dealt, turns = Interleaving(weights, key), Counter()
    for position in range(300):
        source, turn = dealt[position]
        assert turn == turns[source]
        turns[source] += 1
    assert all(abs(turns[i] - 300 * weight / sum(weights)) <= 3 for i, weight in enumerate(weights))


def test_only_windows_with_a_needed_target_are_drawn_once_a_pass(roots):
    source = open_source(roots["robot"])
    for needs, short in (({"future"}, 10), ({"future", "actions"}, 0)):
        mixture = Mixture([source], WHOLE, seed=1, needs=needs)
        expected = [(e, f) for e, length in enumerate((25, 30, 20)) for f in range(length - short)]
        drawn = places(mixture, 2 * len(expected))
        first, second = drawn[: len(expected)], drawn[len(expected) :]
        assert sorted(first) == sorted(second) == expected
        assert expected != first != second
    nothing = Mixture([source], WHOLE, seed=1, needs={"wrists"})
    assert (bool(nothing), nothing.sources) == (False, [])
    with pytest.raises(ValueError, match="not a target"):
        Mixture([source], WHOLE, seed=1, needs={"action"})


@settings(quick, max_examples=20)
@given(st.floats(0, 1.5), st.sampled_from([1, 4]))
def test_thinning_keeps_evenly_spread_windows_at_most_three_frames_apart_at_20_hz(roots, share, neighbours):
    sources, config = [open_source(roots["simulated"])], WHOLE.model_copy(update={"neighbours": neighbours})
    whole = Mixture(sources, config, seed=0, needs={"actions"})
    thinned = Mixture(sources, config, seed=0, needs={"actions"}, share=share)
    everything, count = sorted(places(whole, whole.windows)), thinned.drawn_windows
    assert count == min(whole.windows, np.ceil(max(share * whole.windows, whole.windows / 3)))
    gaps = np.diff(sorted(map(everything.index, places(thinned, count))))
    assert gaps.min() >= max(1, gaps.max() - 1) and gaps.max() <= 3
    assert set(places(thinned, 3 * count)) == set(places(thinned, count))


def test_a_slow_source_is_never_thinned(make, tmp_path):
    mixture = Mixture(
        [open_source(make.lerobot(tmp_path / "slow", fps=5))], WHOLE, seed=0, needs=ALL, share=0.1
    )
    assert mixture.drawn_windows == mixture.windows > 1


def test_a_sample_depends_only_on_the_seed_and_its_position(make, roots):
    sources = open_sources(roots.values())
    mixture = Mixture(sources, WHOLE, seed=3, needs=ALL)
    positions = [*range(60), 2**40, np.int64(2**62)]
    in_order = [shown(make, mixture[position]) for position in positions]
    resumed = pickle.loads(pickle.dumps(mixture))
    for place in np.random.default_rng(0).permutation(len(positions)):
        source, episode, frame = mixture.locate(positions[place])
        assert (
            shown(make, resumed[positions[place]])
            == in_order[place]
            == shown(make, source.sample(episode, frame))
        )
    assert places(Mixture(sources, WHOLE, seed=4, needs=ALL), 60) != places(mixture, 60)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_share_no_file_position(make, roots):
    mixture = Mixture(open_sources(roots.values()), WHOLE, seed=0, needs=ALL)
    expected = [shown(make, mixture[position]) for position in range(80)]

    def work():
        os._exit([shown(make, mixture[position]) for position in range(80)] != expected)

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    assert [shown(make, mixture[position]) for position in range(80)] == expected
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_neighbours_share_their_history(roots):
    mixture = Mixture([open_source(roots["human"])], WHOLE, seed=0, needs=ALL)
    samples = [mixture[position] for position in range(100)]
    pictures = [picture for sample in samples for picture in sample.observation.history]
    assert len({id(picture) for picture in pictures}) < 0.45 * len(pictures)
    assert not pictures[0].flags.writeable


def test_the_split_is_by_episode_and_ignores_the_seed(make, roots, tmp_path):
    source, config = open_source(roots["simulated"]), MixtureConfig(validation_fraction=0.25)

    def episodes(source, split, seed=0, config=config):
        mixture = Mixture([source], config, seed=seed, needs=ALL, split=split)
        return {episode for episode, _ in places(mixture, mixture.windows)}

    held_out = episodes(source, "validation")
    assert 4 <= len(held_out) <= 16
    assert episodes(source, "train", seed=9) == set(range(40)) - held_out
    partial = open_source(SourceConfig(path=roots["simulated"], exclude=list(range(30, 40))))
    assert episodes(partial, "validation") == held_out & set(range(30))
    most = MixtureConfig(validation_fraction=0.999)
    assert episodes(open_source(roots["human"]), "train", config=most) == {0}
    assert len(episodes(open_source(roots["robot"]), "train", config=most)) == 1


def test_weights_human_fraction_and_filters(roots):
    def shares(weights=(None,) * 3, **changes):
        sources = open_sources(
            SourceConfig(path=p, weight=w) for p, w in zip(roots.values(), weights, strict=True)
        )
        mixture = Mixture(sources, MixtureConfig(**changes), seed=0, needs=ALL)
        counts = Counter(mixture.locate(position)[0].name for position in range(2000))
        return [counts[name] / 2000 for name in roots]

    roots_of_hours = np.sqrt([7.5, 20, 30])
    assert shares() == pytest.approx(roots_of_hours / roots_of_hours.sum(), abs=0.005)
    assert shares((1, 3, 0)) == pytest.approx([0.25, 0.75, 0], abs=0.005)
    assert shares((1, 3, 9), human_fraction=0.2) == pytest.approx([0.2, 0.6, 0.2], abs=0.005)
    assert shares((1, 1, 1), max_fps=10) == pytest.approx([0.5, 0, 0.5], abs=0.005)
    assert shares((0, 0, 1), human_fraction=0.2) == [0, 0, 1]


def test_withheld_targets_and_no_future_frame(roots):
    source = open_source(SourceConfig(path=roots["simulated"], withhold=["wrists", "actions"]))
    sample = Mixture([source], WHOLE, seed=0, needs=ALL)[0]
    assert (sample.wrists, sample.actions, sample.future is None) == (None, None, False)
    assert "wrists (withheld)" in source.summary()
    assert Mixture([source], WHOLE, seed=0, needs=ALL, load_future=False)[0].future is None


def test_wrist_paths_are_distinct_training_windows_and_decode_nothing(roots, monkeypatch):
    sources, config = open_sources(roots.values()), MixtureConfig(validation_fraction=0.25)
    monkeypatch.delattr("thinkworld_episodes.source.read_clip")
    mixture = Mixture(sources, config, seed=0, needs={"wrists"})
    steps = sources[1].embodiment.steps
    rows = [path.poses[:, 0, 0].tolist() for path in wrist_paths(sources, config, count=10**6, seed=0)]
    firsts = sorted(10 * episode + frame for episode, frame in places(mixture, mixture.windows))
    assert sorted(rows) == [list(range(first, first + steps + 1)) for first in firsts]
    assert len(list(wrist_paths(sources, config, count=7, seed=0))) == 7


def test_the_frame_cache_is_bounded_and_changes_no_sample(make, roots, monkeypatch):
    source = open_source(roots["robot"])

    def run(megabytes):
        config = MixtureConfig(validation_fraction=0, neighbours=1, frame_cache_mb=megabytes)
        mixture = Mixture([source], config, seed=0, needs=ALL)
        return [shown(make, mixture[position]) for position in range(75)]

    expected = run(0)
    assert run(0.1) == expected
    assert 0 < FRAMES.bytes <= 0.1 * 2**20
    assert run(10) == expected
    monkeypatch.delattr("thinkworld_episodes.source.read_clip")
    assert run(10) == expected


def test_with_no_setting_a_source_is_decoded_once_if_it_fits(roots, monkeypatch):
    source, cache = open_source(roots["robot"]), type(FRAMES)()
    monkeypatch.setattr("thinkworld_episodes.source.FRAMES", cache)
    with monkeypatch.context() as patch:
        frame = next(iter(source.sample(0, 0, MixtureConfig(frame_cache_mb=0)).observation.images.values()))
        patch.setattr("thinkworld_episodes.source.default_limit", lambda: 10 * frame.nbytes)
        source.sample(0, 0, MixtureConfig())
        assert cache.bytes == 0
    first = source.sample(0, 0, MixtureConfig())
    monkeypatch.delattr("thinkworld_episodes.source.read_clip")
    assert source.sample(0, 0, MixtureConfig()).future is first.future


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts Linux's descriptors")
def test_open_files_stay_few(make, tmp_path):
    source = open_source(make.lerobot(tmp_path, "v2.1", lengths=[2] * 30))
    before = len(list(Path("/proc/self/fd").iterdir()))
    for episode in range(30):
        source.sample(episode, 0)
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 18
