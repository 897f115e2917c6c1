import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from action_expert import ActionExpert

WIDTH, BLOCKS, HEADS, MLP, TIME, CONTEXT = 16, 3, 2, 24, 8, 12


def molmoact2_shapes(width=WIDTH, blocks=BLOCKS, mlp=MLP, time=TIME, context=CONTEXT):
    """The tensors of a MolmoAct2 export, written out apart from the importer."""
    linears = {
        "time_embed.1": (width, time),
        "time_embed.3": (width, width),
        "action_embed": (width, 32),
        "final_layer.modulation.linear": (2 * width, width),
        "final_layer.linear": (32, width),
    }
    for n in range(blocks):
        linears |= {
            f"blocks.{n}.self_attn.qkv": (3 * width, width),
            f"blocks.{n}.self_attn.out_proj": (width, width),
            f"blocks.{n}.cross_attn.q_proj": (width, width),
            f"blocks.{n}.cross_attn.out_proj": (width, width),
            f"blocks.{n}.mlp.gate_proj": (mlp, width),
            f"blocks.{n}.mlp.up_proj": (mlp, width),
            f"blocks.{n}.mlp.down_proj": (width, mlp),
            f"blocks.{n}.modulation.linear": (9 * width, width),
        }
    shapes = {"context_k_proj.weight": (width, context), "context_v_proj.weight": (width, context)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


@pytest.fixture
def export_shapes():
    return molmoact2_shapes


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {name: 0.25 * torch.randn(shape) for name, shape in molmoact2_shapes().items()}


@pytest.fixture
def export(tmp_path, weights):
    """Write a one-file MolmoAct2 checkpoint; keyword arguments change its action_expert_config."""

    def write(prefix="model.action_expert.", **changes):
        folder = tmp_path / "molmoact2"
        folder.mkdir(exist_ok=True)
        expert = {"hidden_size": WIDTH, "num_layers": BLOCKS, "num_heads": HEADS} | changes
        config = {"max_action_dim": 32, "max_action_horizon": 30, "action_expert_config": expert}
        (folder / "config.json").write_text(json.dumps(config))
        save_file({prefix + name: weight for name, weight in weights.items()}, folder / "model.safetensors")
        return folder

    return write


@pytest.fixture
def expert(export):
    return ActionExpert.from_molmoact2(export())


@pytest.fixture
def batch():
    """Three robots of 5 x 7, 3 x 14 and 2 x 4 actions, padded to 6 steps, over 2 layers of 9, 6, 4 tokens."""
    torch.manual_seed(1)
    keys, values = (list(layers) for layers in torch.randn(2, 2, 3, 9, CONTEXT))
    mask = torch.zeros(3, 6, 32, dtype=torch.bool)
    mask[0, :5, :7] = mask[1, :3, :14] = mask[2, :2, :4] = True
    context_mask = torch.arange(9) < torch.tensor([[9], [6], [4]])
    return SimpleNamespace(
        keys=keys, values=values, chunk=torch.randn(3, 6, 32), mask=mask, context_mask=context_mask
    )


@pytest.fixture
def oracle(weights):
    """The velocity of one unpadded example in float64 NumPy, straight from MolmoAct2's formulas."""
    w = {name: weight.double().numpy() for name, weight in weights.items()}
    size = WIDTH // HEADS

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def silu(x):
        return x / (1 + np.exp(-x))

    def rotate(x):
        angles = np.outer(np.arange(len(x)), 10000.0 ** (-np.arange(size // 2) / (size // 2)))
        turned = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def attend(queries, keys, values, place):
        heads = []
        for q, k, v in zip(*(np.split(x, HEADS, axis=1) for x in (queries, keys, values)), strict=True):
            scores = np.exp(place(norm(q)) @ place(norm(k)).T / np.sqrt(size))
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        return np.hstack(heads)

    def velocity(x, t, contexts):
        f = 10000.0 ** (-np.arange(TIME // 2) / (TIME // 2 - 1))
        c = silu(linear("time_embed.3", silu(linear("time_embed.1", np.r_[np.sin(t * f), np.cos(t * f)]))))
        h = linear("action_embed", x)
        for n, (keys, values) in enumerate(contexts):
            b = f"blocks.{n}."
            m = np.split(linear(b + "modulation.linear", c), 9)
            q, k, v = np.split(linear(b + "self_attn.qkv", norm(h) * (1 + m[1]) + m[0]), 3, axis=1)
            h = h + m[2] * linear(b + "self_attn.out_proj", attend(q, k, v, rotate))
            q = linear(b + "cross_attn.q_proj", norm(h) * (1 + m[4]) + m[3])
            k, v = norm(linear("context_k_proj", keys)), norm(linear("context_v_proj", values))
            h = h + m[5] * linear(b + "cross_attn.out_proj", attend(q, k, v, lambda x: x))
            u = norm(h) * (1 + m[7]) + m[6]
            gated = silu(linear(b + "mlp.gate_proj", u)) * linear(b + "mlp.up_proj", u)
            h = h + m[8] * linear(b + "mlp.down_proj", gated)
        shift, scale = np.split(linear("final_layer.modulation.linear", c), 2)
        return linear("final_layer.linear", norm(h) * (1 + scale) + shift)

    def for_example(batch, row, layers=(0, 0, 1)):
        """Returns the example's steps, its channel mask and its velocity(x, t)."""
        seen = batch.context_mask[row]
        contexts = [(batch.keys[i][row, seen].numpy(), batch.values[i][row, seen].numpy()) for i in layers]
        channels = batch.mask[row, 0].numpy()
        return int(batch.mask[row, :, 0].sum()), channels, lambda x, t: velocity(x, t, contexts) * channels

    return for_example
