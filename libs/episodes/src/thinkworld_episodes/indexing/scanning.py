"""Scans a source once, checks every episode, and writes its index into the cache."""

import hashlib
import json
import os
import shutil
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.indexing.cache import cache_folder, digest, fingerprint, writing_in
from thinkworld_episodes.indexing.identity import ContentDigests
from thinkworld_episodes.indexing.index import FLAGS, Index, Summary, row_type
from thinkworld_episodes.indexing.labels import is_blank, label, remarks
from thinkworld_episodes.readers.contract import Episode, Problem, Reader, Unusable

# An outdated index may still serve a run that began before the dataset changed.
KEEP_OUTDATED_SECONDS = 14 * 86400
NAMED_PER_PROBLEM = 8


def open_index(path: Path, reader: Reader, layout: Layout, config: SourceConfig) -> Index:
    """The index of these files under these settings, built first if the cache has none."""
    profile = layout.profile
    choices = config.model_dump(include={"exclude", "require_instruction", "media", "recorded_by"})
    settings = digest(path, reader.root, profile.model_dump(), choices)
    files = fingerprint(reader.files()), fingerprint([profile.urdf] if profile.urdf else [])
    folder = cache_folder() / "indexes" / settings / digest(settings, files)
    dtype = row_type(layout.embodiment, bool(layout.wrists))
    if index := _whole_index(folder, dtype):
        return index
    # Every rank of a job arrives here at once, and one scan serves them all.
    with writing_in(folder.parent), FileLock(folder.parent / "lock"):
        if index := _whole_index(folder, dtype):
            return index
        shutil.rmtree(folder, ignore_errors=True)
        _remove_outdated(folder.parent)
        draft = folder.parent / "draft"
        draft.mkdir()
        found = reader.scan(layout.keys, layout.embodiment.cameras)
        progress = tqdm(found, f"Indexing {path.name}", unit=" episodes", delay=3, leave=False, disable=None)
        _write(draft, _labelled(progress, layout, config), layout.embodiment.fps, reader.root)
        draft.rename(folder)
    return Index(folder, dtype)


def _whole_index(folder: Path, dtype: np.dtype[Any]) -> Index | None:
    """None if there is none yet, or if a power cut or a cleaner of old files has left only a part."""
    try:
        index = Index(folder, dtype)
    except (OSError, ValueError, EOFError, BadZipFile):
        return None
    with suppress(OSError):
        os.utime(folder)
    return index


def _remove_outdated(parent: Path) -> None:
    for folder in parent.iterdir():
        if folder.name == "draft" or (
            folder.is_dir() and folder.stat().st_mtime < time.time() - KEEP_OUTDATED_SECONDS
        ):
            shutil.rmtree(folder)


def _labelled(
    found: Iterable[Episode | Problem], layout: Layout, config: SourceConfig
) -> Iterator[tuple[Episode, NDArray[Any]] | Problem]:
    names = {f"episode {item}" if isinstance(item, int) else item for item in config.exclude}
    patterns = [name for name in names if set(name) & set("*?[")]
    unused = set(names)
    for item in found:
        if hits := ({item.name} & names) | {
            pattern for pattern in patterns if fnmatchcase(item.name, pattern)
        }:
            unused -= hits
            frames = item.listed_frames or item.length if isinstance(item, Episode) else item.skipped_frames
            if frames is not None:
                yield Problem("excluded", item.name, "", frames)
        elif isinstance(item, Problem):
            yield item
        else:
            try:
                if config.require_instruction and is_blank(item):
                    raise Unusable("blank instruction")
                rows = label(item, layout)
            except Unusable as fault:
                yield fault.skip(item.name, item.listed_frames or max(0, item.length))
            else:
                yield item, rows
                yield from remarks(item, rows, layout)
    if unused:
        yield Problem(f"`exclude` names no episode with {', '.join(sorted(unused))}")


class _Tally:
    """Counts problems by kind, and keeps the first few names of each."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[bool, str], tuple[int, list[str]]] = {}

    def add(self, problem: Problem) -> None:
        key = (problem.skipped_frames is None, problem.kind)
        count, names = self._kinds.get(key, (0, []))
        if problem.name and len(names) < NAMED_PER_PROBLEM:
            names.append(f"{problem.name} ({problem.detail})" if problem.detail else problem.name)
        self._kinds[key] = count + 1, names

    def lines(self) -> list[str]:
        lines = []
        for (trains, kind), (count, names) in sorted(
            self._kinds.items(), key=lambda item: (item[0][0], -item[1][0])
        ):
            more = f" and {count - len(names):,} more" if count > len(names) else ""
            counted = f"{count:,} episode{'s' * (count > 1)}{'' if trains else ' skipped'}"
            lines.append(f"{kind}: {counted}: {', '.join(names)}{more}" if names else kind)
        # A file name that is not UTF-8 could not be printed.
        return [line.encode(errors="replace").decode() for line in lines]


def _write(
    folder: Path, items: Iterable[tuple[Episode, NDArray[Any]] | Problem], fps: float, root: Path
) -> None:
    digests = ContentDigests(root)
    starts, offsets, draws = array("q", [0]), array("q", [0]), array("d")
    spans = {target: array("q") for target in FLAGS}
    summary, tally = Summary(episodes=0, frames=0, skipped=0, seconds=0, problems=[]), _Tally()
    with (
        (folder / "rows.bin").open("wb") as rows_file,
        (folder / "times.bin").open("wb") as times_file,
        (folder / "records.jsonl").open("wb") as records,
        (folder / "skipped.jsonl").open("w") as skipped,
    ):
        for item in items:
            if isinstance(item, Problem):
                tally.add(item)
                if item.skipped_frames is not None:
                    summary.skipped += 1
                    summary.frames += item.skipped_frames
                    print(json.dumps([item.name, f"{item.kind}: {item.detail}".rstrip(": ")]), file=skipped)
                continue
            episode, rows = item
            digests.add(episode, rows)
            for target, flag in FLAGS.items():
                able = np.zeros(len(rows) + 2, bool)
                able[1:-1] = rows["flags"] & flag
                spans[target].extend((starts[-1] + np.flatnonzero(able[1:] != able[:-1])).tolist())
            rows_file.write(rows.tobytes())
            if episode.times is not None:
                times_file.write(episode.times.astype("<f8").tobytes())
            record = [episode.name, episode.clips, episode.texts, episode.answers]
            offsets.append(offsets[-1] + records.write(json.dumps(record).encode() + b"\n"))
            starts.append(starts[-1] + len(rows))
            draws.append(_draw(episode.family or episode.name))
            summary.frames += episode.listed_frames or len(rows)
            summary.seconds += (
                len(rows) / fps if episode.times is None else float(episode.times[-1]) + 1 / fps
            )
    summary.episodes, summary.problems = len(draws) + summary.skipped, tally.lines()
    summary.digests = digests.result()
    arrays: dict[str, Any] = {
        target: np.array(edges, np.int64).reshape(-1, 2) for target, edges in spans.items()
    }
    np.savez(folder / "episodes.npz", starts=starts, offsets=offsets, draws=draws, **arrays)
    (folder / "summary.json").write_text(json.dumps(summary.model_dump()))


def _draw(family: str) -> float:
    return int.from_bytes(hashlib.blake2b(family.encode(errors="replace"), digest_size=6).digest()) / 2**48
