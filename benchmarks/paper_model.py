"""The paper's model with random weights, and generated samples shaped like its Table 4."""

import argparse
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer
from toy_backbone import TOY, toy_backbone
from transformers import AutoConfig, AutoProcessor, PreTrainedTokenizerFast

from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, MixtureConfig, Observation, Sample, Scale, Statistics, WristPath
from thinkworld_policy import ModelConfig, ThinkWorld, build_model
from thinkworld_policy.processing.batch import Example

# name: hours, Hz, views, image size, action channels
TABLE_4 = {
    "yam": (704, 30, 3, (480, 640), 14),
    "droid": (329, 15, 2, (180, 320), 8),
    "robocoin": (378, 30, 3, (480, 640), 14),
    "robocoin_head": (378, 30, 1, (480, 640), 12),
    "bridge": (105, 5, 1, (256, 256), 7),
    "rt1": (351, 3, 1, (256, 320), 7),
    "bcz": (152, 10, 1, (171, 213), 7),
    "egoverse": (1155, 30, 1, (480, 640), 0),
    "egodex": (725, 30, 1, (1080, 1920), 0),
}
COD_TOKENS = 32
"""The length of each CoD that RL samples."""
INSTRUCTION = "pick up the red cup and hang it on the left hook of the rack"


def embodiment(name: str) -> Embodiment:
    _, fps, views, _, channels = TABLE_4[name]
    cameras, joints = ("top", "left", "right")[:views], tuple(f"joint_{i}" for i in range(channels))
    return Embodiment(
        name=name,
        setup="a robot" if channels else "a person with a head camera",
        control="absolute joint" if channels else None,
        cameras=cameras,
        wrist_cameras=cameras[1:],
        state_names=joints,
        action_names=joints,
        hands=2 if fps == 30 else 1,
        fps=fps,
    )


