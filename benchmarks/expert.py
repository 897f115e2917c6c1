"""The action expert beside MolmoAct2's in LeRobot: the same weights, inputs and precision.

    pip install --no-deps --ignore-requires-python --target PEER lerobot==0.7.1
    python benchmarks/expert.py --peer PEER [--device cuda] [--dtype bfloat16]
    python benchmarks/expert.py --toy    # a few seconds; without --peer only ours runs, and `ratio` is null

Sampling is one whole call, from the backbone's keys and values to actions, and `ratio` compares the fastest
row of each side. Training is one FP32 forward and backward pass with 8 draws and no checkpointing.
With `--compile`, both sides also run with their blocks compiled. A distilled sampler is timed too, outside `ratio`.
A CPU is timed in CPU seconds on one thread, a GPU by the clock between synchronisations.
"""

import argparse
import dataclasses
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor, nn

from action_expert import ActionExpert, ChunkLayout, ExpertConfig, GraphedSampler
from action_expert.molmoact2 import as_molmoact2

Calls = dict[str, Callable[[], Tensor]]
FULL_SIZE = ExpertConfig()
TOY_SIZE = ExpertConfig(width=32, heads=2, mlp_width=64, context_width=16)
BACKBONE_LAYERS = 28
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def import_peer(folder: Path) -> ModuleType:
    # This one subpackage needs only torch and transformers; importing `lerobot` would need all of its own.
    root = folder / "lerobot" / "policies" / "molmoact2"
    if not root.is_dir():
        sys.exit(f"{root} is missing: install lerobot there with the command that --help shows")
    sys.path.insert(0, str(root))
    return importlib.import_module("molmoact2_hf_model.modeling_molmoact2")


def random_expert(blocks: int, options: argparse.Namespace) -> ActionExpert:
    """A fresh expert outputs exactly 0, so the tensors that start at zero are randomised too."""
    torch.manual_seed(1)
    with options.device:
        expert = ActionExpert(options.size.model_copy(update={"blocks": blocks}))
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


def make_inputs(blocks: int, batch: int, options: argparse.Namespace) -> SimpleNamespace:
    """A bimanual robot's chunk of 30 x 14, over a BF16 cache with 28 layers for every 36 blocks."""
    layers = max(1, round(blocks * BACKBONE_LAYERS / FULL_SIZE.blocks))
    tokens = options.tokens
    with options.device:
        keys, values = torch.randn(2, layers, batch, tokens, options.size.context_width, dtype=torch.bfloat16)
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


def compile_blocks(peer_expert: nn.Module) -> None:
    """Compile the same unit that our `compile` does."""
    for block in peer_expert.blocks:
        block.compile(dynamic=False)


def best_ratio(costs: dict[str, float]) -> float | None:
    """The peer's lowest cost over ours, or None without a peer."""
    theirs, ours = ([s for name, s in costs.items() if name.startswith(side)] for side in ("lerobot", "ours"))
    return min(theirs) / min(ours) if theirs else None


def peer_sampler(
    peer: ModuleType, expert: ActionExpert, data: SimpleNamespace, settings: Sequence[str] = ()
) -> Callable[[], Tensor]:
    model, dtype = peer_model(peer, expert), expert.embed.weight.dtype
    keys, values = data.keys.to(dtype), data.values.to(dtype)
    cache = [(keys[layer], values[layer]) for layer in expert.config.layers_read(len(keys))]
    padding = ~data.mask[:, 0]
    if "compiled" in settings:
        compile_blocks(model.action_expert)
    if "CUDA graph" in settings:
        model.action_cuda_graph_manager = peer.ActionCudaGraphManager(model)

    def call() -> Tensor:
        actions = model.generate_actions_from_inputs(
            input_ids=None,
            encoder_kv_states=cache,
            encoder_attention_mask=None if "no mask" in settings else data.context_mask,
            action_dim_is_pad=padding,
            noise=data.chunk,
        )
        if "CUDA graph" in settings and model.action_cuda_graph_manager.action_flow_graph is None:
            raise RuntimeError("the peer ran without its CUDA graph, so the comparison would be unfair")
        return actions

    return call


