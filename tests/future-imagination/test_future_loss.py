import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import huber

from future_imagination import feature_metrics, future_loss, pca_colors

WEIGHT = 0.25 * 21.792413


@pytest.mark.parametrize(
    ("predicted", "target", "expected"),
    [
        ([3.0, 4.0], [6.0, 8.0], 0.0),
        ([2.0, 0.0], [0.0, 5.0], 1 + WEIGHT * 0.995),
        ([3.0, 4.0], [4.0, 3.0], 0.04 + WEIGHT * 0.195),
        # Inside beta, SmoothL1 is |z - z*|^2 / (2 beta), and for unit vectors |z - z*|^2 = 2 (1 - cos).
        ([1.0, 0.0], [np.cos(0.008), np.sin(0.008)], (1 - np.cos(0.008)) * (1 + WEIGHT * 50)),
    ],
)
def test_one_patch_by_hand(predicted, target, expected):
    loss = future_loss(torch.tensor([[predicted]]), torch.tensor([[target]]))
    assert loss.item() == pytest.approx(expected, rel=1e-5, abs=2e-7)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([(3,), (3, 4)]), st.sampled_from([0.02, 1.0]))
def test_matches_scipy_on_the_valid_patches(seed, mask_shape, distance):
    random = np.random.default_rng(seed)
    predicted = random.normal(size=(3, 4, 16))
    target = predicted + distance * random.normal(size=predicted.shape)
    valid = random.random(mask_shape) < 0.6
    valid.flat[0] = True
    z, goal = (x[valid] / np.linalg.norm(x[valid], axis=-1, keepdims=True) for x in (predicted, target))
    expected = np.mean(1 - (z * goal).sum(-1) + WEIGHT * (huber(0.01, z - goal) / 0.01).mean(-1))
    target[~valid] = np.nan
    inputs = [torch.tensor(x, requires_grad=True) for x in (predicted, target)]
    loss = future_loss(*inputs, torch.from_numpy(valid))
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    loss.backward()
    assert inputs[1].grad is None
    assert inputs[0].grad[valid].abs().sum() > 0 and not inputs[0].grad[~valid].any()


@pytest.mark.parametrize("batch", [0, 2])
def test_nothing_valid_gives_a_differentiable_zero(batch):
    predicted = torch.randn(batch, 4, 8, requires_grad=True)
    loss = future_loss(predicted, torch.zeros(batch, 4, 8), torch.zeros(batch, dtype=torch.bool))
    loss.backward()
    assert loss == 0 and not predicted.grad.any()


def test_the_loss_is_fp32_under_autocast():
    predicted, target = torch.randn(2, 2, 4, 64).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        loss = future_loss(predicted, target)
    assert torch.equal(loss, future_loss(predicted.float(), target.float()))


def test_shapes_that_would_broadcast_are_refused():
    x = torch.ones(2, 4, 8)
    for arguments in ((x, x[:1]), (x[0], x[0]), (x, x, torch.ones(4).bool()), (x, x, torch.ones(2))):
        with pytest.raises(ValueError, match="must"):
            future_loss(*arguments)


def test_metrics_by_hand():
    def at_cosine(*cosines):
        return torch.tensor([[[c, (1 - c * c) ** 0.5] for c in cosines]])

    future = at_cosine(1, 1, 1, 1, 1)
    current, predicted = at_cosine(1, 0.1, 0.9, 0.5, 1), at_cosine(1, 0.2, 0.9, 0.6, 0.8)
    assert feature_metrics(predicted, future, current) == pytest.approx((0.7, 0.4))
    valid = torch.tensor([[True, False, True, True, True]])
    assert feature_metrics(predicted, future, current, valid) == pytest.approx((0.825, 0.6))


def test_pca_colors_follow_the_singular_vectors_of_all_maps_together():
    torch.manual_seed(0)
    first, second = torch.randn(2, 3, 16, 6) * torch.tensor([8, 4, 2, 1, 0.5, 0.1])
    pictures = pca_colors(first, second, 5 * first[1])
    assert [picture.shape for picture in pictures] == [(3, 4, 4, 3), (3, 4, 4, 3), (4, 4, 3)]
    assert pictures[0].dtype == torch.uint8
    assert (pictures[0][1].int() - pictures[2]).abs().max() <= 1

    rows = torch.cat([first, second, first[1:2]]).flatten(0, 1).numpy()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    scores = np.linalg.svd(rows - rows.mean(axis=0))[0]
    colors = torch.cat([picture.reshape(-1, 3) for picture in pictures]).numpy()
    assert all(abs(np.corrcoef(colors[:, i], scores[:, i])[0, 1]) > 0.999 for i in range(3))


def test_pca_colors_of_a_blank_scene_and_of_bad_maps():
    assert len(pca_colors(torch.ones(9, 2))[0].unique()) == 1
    for maps in ((), (torch.ones(5, 8),), (torch.ones(4, 8), torch.ones(4, 6)), (torch.ones(4, 8) / 0,)):
        with pytest.raises(ValueError):
            pca_colors(*maps)


def test_pca_colors_of_wide_maps_are_exact_and_leave_the_global_generator_alone():
    torch.manual_seed(0)
    features = torch.randn(196, 400) / torch.arange(1, 401).sqrt()
    state = torch.get_rng_state()
    (picture,) = pca_colors(features)
    assert torch.equal(torch.get_rng_state(), state)
    rows = torch.nn.functional.normalize(features).numpy()
    scores = np.linalg.svd(rows - rows.mean(axis=0))[0]
    assert all(abs(np.corrcoef(picture[..., i].flatten(), scores[:, i])[0, 1]) > 0.995 for i in range(3))
    torch.manual_seed(1)
    assert torch.equal(pca_colors(features)[0], picture)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("valid", [[True, False], [[True, False, True], [False, False, True]]])
def test_what_is_masked_out_reaches_no_loss_gradient_or_metric(poison, valid):
    maps, valid = torch.randn(3, 2, 3, 8, generator=torch.Generator().manual_seed(0)), torch.tensor(valid)

    def results():
        predicted = maps[0].clone().requires_grad_()
        loss = future_loss(predicted, maps[1], valid)
        return loss, torch.autograd.grad(loss, predicted), feature_metrics(*maps, valid)

    clean = results()
    maps[:, ~valid] = poison
    torch.testing.assert_close(results(), clean, atol=0, rtol=0)
