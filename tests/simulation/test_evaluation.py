"""The evaluation loop, on a world so small that every answer is known."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_simulation import evaluate
from thinkworld_simulation.environment import Stream, generator


class Line:
    """A point that must get to 6 in the task "near" and to 1000 in "far". It keeps to the protocol of 0.2.0."""

    fps, shift, action_names = 20, "none", ("dx",)

    def __init__(self):
        self.executed, self.scenes, self.drawn, self.open = [], [], 0, 0

    def check_tasks(self, tasks):
        pass

    def check_episodes(self, task, episodes):
        pass

    def why_not(self, task):
        return None

    def step_cap(self, task):
        return 7

    def mujoco_version(self):
        return "none"

    def make(self, task):
        self.instruction, self.goal = f"go {task}", {"near": 6, "far": 1000}[task]
        self.open += 1
        return self

    def reset(self, scene, episode):
        self.x = 0
        self.scenes.append(scene.random())

    def step(self, action):
        self.executed.append(action[0])
        self.x += action[0]
        return self.x >= self.goal

    def state(self):
        return np.float32([self.x])

    def pictures(self):
        self.drawn += 1
        return {"main": self.video_frame()}

    def video_frame(self):
        return np.full((2, 2, 3), self.x, np.uint8)

    def close(self):
        self.open -= 1


class Fixed:
    def __init__(self, chunk=((1,), (2,), (3,), (4,))):
        self.chunk, self.episodes = chunk, []

    def reset(self):
        self.episodes.append([])

    def infer(self, observation):
        self.episodes[-1].append(observation)
        return self.chunk


@pytest.mark.parametrize(
    ("rows", "executed", "times"),
    [
        (1, [1] * 7, [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]),
        (4, [1, 2, 1, 2, 1, 2, 1], [0, 0.1, 0.2, 0.3]),
        (7, [1, 2, 3, 1, 2, 3, 1], [0, 0.15, 0.3]),
    ],
)
def test_half_a_chunk_runs_between_pictures(rows, executed, times):
    world, policy = Line(), Fixed(np.arange(1, rows + 1)[:, None])
    evaluate(lambda: policy, world, tasks=["far"], episodes=2, seed=0)
    assert world.executed == executed * 2
    assert [[seen.time for seen in episode] for episode in policy.episodes] == [times] * 2
    assert world.drawn == 2 * len(times)
    assert policy.episodes[0][0].instruction == "go far"


@pytest.mark.parametrize(
    ("steps", "executed"), [(1, [1] * 7), (3, [1, 2, 3, 1, 2, 3, 1]), (9, [1, 2, 3, 4, 1, 2, 3])]
)
def test_execute_steps_replaces_the_half_up_to_a_whole_chunk(steps, executed):
    world = Line()
    evaluate(Fixed, world, tasks=["far"], episodes=1, seed=0, execute_steps=steps)
    assert world.executed == executed


def test_scores_and_films():
    world, seen = Line(), []
    result = evaluate(
        Fixed, world, tasks=["near", "far"], episodes=3, seed=0, videos=1, on_episode=seen.append
    )
    assert (result.success, result.episodes) == (0.5, 6)
    assert {task: score.success for task, score in result.tasks.items()} == {"near": 1, "far": 0}
    assert [rollout.steps for rollout in seen] == [4, 4, 4, 7, 7, 7]
    assert [rollout.frames is not None for rollout in seen] == [True, False, False] * 2
    assert result.videos["near"][0].frames[:, 0, 0, 0].tolist() == [0, 1, 3, 4, 6]
    assert world.open == 0


def test_a_scene_depends_on_seed_task_and_episode_alone():
    both, one, other = Line(), Line(), Line()
    evaluate(Fixed, both, tasks=["near", "far"], episodes=3, seed=5)
    evaluate(Fixed, one, tasks=["far"], episodes=2, seed=5)
    evaluate(Fixed, other, tasks=["far"], episodes=2, seed=6)
    assert one.scenes == both.scenes[3:5]
    assert len({*both.scenes, *other.scenes}) == 8


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 2**128 - 1), st.integers(0, 2**128 - 1))
def test_no_seeds_make_evaluation_repeat_a_recorded_scene(recording_seed, seed):
    world = Line()
    evaluate(Fixed, world, tasks=["near"], episodes=3, seed=seed)
    recorded = {
        generator(Stream.RECORDING, used, "near", episode, attempt).random()
        for used in (recording_seed, seed)
        for episode in range(3)
        for attempt in range(2)
    }
    assert recorded.isdisjoint(world.scenes)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [([1, 2], "shape"), ([[1, 2]], "shape"), (np.zeros((0, 1)), "shape"), ([[1], [np.nan]], "NaN")],
)
def test_a_bad_chunk_is_an_error_and_no_score(chunk, message):
    world = Line()
    with pytest.raises(ValueError, match=message):
        evaluate(partial(Fixed, chunk), world, tasks=["near"], episodes=1, seed=0)
    assert world.open == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"workers": 0}, "workers"),
        ({"videos": -1}, "videos"),
        ({"execute_steps": 0}, "execute_steps"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**128}, "seed"),
        ({"workers": 2}, "top-level"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(lambda: Fixed(), Line(), **{"tasks": ["near"], "episodes": 1, "seed": 0, **change})
