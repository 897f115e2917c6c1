"""The composition task: only the instructed order, followed by rest, succeeds."""

from contextlib import closing

import numpy as np
import pytest

from thinkworld_simulation import BUTTON_TASKS, MetaWorldConfig, RecordConfig
from thinkworld_simulation.metaworld.demonstrations import Demonstrator

WORLD = MetaWorldConfig(image_size=32, cameras=("main",), antialias=False)
STILL = np.array([0, 0, 0, 1.0])


@pytest.fixture(scope="module")
def environments():
    made = {task: WORLD.make(task) for task in BUTTON_TASKS}
    yield made
    for environment in made.values():
        environment.close()


@pytest.fixture(scope="module")
def solutions(environments):
    """Each expert's actions in one and the same scene."""
    found = {}
    for task, environment in environments.items():
        environment.reset(np.random.default_rng(0))
        found[task] = [environment.expert_action()]
        while not environment.step(found[task][-1]):
            found[task].append(environment.expert_action())
    return found


def succeeds(environment, actions):
    environment.reset(np.random.default_rng(0))
    return any(map(environment.step, actions))


@pytest.mark.parametrize("asked", ["press-red-green", "press-green-red"])
def test_a_sequence_fails_in_the_wrong_order_or_half_done(environments, solutions, asked):
    passed = [
        task
        for task, actions in solutions.items()
        if succeeds(environments[asked], [*actions, *[STILL] * 15])
    ]
    assert passed == [asked] and len(solutions[asked]) <= 50


def test_a_single_press_fails_if_the_other_button_is_pressed_too(environments, solutions):
    passed = [task for task, actions in solutions.items() if succeeds(environments["press-red"], actions)]
    assert passed == ["press-red"]


def test_a_wrong_first_press_cannot_be_undone(environments, solutions):
    environment = environments["press-red-green"]
    assert not succeeds(environment, solutions["press-green"])
    assert not any(environment.step(environment.expert_action()) for _ in range(50))


@pytest.mark.parametrize("period", [2, 5])
def test_dithering_fails_even_after_the_right_presses(environments, solutions, period):
    dither = [np.array([(-1.0) ** (step // period), 0, 0.1, 1]) for step in range(40)]
    environment = environments["press-red-green"]
    assert not succeeds(environment, solutions["press-red-green"][:-10] + dither)
    assert environment.should_rest()
    assert any(environment.step(STILL) for _ in range(20))


def test_mashing_both_buttons_for_ever_fails(environments):
    environment = environments["press-red-green"]
    environment.reset(np.random.default_rng(0))
    for step in range(80):
        button = environment._simulator.data.body(("red", "green")[step // 20 % 2]).xpos
        target = np.append(button[:2], 0.2 if step % 20 < 12 else 0.05)
        assert not environment.step(np.append(8 * (target - environment.state()[:3]), 1))
    assert environment._pressed == ["red", "green"]


def test_only_the_instruction_tells_the_tasks_apart(environments, solutions):
    for environment in environments.values():
        environment.reset(np.random.default_rng(1))
    first, *others = (environment.images()["main"] for environment in environments.values())
    assert all(np.array_equal(first, other) for other in others)
    assert len({environment.instruction for environment in environments.values()}) == 4


def test_a_noisy_recording_ends_at_rest_and_play_has_the_same_scene():
    config = RecordConfig(tasks=("press-green-red",), body="hand", action_noise=0.5)
    with closing(Demonstrator(WORLD, config, seed=0)) as demonstrator:
        assert np.ptp(demonstrator.run("press-green-red", 0).pose[-10:, :3], axis=0).max() < 0.015
    with closing(WORLD.make("press-red", play=True)) as play:
        play.reset(np.random.default_rng(0))
        assert [play.step(play.expert_action()) for _ in range(40)] == [False] * 39 + [True]