def our_sampler(
    expert: ActionExpert, data: SimpleNamespace, settings: Sequence[str] = ()
) -> Callable[[], Tensor]:
    dtype = expert.embed.weight.dtype
    inputs = (
        data.keys.to(dtype).unbind(),
        data.values.to(dtype).unbind(),
        data.chunk,
        data.mask,
        data.context_mask,
    )
    sample = expert.for_inference().sample
    if "compiled" in settings:
        expert.compile(fullgraph=True, dynamic=False)
    if "CUDA graph" in settings:
        sample = GraphedSampler(expert, layers=len(data.keys), tokens=data.keys.shape[2])
    return lambda: sample(*inputs)


def sampler_settings(options: argparse.Namespace) -> list[list[str]]:
    """Both sides get each of these. The last is the most optimised."""
    settings = [["eager"]]
    graph = ["CUDA graph"] if options.device.type == "cuda" else []
    if graph:
        settings.append(graph)
    if options.compile:
        settings.append(["compiled", *graph])
    return settings


@torch.no_grad()
def compare_sampling(peer: ModuleType | None, options: argparse.Namespace) -> dict[str, object]:
    dtype, data = getattr(torch, options.dtype), make_inputs(options.blocks, 1, options)

    def fresh(dtype: torch.dtype = dtype) -> ActionExpert:
        return random_expert(options.blocks, options).to(dtype)

    # Built first, so that its flow network is freed before the others take their memory.
    distilled = fresh()
    distilled.add_student(2)
    calls = {"distilled to 2 steps": our_sampler(distilled, data, sampler_settings(options)[-1])}
    if peer is None:
        expected = our_sampler(fresh(torch.float32), data)()
    else:
        expert = fresh(torch.float32)
        expected = peer_sampler(peer, expert, data)()
        expert.to(dtype)
        for settings in sampler_settings(options):
            # LeRobot always passes a mask. Without one it gets a faster attention kernel, so it is offered both.
            for each in (settings, [*settings, "no mask"]):
                calls[", ".join(["lerobot", *each])] = peer_sampler(peer, expert, data, each)
    for settings in sampler_settings(options):
        calls[", ".join(["ours", *settings])] = our_sampler(fresh(), data, settings)

    for call in calls.values() if options.device.type == "cuda" else ():
        call()  # The peer captures on its first call; what is checked below is a replay.
    errors = {name: relative_error(call(), expected) for name, call in calls.items()}
    errors["distilled to 2 steps"] = None  # The student is untrained, so its error means nothing.
    seconds = measure(calls, options.repeats, options.device)
    print(
        f"\nSampling: {options.blocks} blocks, {len(data.keys)} layers of {options.tokens} tokens, {options.dtype}"
    )
    print(f"{'':42}{'error against FP32':>20}{'ms':>10}")
    for name, error in errors.items():
        print(
            f"{name:42}{'' if error is None else f'{error:.1e}':>20}{1000 * seconds[name]:10.1f}", flush=True
        )
    if wrong := [name for name in calls if name.startswith("ours") and not errors[name] <= TOLERANCE[dtype]]:
        sys.exit(f"results differ from the peer's: {wrong}")
    return {"ratio": best_ratio(seconds), "sampling_seconds": seconds, "sampling_errors": errors}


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


