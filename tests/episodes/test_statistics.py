import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinkworld_episodes import (
    Mixture,
    MixtureConfig,
    Scale,
    Statistics,
    open_source,
    open_sources,
    training_statistics,
)
from thinkworld_episodes.sampling.statistics import quantiles


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    arrays(np.float32, st.tuples(st.integers(1, 150), st.just(2)), elements=st.floats(-1e6, 1e6, width=32))
)
def test_quantiles_equal_numpys(rows):
    found = quantiles(lambda: iter(np.array_split(rows, 3)), (0, 0.01, 0.99, 1))
    np.testing.assert_allclose(
        found, np.quantile(rows.astype(float), (0, 0.01, 0.99, 1), axis=0), 1e-12, 1e-9
    )


def test_percentiles_are_of_the_training_split_pooled_by_embodiment(make, tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 75, 2)).astype(np.float32)
    for number, own in enumerate(values):
        make.lerobot(tmp_path / f"{number}", cameras=["top"], columns={"state": own, "action": -own[:, :1]})
    sources, config = open_sources([tmp_path]), MixtureConfig()
    mixture = Mixture(sources[:1], config, seed=0, needs={"actions"})
    rows = [(0, 25, 55)[e] + f for _, e, f in map(mixture.locate, range(mixture.windows))]
    assert len(rows) < 75
    (name, statistics), *others = training_statistics(sources, config).items()
    expected = np.percentile(values[:, rows].reshape(-1, 2).astype(float), (1, 99), axis=0)
    assert (name, others) == ("robot", [])
    np.testing.assert_allclose([statistics.state.low, statistics.state.high], expected, 1e-12)
    assert statistics.actions.low == pytest.approx([-expected[1, 0]])
    assert Statistics.model_validate_json(statistics.model_dump_json()) == statistics
    assert training_statistics(sources, config)[name] == statistics


def test_constant_and_rarely_used_channels_survive(make, tmp_path):
    actions = np.c_[np.full(300, 0.7), np.arange(300) == 5].astype(np.float32)
    source = open_source(make.lerobot(tmp_path, lengths=[300], cameras=["top"], columns={"action": actions}))
    statistics = training_statistics([source], MixtureConfig())["robot"]
    normal = statistics.actions.normalize(actions)
    assert (statistics.state, normal[4:6].tolist()) == (None, [[0, -1], [0, 1]])
    assert np.array_equal(statistics.actions.denormalize(normal), actions)


def test_a_scale_clips_and_checks_its_width():
    scale = Scale(low=(0, 10), high=(2, 30))
    assert scale.normalize([[0.5, 99]]).tolist() == [[-0.5, 1]]
    assert scale.denormalize([0, -1]).tolist() == [1, 10]
    with pytest.raises(ValueError, match="2 channels"):
        scale.normalize([1.0])


def test_different_bodies_never_share_a_name(make, tmp_path):
    paths = [
        make.lerobot(tmp_path / f"{i}/set", fps=fps, cameras=["top"]) for i, fps in enumerate((10, 5, 10))
    ]
    with pytest.raises(ValueError, match="open_sources"):
        training_statistics([open_source(path) for path in paths], MixtureConfig())
    sources = open_sources(paths)
    assert [source.embodiment.name for source in sources] == ["robot", "robot-2", "robot"]
    assert [source.name for source in sources] == ["set", "set-2", "set-3"]
    assert sources[1].sample(0, 0).embodiment.name == "robot-2"
