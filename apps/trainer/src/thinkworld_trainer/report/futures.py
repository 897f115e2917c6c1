"""Imagined futures beside observed ones, for samples that training did not see."""

import io
from collections.abc import Collection

import torch
from matplotlib.figure import Figure

from future_imagination import feature_metrics, pca_colors
from thinkworld_policy import load_model, think, to_device
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import Steps, Stream
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.run_folder import RunFolder, write_whole

_SAMPLES, _MAX_TOKENS = 8, 256


@torch.no_grad()
def draw_futures(
    run: RunFolder, stages: Collection[str], data: Data, features: Features, machine: Machine
) -> None:
    """Uses the model as the last stage that thinks left it, since post-training moves it under the head."""
    stage = next((name for name in ("rl", "vlm_sft") if name in stages), None)
    mixture = data.mixture({"future"}, 0, "validation")
    if stage is None or not mixture:
        return
    model = load_model(run.after(stage) if run.after(stage).exists() else run.checkpoint).to(machine.device)
    model.bf16 = machine.bf16_for(model)
    stream = Stream(mixture, _SAMPLES, range(1), 0, {"future", "current"})
    alone = Machine(machine.config.model_copy(update={"micro_batch": _SAMPLES}), machine.device)
    (step,) = Steps([stream], model.processor, model.expert.config.action_width, alone).load(range(1))
    batch = to_device(step.batches["main"][0], machine.device)
    chance = torch.rand(_SAMPLES, 1, _MAX_TOKENS, generator=torch.Generator().manual_seed(0)).to(
        machine.device
    )
    imagined = think(model, model.read(batch.prompts), batch.windows, chance).imagined[:, 0]
    observed, current = features(batch.futures), features(batch.currents)

    figure = Figure(figsize=(1.5 * _SAMPLES, 6.2), layout="constrained")
    grid = figure.subplots(4, _SAMPLES, subplot_kw={"xticks": [], "yticks": []})
    for i, column in enumerate(grid.T):
        one = slice(i, i + 1)
        frames = [frame.pixels.permute(1, 2, 0).numpy() for frame in (batch.currents[i], batch.futures[i])]
        maps = [colors[0].numpy() for colors in pca_colors(observed[one], imagined[one])]
        for axes, picture in zip(column, [*frames, *maps], strict=True):
            axes.imshow(picture, aspect="auto")
        cosine = feature_metrics(imagined[one], observed[one], current[one])[0]
        column[-1].set_xlabel(f"cosine {float(cosine.mean()):.2f}")
    for axes, title in zip(grid[:, 0], ("now", "future", "its features", "imagined"), strict=True):
        axes.set_ylabel(title)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    write_whole(run.path / "futures.png", png.getvalue())
