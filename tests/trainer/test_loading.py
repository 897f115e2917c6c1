from dataclasses import replace

import pytest
import torch

from thinkworld_episodes import MixtureConfig
from thinkworld_policy import collate
from thinkworld_policy.inference.history import History
from thinkworld_policy.processing.batch import collate_prompts


def limited(steps, tokens):
    config = steps.processor.config.model_copy(update={"max_tokens": tokens})
    return replace(steps, processor=replace(steps.processor, config=config))


def lengths(data):
    """By each example's seed."""
    (batch,) = data.streams["main"]
    return dict(
        zip(batch.seeds, (batch.prompts.mask.sum(1) + batch.turns.mask.sum((1, 2))).tolist(), strict=True)
    )


def test_long_samples_are_replaced_whole_and_counted(prepare, monkeypatch):
    steps = prepare("vlm_sft", "vlm_sft.batch=16", "machine.micro_batch=16").stage.batches
    before = lengths(steps("train", 0))
    limit, calls = sorted(before.values())[8], []
    short, example = limited(steps, limit), type(steps.processor).example
    monkeypatch.setattr(type(steps.processor), "example", lambda *given: calls.append(1) or example(*given))
    data = short("train", 0)
    after = lengths(data)
    fitting = {seed: length for seed, length in before.items() if length <= limit}
    assert len(after) == 16 and max(after.values()) <= limit and fitting.items() <= after.items()
    assert data.dropped == len(calls) - 16 >= 16 - len(fitting) > 0


def test_dropped_samples_show_in_the_metrics(bench, tmp_path):
    bench.train("scratch", tmp_path, *bench.only("action_sft"), "model.prompt.max_tokens=33")
    assert sum(line["dropped"] for line in bench.metrics(tmp_path)) > 0


def test_a_limit_that_nothing_fits_is_refused(prepare):
    with pytest.raises(ValueError, match=r"in a row were too long.*max_tokens"):
        limited(prepare("vlm_sft").stage.batches, 3)("train", 0)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_the_ranks_shares_make_up_the_batch(prepare, ranks):
    steps = prepare("action_sft").stage.batches

    def seeds(steps):
        return sorted(seed for batch in steps("train", 3).streams["main"] for seed in batch.seeds)

    shares = [seeds(replace(steps, rank=r, world_size=ranks)) for r in range(ranks)]
    assert [seed for share in shares for seed in share] == seeds(steps)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_training_and_deployment_build_the_same_prompts(prepare):
    run = prepare("post_train")
    source, processor = run.stage.data.sources[0], run.model.processor
    body, config = source.embodiment, MixtureConfig(history_frames=processor.config.history_frames)
    memory, remembered = History(body, config.history_frames), set()
    for frame in range(12):
        sample = source.sample(1, frame, config)
        trained = collate([processor.example(sample, 0, {"actions"})], 6).prompts
        observation = memory.recall(replace(sample.observation, history=()))
        memory.remember(observation)
        prompt = processor.prompt(observation, body)
        deployed = collate_prompts([prompt], [[image.pixels() for image in prompt.images]])
        torch.testing.assert_close(vars(deployed), vars(trained), rtol=0, atol=0)
        remembered.add(len(observation.history))
    assert remembered == {0, 1, 2}
