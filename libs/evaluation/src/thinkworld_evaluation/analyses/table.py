"""Builds the paper's Table 2 from the cosines of each window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_evaluation.analyses.held_out import WindowIndex
from thinkworld_evaluation.analyses.stored import Condition, Interval, SourceRow, Window
from thinkworld_evaluation.intervals import mean_interval
from thinkworld_policy.probes import CONDITIONS, Similarities


def summarise(found: Similarities, episodes: Sequence[str]) -> dict[str, Condition]:
    """Averages each condition over the windows that have it, and its difference from `generated` on them."""
    table, groups = {}, np.unique(episodes, return_inverse=True)[1]
    for name in CONDITIONS:
        has = ~np.isnan(found.all[name])
        if not has.any():
            continue
        fields: dict[str, Any] = {}
        for patches, values in {"all": found.all, "moving": found.moving}.items():
            figures = {patches: values[name][has]}
            if name != "generated" and not np.isnan(values["generated"][has]).any():
                figures[f"{patches}_difference"] = (values[name] - values["generated"])[has]
            for key, figure in figures.items():
                fields |= {key: figure.mean(), f"{key}_interval": episode_interval(figure, groups[has])}
        table[name] = Condition(
            samples=int(has.sum()),
            episodes=len(set(groups[has])),
            unchanged=int(found.unchanged[name].sum()),
            **fields,
        )
    return table


def windows_of(found: Similarities, indices: Sequence[WindowIndex]) -> list[Window]:
    def own(values: dict[str, NDArray[np.float64]], row: int) -> dict[str, float]:
        return {name: round(float(each[row]), 5) for name, each in values.items() if not np.isnan(each[row])}

    return [
        Window(
            source=source.name,
            episode=source.index.record(episode).name,
            frame=frame,
            all=own(found.all, row),
            moving=own(found.moving, row),
        )
        for row, (source, episode, frame) in enumerate(indices)
    ]


def by_source(windows: Sequence[Window]) -> list[SourceRow]:
    rows = []
    for source in dict.fromkeys(window.source for window in windows):
        own = [window.moving for window in windows if window.source == source]
        shared = [name for name in CONDITIONS if all(name in values for values in own)]
        means = {name: float(np.mean([values[name] for values in own])) for name in shared}
        rows.append(SourceRow(name=source, samples=len(own), moving=means))
    return rows


def episode_interval(values: NDArray[np.float64], groups: NDArray[Any]) -> Interval:
    """Gives the 95% interval of the mean, or None if all values come from one episode."""
    return mean_interval(values, groups) if len(set(groups)) > 1 else None
