"""A benchmark's scores by task, suite and shift, and the table that papers print."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal, TypeVar

from thinkworld_simulation.environment import World
from thinkworld_simulation.scores import Rollout, Score
from thinkworld_simulation.shifts import SHIFTS, Shift

Key = TypeVar("Key")


class TaskScore(Score):
    instruction: str
    """What the policy was told."""
    max_steps: int


class ShiftScore(Score):
    tasks: dict[str, TaskScore]
    suites: dict[str, Score]
    """Empty for a simulator whose tasks are not named `suite/task`."""


class Benchmark(Score):
    """The result of `run_benchmark`.

    `success` and `tasks` pool the shifted episodes, or the unshifted ones if no shift was run.
    """

    version: Literal[1] = 1
    tasks: dict[str, Score]
    average: float
    """The mean over those shifts, or else over the suites, as papers report it."""
    shifts: dict[Shift, ShiftScore]
    left_out: dict[Shift, dict[str, str]]
    """The tasks that each shift did not run, and why."""
    seed: int
    mujoco_version: str | None
    """None for a simulator that is not MuJoCo."""

    def omissions(self) -> list[str]:
        """Describes `left_out` in sentences, one for each shift and reason."""
        lines = []
        for shift, reasons in self.left_out.items():
            for reason in dict.fromkeys(reasons.values()):
                tasks = [task for task in reasons if reasons[task] == reason]
                named = ", ".join(tasks) if shift in self.shifts else "every task"
                lines.append(f"The {shift} shift leaves out {named}: {reason}.")
        return lines

    def table(self) -> str:
        """Formats success in percent: the unshifted suites and their mean, then the shifts and theirs."""
        blocks: list[dict[str, Score | None]] = []
        if plain := self.shifts.get("none"):
            blocks.append(dict(plain.suites or {"unshifted": plain}))
        if shifted := [shift for shift in SHIFTS[1:] if shift in self.shifts or shift in self.left_out]:
            blocks.append({shift: self.shifts.get(shift) for shift in shifted})
        columns = [("", "success, %", "95% interval", "episodes")]
        for block in blocks:
            columns.append(("|",) * 4)
            columns += [_column(name, score) for name, score in block.items()]
            if len(rates := [score.success for score in block.values() if score]) > 1:
                columns.append(("Avg.", f"{100 * fmean(rates):.1f}", "", ""))
        padded = [
            [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
            for index, column in enumerate(columns)
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def summarise(rollouts: Sequence[Rollout], world: World, **fields: Any) -> Benchmark:
    """Scores `rollouts` by shift, suite and task. `fields` are the rest of `Benchmark`'s."""
    shifts = {
        shift: _shift_score(group, world) for shift, group in _grouped(rollouts, lambda r: r.shift).items()
    }
    counted = [rollout for rollout in rollouts if rollout.shift != "none"] or rollouts
    parts: list[Score] = [score for shift, score in shifts.items() if shift != "none"]
    parts = parts or list(shifts["none"].suites.values()) or [shifts["none"]]
    return Benchmark.of(
        counted,
        tasks={task: Score.of(group) for task, group in _grouped(counted, lambda r: r.task).items()},
        average=fmean(part.success for part in parts),
        shifts=shifts,
        **fields,
    )


def _shift_score(rollouts: Sequence[Rollout], world: World) -> ShiftScore:
    tasks = {
        task: TaskScore.of(group, instruction=group[0].instruction, max_steps=world.step_cap(task))
        for task, group in _grouped(rollouts, lambda r: r.task).items()
    }
    suites = _grouped(rollouts, lambda r: r.task.rpartition("/")[0])
    return ShiftScore.of(
        rollouts, tasks=tasks, suites={suite: Score.of(group) for suite, group in suites.items() if suite}
    )


def _grouped(rollouts: Sequence[Rollout], key: Callable[[Rollout], Key]) -> dict[Key, list[Rollout]]:
    groups = defaultdict(list)
    for rollout in rollouts:
        groups[key(rollout)].append(rollout)
    return groups


def _column(name: str, score: Score | None) -> tuple[str, str, str, str]:
    if score is None:
        return name.capitalize(), "-", "-", "0"
    low, high = score.interval
    return (
        name.capitalize(),
        f"{100 * score.success:.1f}",
        f"{100 * low:.1f}-{100 * high:.1f}",
        str(score.episodes),
    )
