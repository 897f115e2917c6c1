"""The tables, the plot and the verdicts of `policies.py`, from whichever cells are stored."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from policies_cells import OURS, Cell

Rows = dict[str, dict[int, Cell | None]]
"""By policy and seed."""
Results = dict[str, dict[int, dict[str, Any]]]
"""The same, of the cells that are stored."""
Key = TypeVar("Key")

FAILURE_TARGETS = {"demo": 2.0, "few": 2.0, "grasp": 1.5}
"""The best peer's failures over ours."""
TIME_TARGET, ERROR_TARGET = 2.0, 0.8
NOT_TUNED = "not tuned"
TITLES = {OURS: "ThinkWorld", "act": "ACT", "diffusion": "Diffusion Policy"}


def describe(cell: Cell) -> str:
    """Reports on a cell that has just ended."""
    return f"{cell.suite.name}/{cell.folder.name}: {_figures(cell.result()) or 'failed'}"


def _figures(result: dict[str, Any] | None) -> str:
    if not result:
        return ""
    training = f"{result['steps']:,} steps in {result['seconds']:.0f} s"
    if "last_loss" in result:
        training += f", loss {result['first_loss']:.3f} to {result['last_loss']:.3f}"
    if "error" in result:
        return f"error {result['error']:.4g}, holding still {result['hold_still_error']:.4g}; {training}"
    shifts = ", ".join(f"{shift} {success:.0%}" for shift, success in result["shifts"].items())
    pace = result["evaluation_seconds"] / result["episodes"]
    return f"{result['success']:.1%} ({shifts}); {training}; {pace:.2f} s an episode"


def best(cells: dict[Key, Cell | None]) -> Key | None:
    """Finds the stored cell with the most success or the least error. Of equals, the first."""
    results = {key: result for key, cell in cells.items() if cell and (result := cell.result())}
    losses = {key: own["error"] if "error" in own else -own["success"] for key, own in results.items()}
    return min(losses, key=losses.__getitem__, default=None)


def print_tuning(title: str, cells: dict[Any, Cell | None], chosen: Any) -> None:
    print(f"\nTuning {title}")
    for choice, cell in cells.items():
        mark = "*" if choice == chosen else " "
        print(f"{mark} {', '.join(choice):32}{_figures(cell and cell.result()) or 'missing'}")


def print_report(
    tables: dict[str, Rows], curve: dict[float, Rows], choices: dict[str, dict[str, str]], plot: Path
) -> dict[str, Any]:
    """Prints each suite and what is missing from it, and returns the same as JSON values."""
    summary: dict[str, Any] = {}
    for suite, rows in tables.items():
        results = _stored(rows)
        if any(results.values()):
            print(f"\n{suite}")
            table = _error_table(results) if suite == "real" else _success_table(suite, results)
            summary[suite] = table | {"settings": choices[suite]}
            for policy, choice in choices[suite].items():
                if results[policy]:
                    print(f"  {TITLES[policy]}: {choice}")
            _check_time(results)
    points = _points({fraction: _stored(rows) for fraction, rows in curve.items()})
    if any(len(own) > 1 for own in points.values()):
        summary["curve"] = _time_table(points)
        _plot(points, plot)

    shorter = {f"curve at {fraction:g}": rows for fraction, rows in curve.items() if fraction < 1}
    missing = [line for name, rows in (tables | shorter).items() if (line := _missing(name, rows))]
    for suite, own in choices.items():
        if untuned := [policy for policy, choice in own.items() if choice.endswith(NOT_TUNED)]:
            missing.append(f"{suite}: --tune for {', '.join(untuned)}")
    if "real" not in tables:
        missing.append("real: no --data")
    if missing:
        print("\nMissing", *missing, sep="\n  ")
    return {"ratio": summary.get("demo", {}).get("ratio"), **summary, "missing": missing}


def _stored(rows: Rows) -> Results:
    return {
        policy: {seed: result for seed, cell in row.items() if cell and (result := cell.result())}
        for policy, row in rows.items()
    }


def _missing(name: str, rows: Rows) -> str:
    results = _stored(rows)
    absent = {policy: [seed for seed in row if seed not in results[policy]] for policy, row in rows.items()}
    parts = [f"{policy} {seeds}" for policy, seeds in absent.items() if seeds]
    return f"{name}: {', '.join(parts)}" if parts else ""


def _paired(results: Results) -> Results:
    """Keeps the policies that have results, on the seeds that they all have."""
    present = {policy: row for policy, row in results.items() if row}
    seeds = [seed for seed in results[OURS] if all(seed in row for row in present.values())]
    return {policy: {seed: row[seed] for seed in seeds} for policy, row in present.items() if seeds}


def _mean(row: dict[int, dict[str, Any]], figure: str) -> float:
    return fmean(result[figure] for result in row.values())


def _verdict(met: bool) -> str:
    return "met" if met else "NOT met"


