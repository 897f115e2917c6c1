"""Each Meta-World shift changes one thing in the scene of the same seed, and can be solved."""

from contextlib import closing

import numpy as np
import pytest

from thinkworld_simulation import INSTRUCTIONS, MetaWorldConfig, evaluate
from thinkworld_simulation.metaworld.shifts import FIXED_IN_PLACE, NEW_GOALS, PARAPHRASES
from thinkworld_simulation.shifts import shift_named

WORLD = MetaWorldConfig()


def start(environment, seed=1000):
    environment.reset(np.random.default_rng(seed))
    return environment._observation.copy()


def solve(environment):
    actions = []
    while len(actions) < WORLD.max_steps:
        actions.append(environment.expert_action())
        if environment.step(actions[-1]):
            return actions
    raise AssertionError("the expert failed")


@pytest.fixture(scope="module")
def usual():
    with closing(WORLD.make("push")) as environment:
        return start(environment), environment.images()["main"], solve(environment)


@pytest.mark.parametrize(
    ("shift", "least", "most"), [("semantic", 0, 0), ("object", 0.001, 0.02), ("environment", 0.5, 1)]
)
def test_looks_and_words_leave_the_physics_alone(usual, shift, least, most):
    with closing(WORLD.shifted(shift).make("push")) as environment:
        np.testing.assert_array_equal(start(environment), usual[0])
        picture = environment.images()["main"]
        assert least <= (picture != usual[1]).any(axis=-1).mean() <= most
        assert (environment.instruction == INSTRUCTIONS["push"]) == (shift != "semantic")
        np.testing.assert_array_equal(solve(environment), usual[2])
        start(environment, 1001)
        start(environment)
        np.testing.assert_array_equal(environment.images()["main"], picture)


@pytest.mark.parametrize(("task", "x", "low", "high"), [("push", 4, -0.1, 0.1), ("reach", -3, -0.1, 0.1)])
def test_moved_scenes_are_outside_the_recorded_range_and_solved(task, x, low, high):
    with closing(WORLD.make(task)) as plain, closing(WORLD.shifted("position").make(task)) as moved:
        for seed in range(1000, 1002):
            before, after = start(plain, seed), start(moved, seed)
            assert 0.0199 < max(low - after[x], after[x] - high) < 0.0601
            slide = after[x] - before[x]
            np.testing.assert_allclose((after - before)[[4, 5, 6, -3, -2, -1]], [slide, 0, 0] * 2, atol=1e-4)
            solve(moved)


@pytest.mark.parametrize("task", ["reach", "push", "faucet-open"])
def test_a_new_goal_has_the_same_picture_and_the_old_behaviour_fails(task):
    with closing(WORLD.make(task)) as plain, closing(WORLD.shifted("task").make(task)) as changed:
        np.testing.assert_array_equal(start(changed), start(plain))
        np.testing.assert_equal(changed.images(), plain.pictures())
        assert changed.instruction != plain.instruction
        assert not any(changed.step(action) for action in solve(plain))
        start(changed), start(plain)
        assert not any(plain.step(action) for action in solve(changed))


def test_the_tables_name_real_tasks_and_new_words():
    assert set(PARAPHRASES) == set(INSTRUCTIONS) >= {*NEW_GOALS, *FIXED_IN_PLACE}
    assert len({*PARAPHRASES.values(), *INSTRUCTIONS.values()}) == 100


@pytest.mark.parametrize(("shift", "task"), [("task", "door-open"), ("position", "plate-slide")])
def test_a_task_is_never_run_unshifted_instead(shift, task):
    with pytest.raises(ValueError, match=f"{task} cannot run under the {shift} shift"):
        WORLD.shifted(shift).make(task)
    with pytest.raises(ValueError, match=task):
        evaluate(dict, WORLD.shifted(shift), tasks=["reach", task], episodes=1, seed=0)


def test_names():
    assert [shift_named(name) for name in ("swap", "lan", "env", "Object")] == [
        *("position", "semantic", "environment", "object")
    ]
    with pytest.raises(ValueError, match="use none, object"):
        shift_named("colour")
    with pytest.raises(ValueError):
        MetaWorldConfig(under="object")
