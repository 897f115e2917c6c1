"""Small datasets, recipes and a trained checkpoint, for the tests here and in tests/e2e."""

import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from thinkworld_episodes import LeRobotWriter, open_sources
from thinkworld_policy.backbones.scratch import ScratchConfig, scratch_backbone, scratch_tokenizer
from thinkworld_trainer import load_recipe, run, train

STAGES = ("vlm_sft", "action_sft", "rl", "post_train")
SIZES = {"width": 24, "layers": 2, "heads": 2, "kv_heads": 1, "mlp_width": 24}
SIZES |= {"vision_width": 8, "vision_mlp_width": 8, "position_grid": 2}
BASE = """
[data]
mixture = { validation_fraction = 0.2, neighbours = 2, frame_cache_mb = 20 }
sources = [
    { path = ROBOT, weight = 2 },
    { path = VIDEO, weight = 1, withhold = ["wrists", "actions"] },
    { path = QUESTIONS, weight = 1 },
]

[augmentation]
images = false

[vlm_sft]
steps = 4
batch = 4
learning_rate = 1e-3
validation_batches = 1

[action_sft]
steps = 4
batch = 5
current_view = 0.5
learning_rate = 1e-3
validation_batches = 1

[rl]
steps = 3
batch = 4
replay_batch = 1
max_cod_tokens = 8
learning_rate = 1e-3
validation_batches = 1

[post_train]
steps = 4
batch = 4
learning_rate = 1e-3
validation_batches = 1

[machine]
precision = "fp32"
micro_batch = 8
activation_checkpointing = false
"""
MODEL = """
extends = "base.toml"
tokenizer = { vocab_size = 256, tolerance = 0.02 }

[model]
prompt = { min_pixels = 256, image_pixels = 1024, history_pixels = 256, history_frames = 2 }
future = { queries = 2, width = 8, layers = 1, heads = 2 }
expert = { width = 8, blocks = 2, heads = 2, mlp_width = 8, time_features = 4, draws = 2, action_width = 6 }
target.image_size = 28
target.random_init = { model_type = "dinov2", hidden_size = 8, num_hidden_layers = 1, num_attention_heads = 2 }
"""


@dataclass(frozen=True)
class Workbench:
    """`scratch.toml` builds a new model. `onward.toml` goes on from one that has learnt to write CoDs, and which
    is like the paper's in that its tower counts as pretrained and its embeddings are tied."""

    folder: Path

    @classmethod
    def build(cls, folder):
        bench, base = cls(folder), BASE
        for name, write in {"robot": _record, "video": _record, "questions": _ask}.items():
            write(folder / name)
            base = base.replace(name.upper(), json.dumps(str(folder / name)))
        (folder / "base.toml").write_text(base)
        sizes = "".join(f"backbone.{name} = {size}\n" for name, size in SIZES.items())
        (folder / "scratch.toml").write_text(MODEL + sizes)
        (folder / "onward.toml").write_text(f'extends = "base.toml"\ninit = {json.dumps(str(bench.trained))}')
        _publish_backbone(folder / "backbone", open_sources([folder / "robot"])[0].embodiment)
        lesson = ["vlm_sft.steps=30", "vlm_sft.batch=6", "vlm_sft.learning_rate=3e-2", "action_sft.steps=2"]
        lesson += [f"model.backbone={folder / 'backbone'}", "rl.steps=0", "post_train.steps=0"]
        bench.train("scratch", folder / "trained", *lesson)
        return bench

    @property
    def trained(self):
        return self.folder / "trained" / "checkpoint"

    def recipe(self, name, *overrides):
        return load_recipe(str(self.folder / f"{name}.toml"), overrides=overrides)

    def train(self, name, out, *overrides):
        with mock.patch.object(
            run, "conclude_run", return_value=None
        ):  # The report takes longer than the run.
            train(self.recipe(name, *overrides), out)
        return out

    @staticmethod
    def only(stage):
        return [f"{other}.steps=0" for other in STAGES if other != stage]

    @staticmethod
    def weights(checkpoint):
        files = sorted(checkpoint.glob("*/*.safetensors"))
        assert len(files) == 3
        return {
            f"{file.parent.name}/{name}": value for file in files for name, value in load_file(file).items()
        }

    @staticmethod
    def metrics(out):
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [{name: value for name, value in line.items() if name != "seconds"} for line in lines]

    def assert_same_run(self, out, expected):
        ours, theirs = self.weights(out / "checkpoint"), self.weights(expected / "checkpoint")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert self.metrics(out) == self.metrics(expected)


def _record(folder):
    """A wrist that turns corners, so that sampled CoDs differ, in the layout of the Meta-World preset."""
    rng, frames = np.random.default_rng(len(folder.name) + ord(folder.name[0])), 12
    names = {"state_names": list("xyzg"), "action_names": list("xyzg"), "pose_names": list("xyzijkw")}
    with LeRobotWriter(folder, fps=20, robot_type="metaworld", cameras=["main", "wrist"], **names) as writer:
        for episode in range(5):
            way = np.cumsum(0.05 * np.eye(3)[np.arange(episode, episode + frames) // 4 % 3], axis=0)
            pose = np.c_[(-1) ** episode * way, np.tile((0, 0, 0, 1), (frames, 1))]
            images = rng.integers(0, 256, (2, frames, 32, 32, 3), dtype=np.uint8)
            writer.add_episode(
                images=dict(zip(("main", "wrist"), images, strict=True)),
                state=rng.uniform(0, 1, (frames, 4)),
                actions=rng.uniform(10, 20, (frames, 4)),
                pose=pose,
                task="reach" if episode else "reach for the far side of the table",
            )


def _ask(folder):
    folder.mkdir()
    with (folder / "questions.jsonl").open("w") as file:
        for count in range(6):
            Image.new("RGB", (32, 32), (40 * count, 0, 0)).save(folder / f"{count}.png")
            print(
                json.dumps({"image": f"{count}.png", "question": "red?", "answer": "a" * (1 + count)}),
                file=file,
            )


def _publish_backbone(folder, embodiment):
    torch.manual_seed(0)
    sizes = ScratchConfig(**SIZES)
    tokenizer = scratch_tokenizer(sizes, ["reach"], [embodiment], 2)
    vlm = scratch_backbone(sizes, tokenizer).vlm
    vlm.config.tie_word_embeddings = vlm.config.text_config.tie_word_embeddings = True
    vlm.lm_head.weight = vlm.get_input_embeddings().weight
    vlm.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
