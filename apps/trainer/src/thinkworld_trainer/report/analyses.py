"""Runs the paper's analyses on held-out episodes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from pydantic import Field, NonNegativeInt

from thinkworld_policy import ThinkWorld
from thinkworld_policy.probes import similarities, write_cods
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.progress import console
from thinkworld_trainer.report.closed_loop import rollouts
from thinkworld_trainer.report.figures import Figures
from thinkworld_trainer.report.held_out import HeldOut
from thinkworld_trainer.report.stored import Analyses
from thinkworld_trainer.report.subject import Subject, introduce, subject_of
from thinkworld_trainer.report.table import by_source, summarise, windows_of
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.settings import Settings

ON_DATA = "Table 2, features, attention, t-SNE and wrist paths"
EVERYTHING = "Every analysis"
NEVER_IMAGINED = Analyses(left_out={EVERYTHING: "No stage of this run learnt to write a CoD or to imagine."})

_SAMPLES = 256
_SMALL_PARAMETERS = 20_000_000
_CPU_WORK = 20_000_000_000
"""Windows times the backbone's parameters: about 9 windows of the paper's model."""
_BATCH_BYTES = 512 * 2**20


class ReportConfig(Settings):
    samples: NonNegativeInt = _SAMPLES
    """Held-out windows, shared evenly by the sources. A large model on a CPU takes fewer than the default."""
    sources: tuple[str, ...] | None = Field(None, min_length=1)
    """Those to analyse, by the names that a run prints. By default all."""
    pictures: bool = True
    """False computes Table 2 alone."""


def analyse(
    run: RunFolder, data: Data, features: Features, machine: Machine, config: ReportConfig
) -> dict[str, Any]:
    """Stores `analyses.json`, and returns `{"imagination": {condition: row}}`, or `{}` if there is no Table 2.

    A row has the fields of `stored.Condition`, such as `moving`, `moving_interval` and `moving_difference`.
    """
    if not config.samples:
        return {}
    subject = subject_of(run)
    found = (
        examine(subject, data.only(config.sources), features, machine, config) if subject else NEVER_IMAGINED
    )
    found.store(run)
    return {"imagination": found.model_dump(mode="json", include={"table"})["table"]} if found.table else {}


def examine(
    subject: Subject,
    data: Data,
    features: Features,
    machine: Machine,
    config: ReportConfig,
    whole: Collection[str] = (),
) -> Analyses:
    """`whole` names the sources whose split is unknown. An analysis that cannot be made is left out with its reason."""
    model = subject.load(machine)
    data, notes = introduce(model, data)
    parameters = sum(weight.numel() for weight in model.backbone.parameters())
    count = config.samples
    if slow := machine.device.type == "cpu" and count == _SAMPLES and count * parameters > _CPU_WORK:
        count = max(4, _CPU_WORK // parameters)
        notes.append(f"A model of this size gets {count} windows on a CPU, and {_SAMPLES} on a GPU.")
    samples = HeldOut(data, count, model.processor, whole)
    notes += samples.notes + _scope(data, whole)
    fields: dict[str, Any] = {"model": subject.description, "thinks": model.manifest.thinks, "notes": notes}
    left_out: dict[str, str] = {}

    def attempt(title: str, analysis: Callable[[], dict[str, Any]]) -> None:
        try:
            fields.update(analysis())
        except (ValueError, OSError) as error:
            left_out[title] = " ".join(str(error).split())
            console.print(f"Left out of the report: {title}. {left_out[title]}")

    if samples:
        console.print(f"Analysing {subject.description}, on {len(samples)} windows.")
        batch = 32 if parameters < _SMALL_PARAMETERS else min(4, machine.config.micro_batch)
        attempt(
            ON_DATA,
            partial(_table, model, samples, features, max(1, min(batch, _BATCH_BYTES // samples.largest))),
        )
    else:
        left_out[ON_DATA] = "No source has a usable held-out window with a future frame."
    cods = fields.pop("cods", None)
    if not config.pictures:
        left_out["All but Table 2"] = (
            "The recipe's report.pictures is false. `thinkworld report --again` adds them."
        )
        return Analyses(**fields, left_out=left_out)

    if cods:
        figures = Figures(model, samples, cods, fields["windows"], features)
        attempt("Features and attention", figures.examples)
        attempt("t-SNE", figures.states)
        attempt("Wrist paths", figures.paths)
    if slow:
        left_out["Closed loop"] = "A model of this size needs a GPU for it."
    else:
        attempt("Closed loop", partial(rollouts, subject.actor, model, features))
    return Analyses(**fields, left_out=left_out)


def _table(model: ThinkWorld, samples: HeldOut, features: Features, batch: int) -> dict[str, Any]:
    cods = write_cods(model, samples, episodes=samples.episodes, batch=batch)
    found = similarities(model, samples, cods=cods, target=features, batch=batch)
    windows = windows_of(found, samples.places)
    return {
        "cods": cods,
        "table": summarise(found, samples.episodes),
        "malformed": sum(own.generated is not None and not own.well_formed for own in cods),
        "near_donors": sum(own.donor_shares_episode for own in cods),
        "windows": windows,
        "sources": by_source(windows),
    }


def _scope(data: Data, whole: Collection[str]) -> list[str]:
    notes = []
    if whole:
        notes.append(
            f"All episodes of {', '.join(whole)} were used, and training may have seen some of them."
        )
    if withheld := [source.name for source in data.sources if "wrists" in source.config.withhold]:
        notes.append(
            f"Training was denied the wrist poses of {', '.join(withheld)}. Here they serve as the truth."
        )
    return notes
