"""The analyses that become figures: features, attention, `</think>` states and wrist paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from future_imagination import CachedTarget
from thinkworld_episodes import Sample
from thinkworld_evaluation.analyses.held_out import HeldOut
from thinkworld_evaluation.analyses.images import heat_over, patches, photo
from thinkworld_evaluation.analyses.stored import (
    Attention,
    Example,
    PathExample,
    PathRow,
    Paths,
    State,
    States,
    Window,
)
from thinkworld_evaluation.analyses.table import episode_interval
from thinkworld_policy import ThinkWorld
from thinkworld_policy.probes import (
    DIRECTIONS,
    Cods,
    ThoughtStates,
    attention_maps,
    decoded_paths,
    feature_colors,
    thought_states,
)

_EXAMPLES, _PATHS, _STATES = 6, 9, 2000


@dataclass(frozen=True)
class Figures:
    """Each method gives fields of `Analyses`. The examples are the first windows, whatever they show."""

    model: ThinkWorld
    samples: HeldOut
    cods: Sequence[Cods]
    windows: Sequence[Window]
    target: CachedTarget

    def examples(self) -> dict[str, Any]:
        examples = []
        for index in range(min(_EXAMPLES, len(self.samples))):
            sample, cods = self.samples[index], self.cods[index : index + 1]
            (colors,) = feature_colors(self.model, [sample], cods=cods, target=self.target)
            (maps,) = attention_maps(self.model, [sample], cods=cods)
            examples.append(
                Example(
                    window=self.windows[index],
                    instruction=sample.observation.instruction,
                    current=photo(sample.observation.images[sample.embodiment.cameras[0]]),
                    future=photo(sample.future),
                    observed=patches(colors.observed),
                    imagined={name: patches(image) for name, image in colors.imagined.items()},
                    cod_looks=_attention(sample, maps.cod),
                    future_looks=_attention(sample, maps.future),
                )
            )
        return {"examples": examples, "layers": maps.layers}

    def states(self) -> dict[str, Any]:
        found = thought_states(self.model, self.samples, cods=self.cods)
        found = ThoughtStates(found.states[:_STATES], found.directions[:_STATES], found.embodiments[:_STATES])
        sources = [window.source for window in self.windows[:_STATES]]
        points = [
            State(x=round(x, 3), y=round(y, 3), direction=direction, source=source)
            for (x, y), direction, source in zip(
                found.tsne().tolist(), found.directions, sources, strict=True
            )
        ]
        episodes, moves = np.array(self.samples.episodes[:_STATES]), np.isin(found.directions, DIRECTIONS[:4])
        neighbours = {
            "direction": agreement(found.states[moves], np.array(found.directions)[moves], episodes[moves]),
            "source": agreement(found.states, np.array(sources), episodes),
        }
        return {"states": States(points=points, neighbours={k: v for k, v in neighbours.items() if v})}

    def paths(self) -> dict[str, Any]:
        found = decoded_paths(self.model, self.samples, cods=self.cods)
        sources, rows = np.array([window.source for window in self.windows]), []
        episodes = np.array(self.samples.episodes)
        malformed = np.array([path is None for path in found.decoded])
        for source in dict.fromkeys(sources.tolist()):
            own = sources == source
            both = own & ~np.isnan(found.error)
            rows.append(
                PathRow(
                    source=source,
                    samples=int(own.sum()),
                    malformed=int(malformed[own].sum()),
                    compared=int(both.sum()),
                    error=found.error[both].mean() if both.any() else None,
                    median=np.median(found.error[both]) if both.any() else None,
                    no_motion=found.no_motion[both].mean() if both.any() else None,
                    difference_interval=episode_interval(
                        (found.error - found.no_motion)[both], episodes[both]
                    ),
                )
            )
        examples = [
            PathExample(
                window=self.windows[index],
                instruction=self.samples[index].observation.instruction,
                decoded=_by_hand(found.decoded[index]),
                true=_by_hand(found.true[index]),
                error=None if np.isnan(found.error[index]) else found.error[index],
            )
            for index in range(min(_PATHS, len(self.samples)))
        ]
        return {"paths": Paths(rows=rows, examples=examples)}


def agreement(
    states: NDArray[Any], labels: NDArray[Any], episodes: NDArray[Any]
) -> tuple[float, float] | None:
    """Gives how often a state's nearest neighbour has the same label, and how often a random state has.

    Neighbours come from other episodes, since the next window of the same episode is alike in every way. A
    state whose label no other episode has is not counted.
    """
    others, alike = episodes[:, None] != episodes, labels[:, None] == labels
    counted = (alike & others).any(1)
    if len(set(labels[counted])) < 2:
        return None
    unit = states / np.linalg.norm(states, axis=1, keepdims=True)
    nearest = np.where(others, unit @ unit.T, -np.inf).argmax(1)
    chance = (alike & others).sum(1) / others.sum(1)
    return float((labels[nearest] == labels)[counted].mean()), float(chance[counted].mean())


def _attention(sample: Sample, maps: dict[str, NDArray[np.float32]]) -> Attention:
    images = sample.observation.images
    views = {name: heat for name, heat in maps.items() if name in images}
    most = max(np.finfo(np.float32).tiny, *(heat.max() for heat in views.values()))
    return Attention(
        views={name: heat_over(images[name], heat / most) for name, heat in views.items()},
        shares={name: float(heat.sum()) for name, heat in views.items()},
        history=sum(float(heat.sum()) for name, heat in maps.items() if name not in views),
    )


def _by_hand(path: NDArray[np.float64] | None) -> Any:
    return None if path is None else path.swapaxes(0, 1).round(5).tolist()