def _success_table(suite: str, results: Results) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for policy, row in results.items():
        if row:
            names = next(iter(row.values()))["shifts"]
            shifts = {shift: fmean(result["shifts"][shift] for result in row.values()) for shift in names}
            if not table:
                print(
                    f"  {'':18}{'seconds':>8}{'mean':>8}{''.join(f'{name:>13}' for name in names)}  by seed"
                )
            by_seed = {seed: result["success"] for seed, result in row.items()}
            seconds, success = _mean(row, "seconds"), _mean(row, "success")
            table[policy] = {"seconds": seconds, "success": success, "shifts": shifts, "seeds": by_seed}
            columns = "".join(f"{rate:13.1%}" for rate in shifts.values())
            seeds = ", ".join(f"{seed}: {rate:.1%}" for seed, rate in by_seed.items())
            print(f"  {TITLES[policy]:18}{seconds:8.0f}{success:8.1%}{columns}  {seeds}")
    peers = _paired(results)
    if (ours := peers.pop(OURS, None)) and peers:
        rival = max(peers, key=lambda policy: _mean(peers[policy], "success"))
        # A side that never fails counts as failing half an episode, which keeps the ratio finite.
        least = 0.5 / sum(result["episodes"] for result in ours.values())
        ratio = max(1 - _mean(peers[rival], "success"), least) / max(1 - _mean(ours, "success"), least)
        target = FAILURE_TARGETS[suite]
        print(
            f"  {TITLES[rival]} fails {ratio:.2f} times as often as ours on seeds {list(ours)}."
            f" Target {target:g}: {_verdict(ratio >= target)}."
        )
        table |= {"best_peer": rival, "ratio": round(ratio, 2), "met": ratio >= target}
    return table


def _error_table(results: Results) -> dict[str, Any]:
    table: dict[str, Any] = {}
    print(f"  {'':18}{'seconds':>8}{'error':>10}{'holding still':>15}{'share':>8}  by seed")
    for policy, row in results.items():
        if row:
            seconds, error, still = (_mean(row, name) for name in ("seconds", "error", "hold_still_error"))
            by_seed = {seed: result["error"] for seed, result in row.items()}
            table[policy] = {"seconds": seconds, "error": error, "hold_still_error": still, "seeds": by_seed}
            seeds = ", ".join(f"{seed}: {own:.4g}" for seed, own in by_seed.items())
            print(
                f"  {TITLES[policy]:18}{seconds:8.0f}{error:10.4g}{still:15.4g}{error / still:8.0%}  {seeds}"
            )
    paired = _paired(results)
    if len(paired) > 1:
        ours, act = paired[OURS], paired["act"]
        error, still = _mean(ours, "error"), _mean(ours, "hold_still_error")
        same_chunks = _mean(ours, "chunks") == _mean(act, "chunks")
        if same_chunks and math.isclose(still, _mean(act, "hold_still_error"), rel_tol=1e-4):
            table["met"] = error <= ERROR_TARGET * still and error < _mean(act, "error")
            print(f"  Target {ERROR_TARGET:.0%} of holding still, and below ACT: {_verdict(table['met'])}.")
        else:
            print(
                "  No verdict: the two were scored on different chunks. Check the data with `thinkworld inspect`."
            )
    return table


def _check_time(results: Results) -> None:
    paired = _paired(results)
    for policy, row in paired.items():
        share = _mean(row, "seconds") / _mean(paired[OURS], "seconds")
        if share < 0.99:
            print(f"  Unequal: {TITLES[policy]} had only {share:.0%} of our time.")


def _points(curve: dict[float, Results]) -> dict[str, list[tuple[float, float]]]:
    """Each policy's mean seconds and success, at each length that has all the seeds of the whole trainings."""
    points: dict[str, list[tuple[float, float]]] = {}
    for policy, whole in _paired(curve[1.0]).items():
        for results in curve.values():
            if whole.keys() <= results[policy].keys():
                row = {seed: results[policy][seed] for seed in whole}
                points.setdefault(policy, []).append((_mean(row, "seconds"), _mean(row, "success")))
    return points


def time_to_reach(points: list[tuple[float, float]], goal: float) -> float | None:
    """When the line through (seconds, success) first reaches `goal`, but no sooner than its first point."""
    for index, (seconds, success) in enumerate(points):
        if success >= goal:
            if index == 0:
                return seconds
            before, lower = points[index - 1]
            return before + (seconds - before) * (goal - lower) / (success - lower)
    return None


def _time_table(points: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    print("\ncurve")
    for policy, own in points.items():
        print(f"  {TITLES[policy]:18}{', '.join(f'{rate:.1%} in {seconds:.0f} s' for seconds, rate in own)}")
    finals = {policy: own[-1][1] for policy, own in points.items() if policy != OURS}
    if not finals:
        return {"points": points}
    rival = max(finals, key=finals.__getitem__)
    ours, theirs = (time_to_reach(points[policy], finals[rival]) for policy in (OURS, rival))
    met = ours is not None and theirs / ours >= TIME_TARGET
    ours_takes = "never does" if ours is None else f"in {ours:.0f} s"
    print(
        f"  {TITLES[rival]} first reaches its final {finals[rival]:.1%} in {theirs:.0f} s, and ours {ours_takes}."
        f" Target {TIME_TARGET:g} times sooner: {_verdict(met)}."
    )
    return {"points": points, "best_peer": rival, "seconds": ours, "peer_seconds": theirs, "met": met}


def _plot(points: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and most processes draw nothing.

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for policy, own in points.items():
        axes.plot(
            [seconds for seconds, _ in own], [100 * rate for _, rate in own], "o-", label=TITLES[policy]
        )
    axes.set(xlabel="Training time, seconds", ylabel="Success, %", xlim=(0, None), ylim=(0, 100))
    axes.set_title("Eight tasks: mean of unshifted, object and environment")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
    print(f"  Plot: {path}")
