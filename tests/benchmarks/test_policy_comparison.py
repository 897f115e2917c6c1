"""What `benchmarks/policies.py` stores under which name, and the verdicts that it draws from stored results."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return SimpleNamespace(
        **{name: import_module(f"policies_{name}") for name in ("candidates", "cells", "report")}
    )


def stored(success, seconds=100.0):
    result = {"success": success, "shifts": {"none": success}, "seconds": seconds, "episodes": 50}
    return SimpleNamespace(result=lambda: result)


def test_a_cell_is_trained_again_only_if_its_weights_would_differ(script, tmp_path):
    cells, candidates = script.cells, script.candidates
    training = cells.PeerTraining("whole", candidates.Settings("act"), 30, candidates.Inference())
    peer = cells.Cell(tmp_path, cells.SUITES["demo"], 0, training, "cpu", episodes=5, max_steps=60)
    acts_otherwise = replace(training, inference=candidates.Inference(executed=1.0))
    for other in replace(peer, episodes=6), replace(peer, training=acts_otherwise):
        assert other.training_file == peer.training_file
        assert other.score_file != peer.score_file

    ours = cells.OurTraining("tiny", (), "first")
    trainings = [
        replace(training, seconds=31),
        replace(training, settings=candidates.Settings("act", rate=1.0)),
        ours,
        replace(ours, digest="second"),
        replace(ours, steps={"post_train": 10}),
    ]
    different = [peer, replace(peer, seed=1), *(replace(peer, training=own) for own in trainings)]
    assert len({cell.folder for cell in different}) == len(different)


def test_the_ratio_is_of_the_best_peers_failures_on_the_seeds_that_all_have(script, tmp_path, capsys):
    rows = {
        "ours": {0: stored(0.9), 1: stored(0.2)},
        "act": {0: stored(0.5), 1: stored(0.9)},
        "diffusion": {0: stored(0.7, seconds=50), 1: None},
    }
    summary = script.report.print_report({"demo": rows}, {1.0: rows}, {"demo": {}}, tmp_path / "plot.png")
    assert (summary["ratio"], summary["demo"]["best_peer"]) == (3.0, "diffusion")
    assert "demo: diffusion [1]" in summary["missing"]
    assert "Diffusion Policy had only 50% of our time" in capsys.readouterr().out


def test_both_sides_are_timed_to_where_they_first_reach_the_peers_final_score(script, tmp_path):
    curve = {
        0.2: {"ours": {0: stored(0.5, 20)}, "act": {0: stored(0.2, 20)}},
        0.6: {"ours": {0: stored(0.9, 60)}, "act": {0: stored(0.7, 60)}},
        1.0: {"ours": {0: stored(1.0)}, "act": {0: stored(0.6)}},
    }
    summary = script.report.print_report({"demo": curve[1.0]}, curve, {"demo": {}}, tmp_path / "plot.png")
    assert [summary["curve"][key] for key in ("seconds", "peer_seconds")] == pytest.approx([30, 52])
    assert not summary["curve"]["met"]
    assert summary["ratio"] == 40  # No failure counts as half of one in 50 episodes.
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
