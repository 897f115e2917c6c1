from dataclasses import replace

import numpy as np
import pytest
import torch

from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, Observation, Sample, Scale, Statistics, WristPath
from thinkworld_policy import ModelConfig, build_model

ARM = Embodiment(
    name="arm",
    setup="a single arm",
    control="absolute joint",
    cameras=("front", "wrist"),
    wrist_cameras=("wrist",),
    state_names=("shoulder", "elbow", "grip"),
    action_names=("shoulder", "grip"),
    hands=1,
    fps=4,
)
SMALL = {
    "backbone": {"width": 48, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_width": 32, "vision_width": 16},
    "prompt": {"min_pixels": 256, "image_pixels": 1536, "history_pixels": 512, "history_frames": 4},
    "future": {"queries": 3, "width": 16, "layers": 1, "heads": 2},
    "target": {
        "image_size": 28,
        "random_init": {
            "model_type": "dinov2",
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
    },
    "expert": {"width": 16, "blocks": 3, "heads": 2, "mlp_width": 16, "time_features": 8, "draws": 2},
}


@pytest.fixture(scope="session")
def arm():
    return ARM


@pytest.fixture(scope="session")
def make_model():
    """A small model in which no tensor is zero, so that every path shows in the result."""
    rng = np.random.default_rng(0)
    motions = MotionTokenizer.fit(list(rng.normal(0, 0.02, (60, 4, 6))), vocab_size=256)
    scales = Statistics(
        state=Scale(low=(-1, 0, 0), high=(1, 10, 1)), actions=Scale(low=(100, 0), high=(200, 1))
    )

    def make(prompt=None, embodiment=ARM, statistics=scales, **changes):
        torch.manual_seed(0)
        config = ModelConfig.model_validate(SMALL | changes | {"prompt": SMALL["prompt"] | (prompt or {})})
        model = build_model(
            config, motions, {embodiment.name: embodiment}, {embodiment.name: statistics}, ["open the drawer"]
        )
        with torch.no_grad():
            for weight in model.expert.parameters():
                weight.normal_(std=0.1)
        model.manifest = model.manifest.model_copy(update={"acts_for": (embodiment.name,)})
        return model.eval()

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture(scope="session")
def make_sample():
    def make(seed=0, history=3, size=(48, 64), **changes):
        rng = np.random.default_rng(seed)

        def image():
            return rng.integers(0, 256, (*size, 3), dtype=np.uint8)

        observation = Observation(
            images={"front": image(), "wrist": image()},
            instruction="Open the drawer.",
            state=rng.uniform(0, 1, 3).astype(np.float32),
            history=tuple(image() for _ in range(history)),
        )
        path = np.cumsum(rng.normal(0, 0.02, (5, 1, 3)), axis=0)
        poses = np.concatenate([path, np.broadcast_to([0, 0, 0, 1.0], (5, 1, 4))], axis=-1)
        actions = rng.uniform((100, 0), (200, 1), (4, 2)).astype(np.float32)
        return replace(Sample(observation, ARM, image(), WristPath(poses), actions), **changes)

    return make
