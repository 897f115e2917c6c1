"""Erasing what tells a hand from the robot in DINO's features."""

import numpy as np
import pytest
import torch

from thinkworld_episodes import (
    InputError,
    LeRobotWriter,
    MixtureConfig,
    SourceConfig,
    open_sources,
    retarget_sources,
)
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_policy import load_model, save_model
from thinkworld_policy.bodies import erase_bodies

DINO = {
    "model_type": "dinov2",
    "hidden_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 8,
}
SIZES = {"width": 24, "layers": 1, "heads": 2, "kv_heads": 1, "mlp_width": 16}
CONFIG = MixtureConfig(validation_fraction=0)


def recorded(folder, colours):
    """One episode for each task, with a picture that never changes."""
    names = {"state_names": list("xyzg"), "action_names": list("xyzg"), "pose_names": list("xyzijkw")}
    steps = np.random.default_rng(0).uniform(-0.01, 0.01, (20, 3))
    way = steps.cumsum(axis=0) - steps
    with LeRobotWriter(folder, fps=20, robot_type="metaworld", cameras=["main"], **names) as writer:
        for task, colour in colours.items():
            writer.add_episode(
                images={"main": np.full((20, 16, 16, 3), colour, np.uint8)},
                state=np.c_[way, np.ones(20)],
                actions=np.c_[50 * steps, np.ones(20)],
                pose=np.c_[way, np.tile((0, 0, 0, 1), (20, 1))],
                task=task,
            )
    return folder


def corpus_of(folder, robot, hand):
    video = SourceConfig(path=recorded(folder / "hand", hand), retarget=True)
    return Corpus(retarget_sources(open_sources([recorded(folder / "robot", robot), video]), CONFIG), CONFIG)


@pytest.fixture
def model(make_model):
    vision = {"random_init": DINO, "layers": 1, "image_size": 16, "body_directions": 4}
    return make_model(backbone=SIZES | {"vision": vision})


@torch.no_grad()
def tokens(model, source, episode):
    view = source.sample(episode, 0, CONFIG).observation.images["main"]
    return model.backbone.encode_images(torch.tensor(view).permute(2, 0, 1)[None, None])


def test_hand_and_robot_then_look_alike_at_the_same_task_but_other_scenes_do_not(model, tmp_path):
    corpus = corpus_of(tmp_path, {"push": (40, 60, 200)}, {"push": (220, 160, 120), "pull": (30, 200, 40)})
    robot, hand = corpus.sources

    def distance(model, episode):
        return (tokens(model, robot, 0) - tokens(model, hand, episode)).norm()

    before = distance(model, 0), distance(model, 1)
    erase_bodies(model, corpus)
    # Four patches differ in at most four directions.
    assert distance(model, 0) < 0.02 * before[0] and distance(model, 1) > 0.2 * before[1]

    save_model(model, tmp_path / "checkpoint")
    loaded = load_model(tmp_path / "checkpoint")
    erase_bodies(loaded, corpus_of(tmp_path / "later", {"lift": (9, 90, 9)}, {"lift": (200, 9, 200)}))
    torch.testing.assert_close(tokens(loaded, hand, 1), tokens(model, hand, 1))


def test_without_video_nothing_is_erased_and_without_a_shared_task_it_is_refused(model, tmp_path):
    corpus = corpus_of(tmp_path, {"push": (40, 60, 200)}, {"pull": (220, 160, 120)})
    erase_bodies(model, corpus.only(["robot"]))
    assert not model.backbone.body_directions.any()
    with pytest.raises(InputError, match="caption it with the same words"):
        erase_bodies(model, corpus)
