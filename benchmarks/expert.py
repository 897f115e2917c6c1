"""The action expert beside MolmoAct2's in LeRobot: the same weights, inputs and precision.

    pip install --no-deps --ignore-requires-python --target PEER lerobot==0.7.1
    python benchmarks/expert.py --peer PEER [--device cuda] [--dtype bfloat16]

Sampling is one whole call, from the backbone's keys and values to actions, and `ratio` compares the fastest
row of each side. Training is one FP32 forward and backward pass with 8 draws and no checkpointing.
A CPU is timed in CPU seconds on one thread, a GPU by the clock between synchronisations.
"""

import argparse
import copy
import dataclasses
import importlib
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor, nn

from action_expert import ActionExpert, ExpertConfig, GraphedSampler
from action_expert.molmoact2 import as_molmoact2

Calls = dict[str, Callable[[], Tensor]]
FULL_SIZE = ExpertConfig()
BACKBONE_LAYERS = 28
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def import_peer(folder: Path) -> ModuleType:
    # This one subpackage needs only torch and transformers; importing `lerobot` would need all of its own.
    root = folder / "lerobot" / "policies" / "molmoact2"
    if not root.is_dir():
        sys.exit(f"{root} is missing: install lerobot there with the command that --help shows")
    sys.path.insert(0, str(root))
    return importlib.import_module("molmoact2_hf_model.modeling_molmoact2")


def random_expert(blocks: int, device: torch.device) -> ActionExpert:
    """A fresh expert outputs exactly 0, so the tensors that start at zero are randomised too."""
    with device:
        expert = ActionExpert(ExpertConfig(blocks=blocks))
    with torch.no_grad():
        for name, weight in expert.named_parameters():
            if not weight.any():
                weight.normal_(std=0.3 if name == "modulation.table.bias" else 0.03)
    return expert


def peer_model(peer: ModuleType, expert: ActionExpert) -> nn.Module:
    """LeRobot's own model class without its backbone, holding views of our weights."""
    ours = expert.config
    config = peer.MolmoAct2ActionExpertConfig(
        max_action_horizon=ours.max_steps,
        max_action_dim=ours.action_width,
        hidden_size=ours.width,
        num_layers=ours.blocks,
        num_heads=ours.heads,
        mlp_ratio=ours.mlp_width / ours.width,
        ffn_multiple_of=1,
        timestep_embed_dim=ours.time_features,
    )
    model = peer.MolmoAct2Model.__new__(peer.MolmoAct2Model)
    nn.Module.__init__(model)
    with torch.device("meta"):
        model.action_expert = peer.ActionExpert(
            config, llm_dim=2048, llm_kv_dim=ours.context_width, llm_num_layers=ours.blocks
        )
    model.action_expert.load_state_dict(as_molmoact2(expert.state_dict(), ours), assign=True)
    model.action_expert_depth_gate = model.action_cuda_graph_manager = None
    model.config = SimpleNamespace(
        flow_matching_num_steps=ours.euler_steps,
        max_action_horizon=ours.max_steps,
        max_action_dim=ours.action_width,
        mask_action_dim_padding=True,
    )
    return model.eval()


def make_inputs(blocks: int, batch: int, tokens: int, device: torch.device) -> SimpleNamespace:
    """A bimanual robot's chunk of 30 x 14, over a BF16 cache with 28 layers for every 36 blocks."""
    layers = max(1, round(blocks * BACKBONE_LAYERS / FULL_SIZE.blocks))
    with device:
        keys, values = torch.randn(2, layers, batch, tokens, FULL_SIZE.context_width, dtype=torch.bfloat16)
        chunk = torch.randn(batch, FULL_SIZE.max_steps, FULL_SIZE.action_width)
        mask = (torch.arange(FULL_SIZE.action_width) < 14).expand_as(chunk).contiguous()
        context_mask = torch.ones(batch, tokens, dtype=torch.bool)
    return SimpleNamespace(keys=keys, values=values, chunk=chunk, mask=mask, context_mask=context_mask)