def compare_training(peer: ModuleType | None, options: argparse.Namespace) -> dict[str, object]:
    device, batch = options.device, options.train_batch
    expert = random_expert(options.train_blocks, options)
    data = make_inputs(options.train_blocks, batch, options)
    layout = ChunkLayout.of(data.mask)
    keys, values, actions = data.keys.float(), data.values.float(), data.chunk * data.mask
    noise, times = (drawn.to(device) for drawn in expert.draw(range(batch)))
    noise, draws = noise * data.mask[:, None], expert.config.draws

    def peer_loss(theirs: nn.Module, masked: bool) -> Tensor:
        """As LeRobot trains: each block's context is projected once, then repeated for every draw."""
        context = theirs.prepare_context(
            encoder_kv_states=[(keys[i], values[i]) for i in expert.config.layers_read(len(keys))],
            encoder_attention_mask=data.context_mask if masked else None,
            batch_size=batch,
            seq_len=actions.shape[1],
            device=device,
            dtype=torch.float32,
        )

        def per_draw(x: Tensor) -> Tensor:
            return x[:, None].expand(-1, draws, *x.shape[1:]).flatten(0, 1)

        repeated = [(per_draw(k), per_draw(v)) for k, v in context.kv_contexts]
        cross_mask = per_draw(context.cross_mask) if masked else None
        context = dataclasses.replace(context, kv_contexts=repeated, cross_mask=cross_mask)
        t = times[..., None, None]
        noisy = (1 - t) * noise + t * actions[:, None]
        velocity = theirs.forward_with_context(noisy.flatten(0, 1), times.flatten(), context=context)
        error = (velocity.view_as(noise) - (actions[:, None] - noise)) * data.mask[:, None]
        return error.square().sum() / (data.mask.sum() * draws)

    def our_loss(ours: ActionExpert) -> Tensor:
        return ours.loss(
            keys, values, actions, data.mask, data.context_mask, noise=noise, time=times, layout=layout
        )

    def step(model: nn.Module, loss: Callable[[], Tensor]) -> Callable:
        return lambda: (loss().backward(), model.zero_grad())

    sides = {}
    for setting in ["eager", "compiled"] if options.compile else ["eager"]:
        ours = expert if setting == "eager" else random_expert(options.train_blocks, options)
        if peer is not None:
            theirs = peer_model(peer, ours).action_expert.train()
            if setting == "compiled":
                compile_blocks(theirs)
            sides[f"lerobot, {setting}"] = theirs, partial(peer_loss, theirs, masked=True)
            sides[f"lerobot, {setting}, no mask"] = theirs, partial(peer_loss, theirs, masked=False)
        if setting == "compiled":
            ours.compile(dynamic=False)
        sides[f"ours, {setting}"] = ours, partial(our_loss, ours)
    losses, memory = {}, {}
    for name, (model, loss) in sides.items():
        losses[name], memory[name] = activation_bytes(loss, [*model.parameters(), keys, values])
        model.zero_grad()
    seconds = measure({name: step(*side) for name, side in sides.items()}, min(options.repeats, 10), device)
    print(f"\nTraining: {options.train_blocks} blocks, batch {batch}, {options.tokens} tokens, float32")
    print(f"{'':32}{'loss':>12}{'activations, MiB':>18}{'ms':>10}")
    for name in sides:
        print(f"{name:32}{losses[name]:12.6f}{memory[name] / 2**20:18.0f}{1000 * seconds[name]:10.1f}")
    if not all(abs(loss / losses["ours, eager"] - 1) <= TOLERANCE[torch.float32] for loss in losses.values()):
        sys.exit("the loss differs from the peer's")
    return {
        "training_ratio": best_ratio(seconds),
        "activation_share": 1 / best_ratio(memory) if peer else None,
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help="a folder that holds the lerobot package")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the benchmark runs")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="for sampling; bfloat16 on a GPU")
    parser.add_argument("--tokens", type=int, default=1100)
    parser.add_argument("--blocks", type=int, default=FULL_SIZE.blocks, help="for sampling")
    parser.add_argument("--train-blocks", type=int, help="36 on a GPU, 9 on a CPU; 0 skips training")
    parser.add_argument("--train-batch", type=int, help="4 on a GPU, 2 on a CPU")
    parser.add_argument("--repeats", type=int, help="30 on a GPU, 3 on a CPU")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="on by default on a GPU")
    given = parser.parse_args()
    if given.peer is None and not given.toy:
        parser.error("give --peer, or --toy")
    if given.device.type == "cuda":
        parser.set_defaults(dtype="bfloat16", train_blocks=36, train_batch=4, repeats=30, compile=True)
    else:
        parser.set_defaults(dtype="float32", train_blocks=9, train_batch=2, repeats=3, compile=False)
    if given.toy:
        parser.set_defaults(tokens=20, blocks=2, train_blocks=2, repeats=1, compile=False)
    parser.set_defaults(size=TOY_SIZE if given.toy else FULL_SIZE)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    peer = None if options.peer is None else import_peer(options.peer)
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
