"""One policy call, from raw pixels to actions, beside the stock path in the same precision.

    pip install --no-deps --ignore-requires-python --target PEER lerobot==0.7.1
    python benchmarks/latency.py --peer PEER

Three 480 x 640 cameras, 16 history frames and 10 Euler steps, with random weights. Every call has new frames,
and the instruction changes half-way. The stock path is transformers' processor and model, without logits, and
then LeRobot's expert, with its CUDA graph on a GPU. Errors are against the stock path in FP32.
"""

import copy
import gc
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from expert import import_peer, peer_model
from paper_model import arguments, clock, describe, paper_model, sample, smaller_parts, write_backbone
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from thinkworld_policy import Observation, Policy, ThinkWorld
from thinkworld_policy.inference.runtime import for_inference

HISTORY = 16


class Stock:
    def __init__(self, model: ThinkWorld, folder: Path, peer: object, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.processor = AutoProcessor.from_pretrained(folder)
        vocabulary = model.processor.vocabulary
        self.name = vocabulary.tokenizer.id_to_token
        self.processor.tokenizer.add_tokens(
            [self.name(i) for i in range(len(self.processor.tokenizer), len(vocabulary))], True
        )
        self.vlm = copy.deepcopy(model.backbone.vlm.model)
        for weight in self.vlm.parameters():  # Not the buffers: from_pretrained keeps RoPE's in FP32.
            weight.data = weight.data.to(dtype)
        self.expert = peer_model(peer, copy.deepcopy(model.expert).to(dtype))
        if model.device.type == "cuda":
            self.expert.action_cuda_graph_manager = peer.ActionCudaGraphManager(self.expert)

    def text(self, observation: Observation) -> str:
        """The words and state tokens of our prompt, so that both sides read the same."""
        processor = self.model.processor
        ids = processor.prompt(observation, self.model.manifest.embodiments["yam"]).ids.tolist()
        whole = processor.vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
        return whole.rpartition("<|vision_end|>")[2].partition("<|im_end|>")[0]

    @torch.no_grad()
    def __call__(self, observation: Observation, text: str, noise: np.ndarray) -> np.ndarray:
        device = self.model.device
        content = [{"type": "video"}, *[{"type": "image"}] * 3, {"type": "text", "text": text}]
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self.processor(
            # transformers 5.17, unlike the versions before and after it, would leave this wrapper around the video.
            text=chat.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>"),
            images=list(observation.images.values()),
            videos=[np.stack(observation.history)],
            images_kwargs={"size": {"shortest_edge": 4096, "longest_edge": 200_704}},
            videos_kwargs={
                "size": {"shortest_edge": 4096 * HISTORY, "longest_edge": 50_176 * HISTORY},
                "do_sample_frames": False,
                "video_metadata": [VideoMetadata(HISTORY, fps=2, frames_indices=list(range(HISTORY)))],
            },
            return_tensors="pt",
        ).to(device)
        output = self.vlm(**inputs, use_cache=True)
        layers = (output["cache"] if "cache" in output else output["past_key_values"]).layers
        states = [tuple(x.transpose(1, 2).flatten(2) for x in (layer.keys, layer.values)) for layer in layers]
        actions = self.expert.generate_actions_from_inputs(
            input_ids=None,
            encoder_kv_states=[states[i] for i in self.model.expert.config.layers_read(len(states))],
            encoder_attention_mask=inputs["attention_mask"].bool(),
            action_dim_is_pad=torch.arange(32, device=device)[None] >= 14,
            noise=torch.from_numpy(noise)[None].to(device),
        )
        return actions[0, :, :14].float().cpu().numpy().clip(-1, 1)


def main() -> None:
    parser = arguments(__doc__, shrink=2)
    parser.add_argument("--peer", type=Path, required=True, help="a folder that holds the lerobot package")
    options = parser.parse_args()
    device, dtype, peer = options.device, getattr(torch, options.dtype), import_peer(options.peer)
    gpu = device.type == "cuda"
    warm_up, timed = (5, 50) if gpu else (1, 3)
    print(f"{describe(device)}, {options.dtype}, widths and depths divided by {options.shrink}", flush=True)
    scratch = tempfile.TemporaryDirectory()
    folder = write_backbone(options.backbone, Path(scratch.name), options.shrink)
    model = paper_model(folder, device, **smaller_parts(options.shrink) | {"future": {"layers": 1}})
    model._head = None

    rng = np.random.default_rng(0)
    count = HISTORY + warm_up + timed
    stream = [replace(sample("yam", 0, rng).observation, time=i / 2) for i in range(count)]
    half = count - timed // 2
    stream[half:] = [
        replace(o, instruction="put every block in the bowl of its own colour") for o in stream[half:]
    ]
    tops = [observation.images["top"] for observation in stream]
    full = {i: replace(stream[i], history=tuple(tops[i - HISTORY : i])) for i in range(HISTORY, count)}
    # The policy draws one block of noise for each call, from this generator.
    noise = np.random.default_rng(0).standard_normal((count - HISTORY, 30, 32), dtype=np.float32)
    rows: dict[str, dict[str, float]] = {}

    def measure(name: str, call: object) -> None:
        seconds = []
        for i in full:
            start = clock(device)
            actions = call(i)
            seconds.append(clock(device) - start)
        p50, p95 = 1000 * np.percentile(seconds[warm_up:], [50, 95])
        error = np.linalg.norm(actions - expected) / np.linalg.norm(expected)
        rows[name] = {
            "p50_ms": p50,
            "p95_ms": p95,
            "max_ms": 1000 * max(seconds[warm_up:]),
            "first_s": seconds[0],
            "error": float(error),
        }
        print(
            f"{name:48}" + "".join(f"{key} {value:<10.4g}" for key, value in rows[name].items()), flush=True
        )

    stock = Stock(model, folder, peer, torch.float32)
    texts = {i: stock.text(observation) for i, observation in full.items()}
    expected = stock(full[count - 1], texts[count - 1], noise[-1])
    if dtype != torch.float32:
        stock = Stock(model, folder, peer, dtype)
    measure("stock", lambda i, stock=stock: stock(full[i], texts[i], noise[i - HISTORY]))
    del stock

    # By way of the host, as from a checkpoint, so that the FP32 copies leave no holes in the GPU's memory.
    model.cpu()
    gc.collect()
    torch.cuda.empty_cache()
    for_inference(model, device, dtype)
    for eager in (True, False) if gpu else (True,):
        gc.collect()
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        policy = Policy(model, graphs=not eager, compiled=True)
        if not eager:
            start = clock(device)
            policy.warm_up(stream[0])
            print(f"Compiling and capturing took {clock(device) - start:.0f} s")
        # An episode that is 8 s old, with both pairings of its history already seen, as a robot would have.
        episode = policy._new_episode()
        policy._episodes = [episode]
        for i in range(HISTORY):
            if i == HISTORY - 1:
                policy.infer(stream[i])
            else:
                episode.history.remember(stream[i])
        episode.rng = np.random.default_rng(0)
        measure(f"ours: {policy.path}", lambda i, policy=policy: policy.infer(stream[i]))
        if gpu:
            memory = {"allocated_gib": torch.cuda.max_memory_allocated() / 2**30}
            memory["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
            rows[f"ours: {policy.path}"] |= memory
            print(f"Peak memory, with warm-up: {memory}", flush=True)
    ours = list(rows.values())[-1]
    print(json.dumps({"ratio": rows["stock"]["p50_ms"] / ours["p50_ms"], "rows": rows}))


if __name__ == "__main__":
    main()