def measure(calls: Calls, repeats: int, device: torch.device) -> dict[str, float]:
    """Median seconds of each call, taken in turns so that all meet the same load."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.process_time() if device.type == "cpu" else time.perf_counter()

    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            start = now()
            call()
            seconds[name].append(now() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected).norm() / expected.norm())


@torch.no_grad()
def compare_sampling(peer: ModuleType, options: argparse.Namespace) -> dict[str, object]:
    device, dtype = options.device, getattr(torch, options.dtype)
    expert = random_expert(options.blocks, device)
    data = make_inputs(options.blocks, 1, options.tokens, device)
    layers, padding = expert.config.layers_read(len(data.keys)), ~data.mask[:, 0]

    def peer_call(keys: Tensor, values: Tensor, graphs: bool = False, masked: bool = True) -> Callable:
        model = peer_model(peer, expert)
        if graphs:
            model.action_cuda_graph_manager = peer.ActionCudaGraphManager(model)

        def call() -> Tensor:
            actions = model.generate_actions_from_inputs(
                input_ids=None,
                encoder_kv_states=[(keys[layer], values[layer]) for layer in layers],
                encoder_attention_mask=data.context_mask if masked else None,
                action_dim_is_pad=padding,
                noise=data.chunk,
            )
            if graphs and model.action_cuda_graph_manager.action_flow_graph is None:
                raise RuntimeError("the peer ran without its CUDA graph, so the comparison would be unfair")
            return actions

        return call

    expected = peer_call(data.keys.float(), data.values.float())()
    expert.to(dtype)
    keys, values = data.keys.to(dtype), data.values.to(dtype)
    calls = {"lerobot, eager": peer_call(keys, values)}
    if device.type == "cuda":
        calls["lerobot, CUDA graph"] = peer_call(keys, values, graphs=True)
        # LeRobot always passes a mask. Without one it gets a faster attention kernel, so it is offered both.
        calls["lerobot, CUDA graph, no mask"] = peer_call(keys, values, graphs=True, masked=False)

    expert.for_inference()
    inputs = (keys.unbind(), values.unbind(), data.chunk, data.mask, data.context_mask)
    calls["ours, eager"] = lambda: expert.sample(*inputs)
    if device.type == "cuda":
        graphed = GraphedSampler(expert, layers=len(keys), tokens=options.tokens)
        calls["ours, CUDA graph"] = lambda: graphed(*inputs)
    if options.compile:
        try:
            compiled = copy.deepcopy(expert)
            compiled.compile(fullgraph=True, dynamic=False)
            fused = GraphedSampler(compiled, layers=len(keys), tokens=options.tokens)
            calls["ours, compiled" + ", CUDA graph" * fused.graphed] = lambda: fused(*inputs)
        except Exception:  # A machine without a compiler still gets the other rows.
            traceback.print_exc()
            print("torch.compile failed, so its row is left out", flush=True)

    for call in calls.values() if device.type == "cuda" else ():
        call()  # The peer captures on its first call; what is checked below is a replay.
    errors = {name: relative_error(call(), expected) for name, call in calls.items()}
    seconds = measure(calls, options.repeats, device)
    print(
        f"\nSampling: {options.blocks} blocks, {len(keys)} layers of {options.tokens} tokens, {options.dtype}"
    )
    print(f"{'':32}{'error against FP32 lerobot':>28}{'ms':>10}")
    for name in calls:
        print(f"{name:32}{errors[name]:28.1e}{1000 * seconds[name]:10.1f}", flush=True)
    if wrong := [name for name in calls if name.startswith("ours") and not errors[name] <= TOLERANCE[dtype]]:
        sys.exit(f"results differ from the peer's: {wrong}")
    theirs, ours = (
        min(s for name, s in seconds.items() if name.startswith(side)) for side in ("lerobot", "ours")
    )
    return {"ratio": theirs / ours, "sampling_seconds": seconds, "sampling_errors": errors}


def activation_bytes(forward: Callable[[], Tensor], resident: list[Tensor]) -> tuple[float, int]:
    """The loss, and the size of what autograd keeps for it beyond the weights and inputs."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = forward()
    loss.backward()
    given = {tensor.untyped_storage().data_ptr() for tensor in resident}
    return loss.item(), sum(size for address, size in kept.items() if address not in given)


