"""Turns a scanned episode into the rows that samples are cut from, and marks which targets each can feed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.embodiments.poses import gaze, nearest_frames, transformed
from thinkworld_episodes.indexing.index import FLAGS, row_type
from thinkworld_episodes.readers.contract import Episode, Problem, Unusable

# The paper masks a future frame that is further than this from one second ahead.
FUTURE_TOLERANCE = 0.05


def label(episode: Episode, layout: Layout) -> NDArray[Any]:
    """One row per frame. Raises `Unusable` for an episode that must be skipped."""
    embodiment, length = layout.embodiment, episode.length
    if length < 1:
        raise Unusable("no frames")
    rows = np.zeros(length, row_type(embodiment, bool(layout.wrists)))
    rows["text"] = episode.text_ids
    if episode.answers:
        rows["flags"] = FLAGS["answer"]
        return rows
    for field, channels in (("state", layout.state), ("actions", layout.actions)):
        with np.errstate(over="ignore"):
            rows[field] = channels.take(episode.columns, length)
        if not (finite := np.isfinite(rows[field])).all():
            frame, channel = np.argwhere(~finite)[0]
            raise Unusable(f"NaN or infinity in {field}", f"{channels.names[channel]} at frame {frame}")
    flags = np.full(length, FLAGS["actions"] if layout.actions.width else 0)

    times = np.arange(length) / embodiment.fps if episode.times is None else episode.times
    wanted = times + embodiment.horizon
    future = nearest_frames(times, wanted)
    # A shorter horizon shrinks the tolerance with it, or a neighbouring frame would pass for the right one.
    close = np.abs(times[future] - wanted) <= FUTURE_TOLERANCE * min(1, embodiment.horizon) + 1e-9
    rows["future"] = future
    flags |= FLAGS["future"] * (close & (future > np.arange(length)))

    if layout.wrists:
        poses = np.stack([wrist.take(episode.columns, length) for wrist in layout.wrists], axis=1)
        transform = layout.profile.to_robot_frame
        rows["poses"], rows["opening"] = transformed(poses, transform) if transform else poses, np.nan
        for hand, opening in enumerate(layout.openings):
            rows["opening"][:, hand] = opening.take(episode.columns, length)
        whole = holds_for(np.isfinite(rows["poses"]).all(axis=(1, 2)), embodiment.steps + 1)
        if layout.head:
            rows["forward"] = gaze(layout.head.take(episode.columns, length))
            whole &= np.isfinite(rows["forward"]).all(axis=1)
        flags |= FLAGS["wrists"] * whole
    rows["flags"] = flags
    return rows


def holds_for(valid: NDArray[np.bool_], rows: int, past_end: bool = False) -> NDArray[np.bool_]:
    """Marks where `rows` valid rows begin. `past_end` says whether those after the last count as valid."""
    invalid = np.r_[0, np.cumsum(~np.pad(valid, (0, rows - 1), constant_values=past_end))]
    return invalid[rows:] == invalid[:-rows]


def is_blank(episode: Episode) -> bool:
    return not episode.answers and not any(episode.texts)


def remarks(episode: Episode, rows: NDArray[Any], layout: Layout) -> Iterator[Problem]:
    """What is wrong with an episode that still trains."""
    if is_blank(episode):
        yield Problem("no caption" if episode.times is not None else "blank instruction", episode.name)
    if lost := int((~np.isfinite(rows["poses"]).all(axis=(1, 2))).sum()):
        cause = (
            "joints outside the URDF's limits or in another unit (check `joint_unit` and `calibration`)"
            if layout.profile.arms
            else "lost or invalid poses"
        )
        yield Problem(
            f"{cause}, whose windows have no wrist target", episode.name, f"{lost} of {len(rows)} frames"
        )
