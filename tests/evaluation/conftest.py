"""A small arm's recordings, and runs of an untrained model on them, all built in this process."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from future_imagination import CachedTarget
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import LeRobotWriter, MixtureConfig, SourceConfig, open_sources, training_statistics
from thinkworld_evaluation import RunFolder, conclude_run
from thinkworld_policy import ModelConfig, build_model, save_model
from thinkworld_policy.checkpoint.manifest import StageRecord

MIXTURE = MixtureConfig(validation_fraction=0.55, history_frames=2)
PROFILE = """
setup = "a test arm"
horizon = 0.4
history_rate = 5

[[wrists]]
pose = "observation.pose"
rotation = "quaternion_xyzw"
length_unit = "m"
"""
SMALL = {
    "backbone": {"width": 24, "layers": 1, "heads": 2, "kv_heads": 1, "mlp_width": 24, "vision_width": 8},
    "prompt": {"min_pixels": 256, "image_pixels": 1024, "history_pixels": 256, "history_frames": 2},
    "future": {"queries": 2, "width": 8, "layers": 1, "heads": 2},
    "expert": {"width": 8, "blocks": 1, "heads": 2, "mlp_width": 8, "time_features": 4, "euler_steps": 2},
    "target": {
        "image_size": 28,
        "random_init": {
            "model_type": "dinov2",
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
    },
}
HISTORY = (
    StageRecord(stage="vlm_sft", steps=2, losses=("token", "future"), trained=("vlm", "future_head")),
    StageRecord(stage="action_sft", steps=2, losses=("flow",), trained=("expert",)),
)


def record(
    folder, seed=0, lengths=(12, 14, 12, 14, 12), task="reach", order=(0, 1, 2), edit=lambda state: state
):
    """An arm whose actions are a joint's position, a velocity and a switch. Its wrist goes 5 cm a frame."""
    rng, order, episodes = np.random.default_rng(seed), list(order), []
    names = {"action_names": np.array(["elbow", "base_velocity", "suction"])[order].tolist()}
    names |= {"state_names": ["height", "elbow"], "pose_names": list("xyzijkw")}
    with LeRobotWriter(folder, fps=10, robot_type="tester", cameras=["front"], **names) as writer:
        for episode, frames in enumerate(lengths):
            elbow = 60 * np.sin(rng.uniform(0, 6) + 0.15 * np.arange(frames + 1))
            state = np.c_[rng.uniform(1, 2, frames), elbow[:-1]]
            actions = np.c_[elbow[1:], rng.normal(size=frames), 5 + (np.arange(frames) > 5)]
            path = np.cumsum(0.05 * np.eye(3)[np.arange(episode, episode + frames) // 4 % 3], axis=0)
            writer.add_episode(
                images={"front": rng.integers(0, 256, (frames, 32, 32, 3), dtype=np.uint8)},
                state=edit(state),
                actions=actions[:, order],
                pose=np.c_[(-1) ** episode * path, np.tile((0, 0, 0, 1), (frames, 1))],
                task=task,
            )
            episodes.append(SimpleNamespace(state=state, actions=actions))
    return episodes


def conclude(run, sources, bf16=None, /, notes=(), **report):
    run.file("results").unlink(missing_ok=True)
    run.write("recipe", run.read("recipe") | {"report": report})
    target = CachedTarget(ModelConfig.model_validate(SMALL).target)
    return conclude_run(
        run, sources, MIXTURE, device="cpu", bf16=bf16, micro_batch=8, target=target, notes=notes
    )


@pytest.fixture(scope="package")
def bench(tmp_path_factory):
    """`run` has been trained on `robot` and on `video`, whose labels are withheld, and is not yet concluded."""
    folder = tmp_path_factory.mktemp("bench")
    (folder / "arm.toml").write_text(PROFILE)
    episodes = record(folder / "robot")
    record(folder / "video", seed=1)
    sources = open_sources(
        SourceConfig(path=folder / name, embodiment=folder / "arm.toml", withhold=withhold)
        for name, withhold in {"robot": (), "video": ("wrists", "actions")}.items()
    )
    robot = sources[0].embodiment
    motions = list(np.random.default_rng(0).normal(0, 0.05, (60, 4, 6)))
    torch.manual_seed(0)
    model = build_model(
        ModelConfig.model_validate(SMALL),
        MotionTokenizer.fit(motions, 0.02, vocab_size=128, kind="wrist"),
        {robot.name: robot},
        training_statistics(sources, MIXTURE),
        ["reach"],
    ).eval()
    with torch.no_grad():
        for weight in model.expert.parameters():
            weight.normal_(std=0.3)

    run, manifest = RunFolder(folder / "run"), model.manifest.with_split(sources, MIXTURE)
    model.manifest = manifest.model_copy(update={"thinks": True, "history": HISTORY[:1]})
    save_model(model, run.after("vlm_sft"))
    model.manifest = model.manifest.model_copy(update={"acts_for": (robot.name,), "history": HISTORY})
    save_model(model, run.checkpoint)
    stages = {name: {"steps": 2} for name in ("vlm_sft", "action_sft", "rl", "post_train")}
    run.write(
        "recipe", {"seed": 0, "data": {}, "report": {}, "simulation": {"tasks": ["drawer-open"]}, **stages}
    )
    stored = [{"config": s.config.model_dump(mode="json"), "identity": s.identity()} for s in sources]
    run.write("data", {"sources": stored, "mixture": MIXTURE.model_dump(mode="json")})
    step = {"seconds": 1, "dropped": 0, "loss": 1}
    run.write_metrics(
        [
            step | {"stage": own.stage, "step": number} | {f"{loss}_loss": 1 / number for loss in own.losses}
            for own in HISTORY
            for number in (1, 2)
        ]
    )
    return SimpleNamespace(
        folder=folder,
        run=run,
        model=model,
        sources=sources,
        mixture=MIXTURE,
        episodes=episodes,
        held_out=manifest.held_out_episodes(sources[0]),
        record=record,
        conclude=conclude,
    )


@pytest.fixture(scope="package")
def concluded(bench, tmp_path_factory):
    run = RunFolder(shutil.copytree(bench.run.path, tmp_path_factory.mktemp("concluded") / "run"))
    with run.claim():
        conclude(run, bench.sources, notes=["Skipping rl: no video."])
    return run


@pytest.fixture
def run(concluded, tmp_path):
    """A concluded run that a test may change."""
    return RunFolder(shutil.copytree(concluded.path, tmp_path / "run"))