def compare_training(peer: ModuleType, options: argparse.Namespace) -> dict[str, object]:
    device, batch = options.device, options.train_batch
    expert = random_expert(options.train_blocks, device)
    theirs = peer_model(peer, expert).action_expert.train()
    data = make_inputs(options.train_blocks, batch, options.tokens, device)
    keys, values, actions = data.keys.float(), data.values.float(), data.chunk * data.mask
    noise, times = (drawn.to(device) for drawn in expert.draw(range(batch)))
    noise, draws = noise * data.mask[:, None], expert.config.draws

    def peer_loss() -> Tensor:
        """As LeRobot trains: each block's context is projected once, then repeated for every draw."""
        context = theirs.prepare_context(
            encoder_kv_states=[(keys[i], values[i]) for i in expert.config.layers_read(len(keys))],
            encoder_attention_mask=data.context_mask,
            batch_size=batch,
            seq_len=actions.shape[1],
            device=device,
            dtype=torch.float32,
        )

        def per_draw(x: Tensor) -> Tensor:
            return x[:, None].expand(-1, draws, *x.shape[1:]).flatten(0, 1)

        repeated = [(per_draw(k), per_draw(v)) for k, v in context.kv_contexts]
        context = dataclasses.replace(context, kv_contexts=repeated, cross_mask=per_draw(context.cross_mask))
        t = times[..., None, None]
        noisy = (1 - t) * noise + t * actions[:, None]
        velocity = theirs.forward_with_context(noisy.flatten(0, 1), times.flatten(), context=context)
        error = (velocity.view_as(noise) - (actions[:, None] - noise)) * data.mask[:, None]
        return error.square().sum() / (data.mask.sum() * draws)

    def our_loss() -> Tensor:
        return expert.loss(keys, values, actions, data.mask, data.context_mask, noise=noise, time=times)

    def step(model: nn.Module, loss: Callable[[], Tensor]) -> Callable:
        return lambda: (loss().backward(), model.zero_grad())

    sides = {"lerobot": (theirs, peer_loss), "ours": (expert, our_loss)}
    losses, memory = {}, {}
    for name, (model, loss) in sides.items():
        losses[name], memory[name] = activation_bytes(loss, [*model.parameters(), keys, values])
        model.zero_grad()
    seconds = measure({name: step(*side) for name, side in sides.items()}, min(options.repeats, 10), device)
    print(f"\nTraining: {options.train_blocks} blocks, batch {batch}, {options.tokens} tokens, float32")
    print(f"{'':32}{'loss':>12}{'activations, MiB':>18}{'ms':>10}")
    for name in sides:
        print(f"{name:32}{losses[name]:12.6f}{memory[name] / 2**20:18.0f}{1000 * seconds[name]:10.1f}")
    if not abs(losses["ours"] / losses["lerobot"] - 1) <= TOLERANCE[torch.float32]:
        sys.exit("the loss differs from the peer's")
    return {
        "training_ratio": seconds["lerobot"] / seconds["ours"],
        "activation_share": memory["ours"] / memory["lerobot"],
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, required=True, help="a folder that holds the lerobot package")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="for sampling; bfloat16 on a GPU")
    parser.add_argument("--tokens", type=int, default=1100)
    parser.add_argument("--blocks", type=int, default=FULL_SIZE.blocks, help="for sampling")
    parser.add_argument("--train-blocks", type=int, help="36 on a GPU, 9 on a CPU; 0 skips training")
    parser.add_argument("--train-batch", type=int, help="4 on a GPU, 2 on a CPU")
    parser.add_argument("--repeats", type=int, help="30 on a GPU, 3 on a CPU")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="on by default on a GPU")
    if parser.parse_args().device.type == "cuda":
        parser.set_defaults(dtype="bfloat16", train_blocks=36, train_batch=4, repeats=30, compile=True)
    else:
        parser.set_defaults(dtype="float32", train_blocks=9, train_batch=2, repeats=3, compile=False)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    peer = import_peer(options.peer)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    machine = (
        torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU, one thread"
    )
    print(f"{machine}, torch {torch.__version__}", flush=True)
    results = compare_sampling(peer, options)
    if options.train_blocks:
        results |= compare_training(peer, options)
    print(json.dumps(results | {"device": machine, "dtype": options.dtype}))


if __name__ == "__main__":
    main()
