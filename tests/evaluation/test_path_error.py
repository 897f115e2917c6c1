"""The path error that measures what RL learns from video."""

import numpy as np
import pytest
import torch

from thinkworld_evaluation.analyses import path_error
from thinkworld_evaluation.hardware import Hardware
from thinkworld_policy import motion_of

RL = {"sources": None, "replay_sources": None, "max_cod_tokens": 4}


def measure(bench, sources):
    folder, hardware = bench.run.checkpoint, Hardware(torch.device("cpu"), micro_batch=32)
    return path_error.measure_path_error(folder, folder, sources, bench.mixture, RL, hardware)


@pytest.mark.parametrize("written", ["truth", "malformed"])
def test_path_error_has_known_answers(bench, monkeypatch, written):
    batch, sample_motions = [], path_error._sample_motions

    def remember(model, samples, uniforms):
        batch[:] = samples
        return sample_motions(model, samples, uniforms)

    def cods_of(model, generation, windows):
        true = model.processor.motion_tokenizer.encode([motion_of(sample.wrists) for sample in batch])
        return [[cod if written == "truth" else None] * 4 for cod in true]

    monkeypatch.setattr(path_error, "_sample_motions", remember)
    monkeypatch.setattr(path_error, "cods_of", cods_of)
    errors = measure(bench, bench.sources)
    assert {group.split("/")[0] for group in errors["after"].groups} == {"video"}
    assert set(errors["labelled_before"].groups) == {f"robot/{episode}" for episode in bench.held_out}
    # The wrist goes 5 cm a frame for 4 frames: in a line that is 137 mm RMS, and around a corner no less than 100.
    assert max(errors["no_motion"].values) == pytest.approx(0.05 * np.sqrt(7.5))
    assert min(errors["no_motion"].values) > 0.1
    if written == "truth":
        assert max(errors["after"].values) <= 0.03
    else:
        assert errors["after"].values == pytest.approx(errors["no_motion"].values)


def test_it_is_measured_only_where_poses_were_withheld(bench):
    assert measure(bench, bench.sources[:1]) == {}