def picture(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Coloured blocks, since white noise would average to grey when it is resized."""
    blocks = rng.integers(0, 256, (size[0] // 8 + 1, size[1] // 8 + 1, 3), dtype=np.uint8)
    return np.ascontiguousarray(blocks.repeat(8, 0).repeat(8, 1)[: size[0], : size[1]])


def sample(name: str, history: int, rng: np.random.Generator) -> Sample:
    body, size = embodiment(name), TABLE_4[name][3]
    channels = len(body.action_names)
    observation = Observation(
        {camera: picture(rng, size) for camera in body.cameras},
        INSTRUCTION,
        rng.uniform(-1, 1, channels).astype(np.float32) if channels else None,
        tuple(picture(rng, size) for _ in range(history)),
    )
    phase = np.linspace(0, 3, body.steps + 1)[:, None, None] * rng.uniform(0.5, 2, (body.hands, 7))
    poses = 0.05 * np.sin(phase + rng.uniform(0, 6, (body.hands, 7))) + np.eye(7)[6]
    poses[..., 3:] /= np.linalg.norm(poses[..., 3:], axis=-1, keepdims=True)
    actions = rng.uniform(-1, 1, (body.steps, channels)).astype(np.float32) if channels else None
    return Sample(observation, body, picture(rng, size), WristPath(poses), actions)


@dataclass
class Generated:
    """Stands in for the trainer's data and for its mixtures: sources by the root of their hours."""

    names: tuple[str, ...] = tuple(TABLE_4)
    history: int | None = None
    """By default 0 to 16 frames, evenly."""
    config = MixtureConfig()

    @property
    def sources(self) -> list[SimpleNamespace]:
        return [
            SimpleNamespace(
                embodiment=embodiment(name),
                targets={"future", "wrists", "actions"} if TABLE_4[name][4] else {"future", "wrists"},
            )
            for name in self.names
        ]

    def only(self, names: None) -> "Generated":
        return self

    def offers(self, target: str) -> bool:
        return any(target in source.targets for source in self.sources)

    def mixture(self, needs: set[str], *_: object, **__: object) -> "Generated":
        return Generated(tuple(s.embodiment.name for s in self.sources if s.targets & needs), self.history)

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng(index)
        weights = np.sqrt([TABLE_4[name][0] for name in self.names])
        name = str(rng.choice(self.names, p=weights / weights.sum()))
        return sample(name, int(rng.integers(17)) if self.history is None else self.history, rng)


class _Toy(argparse.Action):
    def __call__(self, parser, options, *_):
        options.toy, options.backbone, options.shrink = True, TOY, 8
        options.device, options.dtype = torch.device("cpu"), "float32"


def arguments(description: str, shrink: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    gpu = torch.cuda.is_available()
    parser.add_argument(
        "--backbone", default="Qwen/Qwen3-VL-2B-Instruct", help="for its config and tokenizer"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if gpu else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if gpu else "float32")
    parser.add_argument("--shrink", type=int, default=1 if gpu else shrink, help="divides widths and depths")
    parser.add_argument(
        "--toy",
        action=_Toy,
        nargs=0,
        default=False,
        help="tiny and offline, to check that the benchmark runs",
    )
    return parser


def write_backbone(name: str, folder: Path, shrink: int = 1, depth_shrink: int | None = None) -> Path:
    """Divides widths and depths, and the vocabulary by their product, which keeps each part's share of the work."""
    if name == TOY:
        config, processor = toy_backbone()
    else:
        config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
    text, vision, depth_shrink = config.text_config, config.vision_config, depth_shrink or shrink
    for part, sizes in (
        (text, ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")),
        (vision, ("hidden_size", "intermediate_size", "num_heads", "out_hidden_size")),
    ):
        for size in sizes:
            setattr(part, size, getattr(part, size) // shrink)
    text.num_hidden_layers //= depth_shrink
    vision.depth //= depth_shrink
    taps = sorted({index // depth_shrink for index in vision.deepstack_visual_indexes})
    vision.deepstack_visual_indexes = taps[: text.num_hidden_layers - 1]
    if shrink > 1:
        processor.tokenizer = tokenizer = _fewer_tokens(
            processor.tokenizer, text.vocab_size // shrink**2 - 2306
        )
        text.vocab_size, text.bos_token_id, text.eos_token_id = len(tokenizer), None, tokenizer.eos_token_id
        roles = {
            "image": "image_pad",
            "video": "video_pad",
            "vision_start": "vision_start",
            "vision_end": "vision_end",
        }
        for role, token in roles.items():
            setattr(config, f"{role}_token_id", tokenizer.convert_tokens_to_ids(f"<|{token}|>"))
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


def _fewer_tokens(tokenizer: PreTrainedTokenizerFast, count: int) -> PreTrainedTokenizerFast:
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model, count = described["model"], max(256, count)
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < count}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    for index, token in enumerate(described["added_tokens"], start=count):
        token["id"] = index
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        chat_template=tokenizer.chat_template,
    )


def paper_model(folder: Path, device: torch.device, **parts: object) -> ThinkWorld:
    bodies = {name: embodiment(name) for name in TABLE_4}
    scales = {name: Scale(low=(-1,) * row[4], high=(1,) * row[4]) for name, row in TABLE_4.items()}
    statistics = {name: Statistics(state=scale, actions=scale) for name, scale in scales.items()}
    config = ModelConfig.model_validate({"backbone": str(folder), "random_weights": True, **parts})
    torch.manual_seed(0)
    with device:
        model = build_model(config, MotionTokenizer.default(), bodies, statistics)
    with torch.no_grad():
        for name, weight in model.expert.named_parameters():
            if not weight.any():  # A fresh expert outputs exactly 0.
                weight.normal_(std=0.3 if name == "modulation.table.bias" else 0.03)
    known = {"pretrained": True, "thinks": True, "acts_for": ("yam",)}
    model.manifest = model.manifest.model_copy(update=known)
    return model.eval()


def smaller_parts(shrink: int) -> dict[str, dict[str, object]]:
    """The expert, the future head and the DINO target, shrunk like the backbone."""
    dino = {
        "hidden_size": 1280 // shrink,
        "intermediate_size": 5120 // shrink,
        "num_hidden_layers": 32 // shrink,
    }
    dino |= {
        "num_attention_heads": math.gcd(20, 20 // shrink),
        "num_register_tokens": 4,
        "use_gated_mlp": True,
    }
    return {
        "expert": {
            "width": 768 // shrink,
            "blocks": 36 // shrink,
            "heads": 8 // shrink,
            "mlp_width": 3072 // shrink,
        },
        "future": {"width": 1280 // shrink, "layers": max(1, 6 // shrink), "heads": 16 // shrink},
        "target": {"random_init": dino | {"model_type": "dinov3_vit", "hidden_act": "silu"}},
    }


def talk_motion(model: ThinkWorld) -> None:
    """A random model would stop at its first token. This one goes on to the limit."""
    bias = torch.full((len(model.processor.vocabulary),), -30.0, device=model.device)
    bias[model.processor.vocabulary.motions.start :] = 0
    model.backbone.vlm.lm_head.bias = torch.nn.Parameter(bias)


def stock_inputs(model: ThinkWorld, examples: list[Example]) -> dict[str, torch.Tensor]:
    """The same examples as transformers' model takes them, padded on the right."""
    config, pad = model.backbone.vlm.config, torch.nn.utils.rnn.pad_sequence
    rows = [torch.tensor([*example.prompt.ids, *example.turn.ids]) for example in examples]
    ids = pad(rows, batch_first=True, padding_value=1)
    inputs = {
        "input_ids": ids,
        "attention_mask": pad([torch.ones_like(row) for row in rows], batch_first=True),
        "mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id),
    }
    for frames, pixels_name, grid_name in (
        (1, "pixel_values", "image_grid_thw"),
        (2, "pixel_values_videos", "video_grid_thw"),
    ):
        if images := [pixels for example in examples for pixels in example.pixels if len(pixels) == frames]:
            inputs[pixels_name] = torch.cat([_patches(pixels) for pixels in images])
            inputs[grid_name] = torch.tensor(
                [[1, pixels.shape[2] // 16, pixels.shape[3] // 16] for pixels in images]
            )
    return {name: value.to(model.device) for name, value in inputs.items()}


def _patches(pixels: torch.Tensor) -> torch.Tensor:
    cells = (pixels / 127.5 - 1).expand(2, -1, -1, -1).unflatten(3, (-1, 2, 16)).unflatten(2, (-1, 2, 16))
    return cells.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(4).flatten(0, 3)


def clock(device: torch.device) -> float:
    """Seconds: by the wall on a GPU, and on a CPU this process's own, which other programs disturb less."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return time.perf_counter()
    return time.process_time()


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        torch.set_num_threads(1)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU, one thread"
    return f"{name}, torch {torch.__version__}"
