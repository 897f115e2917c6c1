"""The plain answers that a report opens with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from thinkworld_evaluation.analyses.stored import Analyses, Interval, PathRow
from thinkworld_evaluation.open_loop.stored import OpenLoop, Replays

Tone = Literal["good", "bad", "unsure", "none"]

_FEW_EPISODES = 5
"""A bootstrap over fewer episodes than this gives an interval that is far too narrow."""
_LEAST_EFFECT = 0.005
"""A difference in cosine below this is too small for RL's reward to rank CoDs by."""
_NAMED_CHANNELS = 6
_ACTIONS = "Is the policy better than holding still?"
_PLAN = "Does the plan beat no motion?"
_IMAGINATION = "Does imagination depend on the CoD?"


class Verdict(NamedTuple):
    question: str
    answer: str
    tone: Tone
    details: Sequence[str]


def digits(value: float) -> str:
    """Writes a number with three significant digits and no exponent."""
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def verdicts(
    results: Mapping[str, Any] | None,
    replays: Replays | None,
    analyses: Analyses | None,
    problems: Mapping[str, Sequence[str]] | None,
) -> list[Verdict]:
    """Answers each question that the page has figures for. A run's page also says what was not measured."""
    found = []
    if results and "success" in results:
        found.append(_success_verdict(results))
    if replays:
        found += [action_verdict(robot, replays.best.get(robot.embodiment)) for robot in replays.robots]
        for robot, reason in replays.left_out.items():
            found.append(Verdict(_ACTIONS, f"Not measured for {robot}", "none", [reason]))
    if analyses:
        found += [plan_verdict(analyses, results or {}), imagination_verdict(analyses)]
    if problems is not None:
        found.append(_data_verdict(problems))
    if results and results.get("notes"):
        found.append(
            Verdict("What did training report?", _count(results["notes"], "note"), "unsure", results["notes"])
        )
    return found


def action_verdict(result: OpenLoop, best_error: float | None = None) -> Verdict:
    """`best_error` is that of the run's best checkpoint, where `result` is of the last one."""
    if result.ratio is None:
        return Verdict(
            _ACTIONS, "Cannot tell", "none", [f"{result.embodiment} never moves in {result.scope}."]
        )
    answer, tone = _is_below_zero(
        result.error - result.hold_still_error, result.difference_interval, result.episodes
    )
    details = [
        f"On {result.scope}, the error of {result.embodiment} is {result.ratio:.0%} of that of holding still:"
        f" {digits(result.error)} against {digits(result.hold_still_error)}, in the robot's units."
    ]
    if result.split == "unknown" and tone == "good":
        answer, tone = "Probably", "unsure"
        details.append("Training may have seen these episodes.")
    if result.episodes < _FEW_EPISODES:
        details.append("So few episodes give only a rough figure.")
    worse = [name for name, own in result.channels.items() if own.error > own.hold_still_error]
    if worse:
        names = f": {', '.join(worse)}" if len(worse) <= _NAMED_CHANNELS else ""
        details.append(
            f"It is worse than holding still on {len(worse)} of {len(result.channels)} channels{names}."
        )
    name, channel = max(result.channels.items(), key=lambda item: item[1].jump)
    details.append(
        f"The worst jump at a chunk's first step is {digits(channel.jump)}, on {name}. The worst that was recorded"
        f" there is {digits(channel.recorded_jump)}."
    )
    if tone == "bad":
        details.append("This policy is not ready for a robot: train for longer, or record more episodes.")
    if best_error is not None:
        details.append(
            f"These figures are of checkpoint/. The error of best/ is {digits(best_error)}, but it was chosen on"
            " these same episodes."
        )
    return Verdict(_ACTIONS, answer, tone, details)


def plan_verdict(analyses: Analyses, results: Mapping[str, Any]) -> Verdict:
    rows = [row for row in analyses.paths.rows if row.compared] if analyses.paths else []
    if rows:
        return _worst_of(_source_plan_verdict(row, analyses) for row in rows)
    if "after" in (errors := results.get("path_error", {})):
        answer, tone = _is_below_zero(errors["after"] - errors["no_motion"], None, 0)
        if results["path_error_intervals"]["after"][1] < results["path_error_intervals"]["no_motion"][0]:
            answer, tone = "Yes", "good"
        return Verdict(_PLAN, answer, tone, [_path_sentence("video", errors["after"], errors["no_motion"])])
    if analyses.table and not analyses.thinks:
        reason = (
            "This model writes no CoD, or planned wrist path. `thinkworld inspect` says what its data lacks."
        )
    elif analyses.paths:
        reason = "No held-out window has measured wrist poses to compare with."
    else:
        reason = next(iter(analyses.left_out.values()), "The wrist paths were not computed.")
    return Verdict(_PLAN, "Not measured", "none", [reason])


