"""Runs the paper's analyses on held-out episodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from future_imagination import CachedTarget
from thinkworld_episodes import MixtureConfig, Source
from thinkworld_evaluation.analyses.figures import Figures
from thinkworld_evaluation.analyses.held_out import HeldOut
from thinkworld_evaluation.analyses.rollouts import rollouts
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.analyses.subject import Subject
from thinkworld_evaluation.analyses.table import by_source, summarise, windows_of
from thinkworld_evaluation.config import ReportConfig
from thinkworld_evaluation.failures import on_bad_input
from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.metaworld import METAWORLD
from thinkworld_evaluation.progress import console
from thinkworld_evaluation.sources import Selection, select_episodes
from thinkworld_policy import ThinkWorld
from thinkworld_policy.checkpoint.adoption import adopt
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.probes import similarities, write_cods

ON_DATA = "Table 2, features, attention, t-SNE and wrist paths"
EVERYTHING = "Every analysis"
NEVER_IMAGINED = Analyses(left_out={EVERYTHING: "No stage of this run learned to write a CoD or to imagine."})

_SMALL_PARAMETERS = 20_000_000
_CPU_WORK = 20_000_000_000
"""Windows times the backbone's parameters: about 9 windows of the paper's model."""
_BATCH_BYTES = 512 * 2**20


def examine(
    subject: Subject,
    sources: Sequence[Source],
    mixture_of: Callable[[Source], MixtureConfig | None],
    target: CachedTarget,
    hardware: Hardware,
    config: ReportConfig,
) -> Analyses:
    """Makes each analysis that the model and the data allow, and says why any other is left out.

    `mixture_of` gives the settings that split a source in the model's run, or None if it was not the run's.
    """
    model = subject.load(hardware)
    selections, mixture, notes = _fit_data(model, sources, mixture_of)
    if subject.caution:
        notes.append(subject.caution)
    parameters = sum(weight.numel() for weight in model.backbone.parameters())
    count, usual = config.samples, ReportConfig().samples
    too_slow = hardware.device.type == "cpu" and count == usual and count * parameters > _CPU_WORK
    if too_slow:
        count = max(4, _CPU_WORK // parameters)
        notes.append(f"A model of this size gets {count} windows on a CPU, and {usual} on a GPU.")
    samples = HeldOut(selections, mixture, count, model.processor)
    notes += samples.notes
    fields: dict[str, Any] = {"model": subject.description, "thinks": model.manifest.thinks, "notes": notes}
    left_out: dict[str, str] = {}

    def leave_out(title: str, reason: str) -> None:
        left_out[title] = reason
        console.print(f"Left out of the report: {title}. {reason}")

    def attempt(title: str, analysis: Callable[[], dict[str, Any]]) -> None:
        with on_bad_input(partial(leave_out, title)):
            fields.update(analysis())

    if samples:
        console.print(f"Analysing {subject.description}, on {len(samples)} windows.")
        batch = 32 if parameters < _SMALL_PARAMETERS else min(4, hardware.micro_batch)
        batch = max(1, min(batch, _BATCH_BYTES // samples.largest_bytes))
        attempt(ON_DATA, partial(_table, model, samples, target, batch))
    else:
        left_out[ON_DATA] = "No source has a usable held-out window with a future frame."
    cods = fields.pop("cods", None)
    if not config.pictures:
        left_out["All but Table 2"] = (
            "The recipe's report.pictures is false. `thinkworld report --again` adds them."
        )
        return Analyses(**fields, left_out=left_out)

    if cods:
        figures = Figures(model, samples, cods, fields["windows"], target)
        attempt("Features and attention", figures.examples)
        if model.manifest.thinks:
            attempt("t-SNE", figures.states)
            attempt("Wrist paths", figures.paths)
        else:
            left_out["t-SNE and wrist paths"] = (
                "This model writes no CoD, because it was not trained on wrist poses."
            )
    if METAWORLD in load_manifest(subject.policy).acts_for:
        if too_slow:
            left_out["Closed loop"] = "A model of this size needs a GPU for it."
        else:
            attempt("Closed loop", partial(rollouts, subject, model, target))
    return Analyses(**fields, left_out=left_out)


def _table(model: ThinkWorld, samples: HeldOut, target: CachedTarget, batch: int) -> dict[str, Any]:
    cods = write_cods(model, samples, episodes=samples.episodes, batch=batch)
    found = similarities(model, samples, cods=cods, target=target, batch=batch)
    windows = windows_of(found, samples.indices)
    return {
        "cods": cods,
        "table": summarise(found, samples.episodes),
        "malformed": sum(own.generated is not None and not own.well_formed for own in cods),
        "near_donors": sum(own.donor_shares_episode for own in cods),
        "windows": windows,
        "sources": by_source(windows),
    }


def _fit_data(
    model: ThinkWorld, sources: Sequence[Source], mixture_of: Callable[[Source], MixtureConfig | None]
) -> tuple[list[Selection], MixtureConfig, list[str]]:
    """Puts the recordings under the model's embodiments, and teaches the model any that it does not know.

    Returns their episodes to analyse, the settings with which to read them, and notes for the reader.
    """
    trained, recordings = model.manifest, [source for source in sources if source.format != "questions"]
    mixture = next(filter(None, map(mixture_of, recordings)), MixtureConfig())
    adopted, fitted, mixture = adopt(trained, recordings, mixture)
    # Adopting may widen a known robot's scales for further training. The model is judged with those that it has.
    model.manifest = trained.model_copy(
        update={
            "embodiments": adopted.embodiments | trained.embodiments,
            "statistics": adopted.statistics | trained.statistics,
        }
    )
    selections, notes = [], []
    for as_opened, source in zip(recordings, fitted, strict=True):
        selections.append(select_episodes(trained, source, mixture_of(as_opened)))
        if note := selections[-1].note:
            notes.append(note)
        if source.embodiment.name not in trained.embodiments:
            notes.append(
                f"The model was not trained on the embodiment of {source.name}, so any state is scaled by its own"
                " range."
            )
        if "wrists" in source.config.withhold:
            notes.append(
                f"The source {source.name} was trained without its wrist poses. They are used here as ground truth."
            )
    return selections, mixture, notes
