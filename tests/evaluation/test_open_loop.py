"""Open-loop evaluation: its figures against known answers, its choice of episodes, and its refusals."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkworld_episodes import InputError, SourceConfig
from thinkworld_evaluation import evaluate_open_loop, held_out_action_error, print_open_loop, report
from thinkworld_evaluation.open_loop.replay import plan_stretches
from thinkworld_policy import Policy, collate

STEPS, STRIDE = 4, 2


@pytest.fixture(scope="module")
def result(bench):
    return evaluate_open_loop(bench.run.path, bench.folder / "robot")


@pytest.fixture
def bare(bench, tmp_path):
    """The checkpoint outside its run."""
    return shutil.copytree(bench.run.checkpoint, tmp_path / "checkpoint")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_figures_are_those_of_a_robots_own_loop_and_of_the_definition(bench, result):
    policy, errors, still, jumps = Policy.from_pretrained(bench.run.checkpoint), [], [], []
    for episode in bench.held_out:
        policy.reset()
        state, actions = bench.episodes[episode].state, bench.episodes[episode].actions
        for frame in range(0, len(actions) - STEPS + 1, STRIDE):
            seen = bench.sources[0].sample(episode, frame).observation
            chunk, recorded = policy.infer(replace(seen, history=())), actions[frame : frame + STEPS]
            held = np.array([state[frame, 1], 0, actions[max(0, frame - 1), 2]])
            errors.append(abs(chunk - recorded))
            still.append(abs(held - recorded))
            jumps.append(abs(chunk[0] - held))
    found = np.array([(own.error, own.hold_still_error, own.jump) for own in result.channels.values()])
    expected = np.c_[np.mean(errors, (0, 1)), np.mean(still, (0, 1)), np.max(jumps, 0)]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert (result.error, result.hold_still_error) == pytest.approx(
        (np.mean(errors), np.mean(still)), rel=1e-4
    )
    assert (result.episodes, result.chunks, result.split) == (len(bench.held_out), len(errors), "held out")
    assert 1 < result.episodes < 5


def test_the_checkpoint_alone_knows_its_robot_and_its_held_out_episodes(bench, bare, result, tmp_path):
    moved = shutil.copytree(bench.folder / "robot", tmp_path / "robot")
    assert evaluate_open_loop(str(bare), [moved]) == result


def test_new_recordings_are_all_used_whatever_their_channels_order(bench, tmp_path):
    for name, order in {"same": (0, 1, 2), "turned": (2, 0, 1)}.items():
        bench.record(tmp_path / name, seed=5, lengths=(8, 3), order=order, task="")
    same, turned = (evaluate_open_loop(bench.run.path, tmp_path / name) for name in ("same", "turned"))
    assert (same.split, same.episodes, same.chunks) == ("unseen", 2, 3 + 1)
    assert turned.channels == same.channels


def test_a_checkpoint_that_records_no_split_takes_its_runs_or_says_so(bench, run, bare, result):
    for folder in run.checkpoint, bare:
        edit(folder / "thinkworld.json", held_out={})
    assert evaluate_open_loop(run.path, bench.folder / "robot") == result
    unknown = evaluate_open_loop(bare, bench.folder / "robot", max_chunks=5)
    assert (unknown.split, unknown.episodes, unknown.chunks) == ("unknown", 5, 5)
    assert "may have seen" in unknown.notes[0]
    assert "A sample of 5 chunks" in unknown.notes[1]


def test_the_runs_settings_are_used_but_never_the_code_that_they_name(bench, run, result):
    data = run.read("data")
    excluded = bench.held_out[0]
    data["sources"][0]["config"] |= {"exclude": [excluded], "reader": "nowhere:Reader"}
    run.write("data", data)
    found = evaluate_open_loop(run.path, bench.folder / "robot")
    assert found.episode_names["robot"] == result.episode_names["robot"][1:]
    with pytest.raises(InputError, match="give it as --data with --reader nowhere:Reader"):
        report(run.path, again=True)
    with pytest.raises(InputError, match=r"at 20 fps, but the checkpoint acts for arm .* at 10 fps"):
        evaluate_open_loop(run.path, SourceConfig(path=bench.folder / "robot", fps=20))


def test_training_episodes_are_never_passed_off_as_held_out(bench, bare):
    manifest = bench.model.manifest.with_split(
        bench.sources, bench.mixture.model_copy(update={"validation_fraction": 0})
    )
    (bare / "thinkworld.json").write_text(manifest.model_dump_json())
    with pytest.raises(InputError, match="held out no episode of robot"):
        evaluate_open_loop(bare, bench.folder / "robot")


def test_an_instruction_that_the_policy_refuses_is_skipped_and_named(bench, tmp_path):
    bench.record(tmp_path / "wordy", seed=6, lengths=(6,), task="reach " * 2000)
    bench.record(tmp_path / "plain", seed=7, lengths=(6,))
    both = evaluate_open_loop(bench.run.path, [tmp_path / "wordy", tmp_path / "plain"])
    assert list(both.episode_names) == ["plain"]
    assert "2 of 4 chunks could not be replayed" in both.notes[-1]
    with pytest.raises(InputError, match=r"Nothing could be replayed.*instruction"):
        evaluate_open_loop(bench.run.path, tmp_path / "wordy")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.integers(1, 20), st.integers(1, 400))
def test_the_work_is_bounded_and_every_chunk_is_whole(lengths, stride, budget):
    source = SimpleNamespace(
        index=SimpleNamespace(starts=np.cumsum([0, *lengths])),
        embodiment=SimpleNamespace(steps=20),
        episode_names=[f"episode {number}" for number in range(len(lengths))],
    )
    stretches = plan_stretches([(source, number) for number in range(len(lengths))], stride, budget)
    assert sum(len(stretch.frames) for stretch in stretches) <= budget
    assert len({stretch.episode for stretch in stretches}) == len(stretches) >= min(len(lengths), budget, 8)
    for stretch in stretches:
        assert stretch.frames.step == stride
        assert stretch.frames[-1] <= max(0, lengths[stretch.episode] - 20)


def test_a_model_in_training_is_scored_alike_and_can_go_on_training(bench, result):
    model, manifest = bench.model, bench.model.manifest
    model.manifest = manifest.model_copy(update={"acts_for": ()})
    try:
        model.expert.train()
        generator = torch.get_rng_state()
        assert held_out_action_error(model, bench.sources, bench.mixture) == pytest.approx(
            result.ratio, rel=1e-4
        )
        assert (model.manifest.acts_for, model.expert.training, model.backbone.training) == ((), True, False)
        assert torch.equal(generator, torch.get_rng_state())
        example = model.processor.example(bench.sources[0].sample(0, 0, bench.mixture), 0, {"actions"})
        batch = collate([example], model.expert.config.action_width)
        model.compute_losses(batch, model(batch))["flow_loss"].backward()
        assert held_out_action_error(model, bench.sources[1:], bench.mixture) is None
    finally:
        model.manifest = manifest
        model.eval().zero_grad()


def test_the_table_the_json_and_the_plots(bench, result, tmp_path, capsys):
    print_open_loop(result)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:6]] == ["channel", "elbow", "base_velocity", "suction", "all"]
    assert float(lines[5].split()[1]) == pytest.approx(result.error, rel=5e-3)
    assert "Is the policy better than holding still? No." in lines
    print_open_loop(result, as_json=True)
    assert json.loads(capsys.readouterr().out).keys() >= {"error", "hold_still_error", "channels", "episodes"}

    evaluate_open_loop(bench.run.path, bench.folder / "robot", out=tmp_path / "new")
    page = (tmp_path / "new/actions.html").read_text()
    assert page.count("predicted and recorded actions") == 3 * len(result.traces)
    np.testing.assert_allclose(
        result.traces[0].recorded[1], bench.episodes[bench.held_out[0]].actions[2:4], atol=1e-4
    )


def test_bad_input_gets_its_cause(bench, tmp_path):
    bench.record(tmp_path / "other", lengths=(6,), order=(0, 1))
    bench.record(tmp_path / "scaled", lengths=(12, 12), edit=lambda state: 1000 * state)
    (tmp_path / "actions.html").write_text("mine")
    for changes, message in [
        ({"data": tmp_path / "other"}, r"actions \['elbow', 'base_velocity'\].*but the checkpoint acts for"),
        ({"data": tmp_path / "scaled"}, "unit"),
        ({"data": []}, "--data"),
        ({"checkpoint": bench.run.after("vlm_sft")}, "untrained"),
        ({"out": tmp_path}, "not a ThinkWorld report"),
        ({"execute_steps": 5}, "a chunk has 4 steps"),
        ({"max_chunks": 0}, "1 or more"),
        ({"device": "abacus"}, "abacus"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate_open_loop(**{"checkpoint": bench.run.path, "data": bench.folder / "robot"} | changes)
    assert (tmp_path / "actions.html").read_text() == "mine"