def imagination_verdict(analyses: Analyses) -> Verdict:
    swaps = {"donor": "another sample's CoD", "shuffled": "its own CoD shuffled"}
    swap = next((name for name in swaps if name in analyses.table), None)
    if swap is None:
        reason = next(iter(analyses.left_out.values()), "It was not analysed.")
        return Verdict(
            _IMAGINATION, "Not measured", "none", ["This model writes no CoD." if analyses.table else reason]
        )
    row, own, copy = (analyses.table[name] for name in (swap, "generated", "copy"))
    difference = row.moving_difference or 0.0
    answer, tone = _is_below_zero(difference, row.moving_difference_interval, row.episodes)
    if difference > -_LEAST_EFFECT:
        answer, tone = "Hardly" if tone == "good" else "No", "bad"
    details = [
        f"Where the scene moves, imagined and observed features have a cosine of {own.moving:.3f} after the model's"
        f" own CoD. After {swaps[swap]}, that changes by {difference:+.3f}. Copying the current frame scores"
        f" {copy.moving:.3f}."
    ]
    if tone == "bad":
        details.append("RL's reward can then hardly tell a good plan from a bad one.")
    return Verdict(_IMAGINATION, answer, tone, details)


def _is_below_zero(difference: float, interval: Interval, episodes: int) -> tuple[str, Tone]:
    if difference >= 0:
        return "No", "bad"
    if interval is None or episodes < _FEW_EPISODES:
        return "Probably", "unsure"
    return ("Yes", "good") if interval[1] < 0 else ("Not clearly", "unsure")


def _source_plan_verdict(row: PathRow, analyses: Analyses) -> Verdict:
    assert row.error is not None and row.no_motion is not None
    episodes = len({window.episode for window in analyses.windows if window.source == row.source})
    answer, tone = _is_below_zero(row.error - row.no_motion, row.difference_interval, episodes)
    sentence = _path_sentence(row.source, row.error, row.no_motion)
    if row.malformed:
        sentence += f" {row.malformed} of {row.samples} CoDs are malformed."
    return Verdict(_PLAN, answer, tone, [sentence])


def _worst_of(parts: Iterable[Verdict]) -> Verdict:
    """Joins the sources' verdicts into one."""
    parts = list(parts)
    details = [line for part in parts for line in part.details]
    tones = {part.tone for part in parts}
    if "bad" in tones and len(tones) > 1:
        return Verdict(parts[0].question, "On some sources", "unsure", details)
    return next((part for part in parts if part.tone != "good"), parts[0])._replace(details=details)


def _path_sentence(source: str, error: float, no_motion: float) -> str:
    return (
        f"On {source}, the planned wrist path is {digits(1000 * error)} mm from the measured one, and predicting no"
        f" motion is {digits(1000 * no_motion)} mm from it."
    )


def _success_verdict(results: Mapping[str, Any]) -> Verdict:
    low, high = results["interval"]
    details = [
        f"Over {results['episodes']} episodes in unseen scenes. The 95% interval is {low:.0%} to {high:.0%}."
    ]
    if shifts := results.get("shifts"):
        rates = ", ".join(f"{name} {score['success']:.0%}" for name, score in shifts.items())
        details.append(f"Under shifts: {rates}.")
    return Verdict("How often does the policy succeed?", f"{results['success']:.0%}", "none", details)


def _data_verdict(problems: Mapping[str, Sequence[str]]) -> Verdict:
    question = "What was wrong with the data?"
    lines = [f"{source}: {line}" for source, own in problems.items() for line in own]
    if not lines:
        return Verdict(question, "Nothing", "good", ["The readers found no problem."])
    return Verdict(question, _count(lines, "problem"), "unsure", lines)


def _count(lines: Sequence[str], noun: str) -> str:
    return f"1 {noun}" if len(lines) == 1 else f"{len(lines):,} {noun}s"
