"""Scans a source once, checks every episode, and writes its index into the cache."""

import hashlib
import json
import os
import shutil
import time
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from thinkworld_episodes.atomic import atomic_folder
from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.embodiments.layout import Layout
from thinkworld_episodes.files import lfs_pointers
from thinkworld_episodes.indexing.cache import cache_folder, digest, fingerprint, writing_in
from thinkworld_episodes.indexing.checking import Checked, Checker
from thinkworld_episodes.indexing.identity import ContentDigests
from thinkworld_episodes.indexing.index import FLAGS, Index, Summary, flagged_spans, row_type
from thinkworld_episodes.media.clips import ImageReader, read_clip
from thinkworld_episodes.readers.contract import Problem, Reader

# An outdated index may still serve a run that began before the dataset changed.
KEEP_OUTDATED_SECONDS = 14 * 86400
NAMED_PER_PROBLEM = 8


def index_source(path: Path, reader: Reader, layout: Layout, config: SourceConfig) -> tuple[Layout, Index]:
    """Opens a source's index, and gives the layout that holds once its data has been seen.

    A camera that is black or frozen throughout is left out, unless the source's settings name it or no other
    is alive.
    """
    index = open_index(path, reader, layout, config)
    if dead := index.summary.dead_cameras:
        can_go = not config.cameras and len(dead) < len(layout.embodiment.cameras)
        if can_go or not len(index.draws):
            layout = Layout(layout.profile, layout.contents, dead, tuple(dead) if can_go else ())
            index = open_index(path, reader, layout, config)
    layout.check_unit(index.first_states())
    return layout, index


def open_index(path: Path, reader: Reader, layout: Layout, config: SourceConfig) -> Index:
    """The index of these files under these settings, built first if the cache has none."""
    profile = layout.profile
    choices = config.model_dump(mode="json", exclude={"path", "embodiment", "weight", "withhold", "retarget"})
    settings = digest(path, reader.root, profile.model_dump(), choices, layout.dead_cameras)
    files = fingerprint(reader.files()), fingerprint(filter(None, [profile.urdf, *profile.calibration]))
    folder = cache_folder() / "indexes" / settings / digest(settings, files, layout.embodiment.cameras)

    def scan(draft: Path) -> Summary:
        found = reader.scan(layout.keys, layout.embodiment.cameras)
        progress = tqdm(found, f"Indexing {path.name}", unit=" episodes", delay=3, leave=False, disable=None)
        images = reader if isinstance(reader, ImageReader) else None
        checker = Checker(layout, config, partial(read_clip, reader.root, folder.name, reader=images))
        summary = _write(draft, checker.run(progress), layout.embodiment.fps, reader.root)
        summary.dead_cameras = checker.cameras.dead()
        if pointers := lfs_pointers(reader.files()):
            summary.problems.insert(0, pointers)
        summary.problems += layout.notes()
        # A file name that is not UTF-8 could not be printed.
        summary.problems = [line.encode(errors="replace").decode() for line in summary.problems]
        return summary

    return cached_index(folder, row_type(layout.embodiment, bool(layout.wrists)), scan)


def cached_index(folder: Path, dtype: np.dtype[Any], write: Callable[[Path], Summary]) -> Index:
    """Opens the index in a folder of the cache. If there is none, `write` first fills an empty folder with it."""
    if index := _whole_index(folder, dtype):
        return index
    # Every rank of a job arrives here at once, and one scan serves them all.
    with writing_in(folder.parent), FileLock(folder.parent / "lock"):
        if index := _whole_index(folder, dtype):
            return index
        shutil.rmtree(folder, ignore_errors=True)
        _remove_outdated(folder.parent)
        with atomic_folder(folder) as draft:
            (draft / "summary.json").write_text(json.dumps(write(draft).model_dump()))
    return Index(folder, dtype)


def _whole_index(folder: Path, dtype: np.dtype[Any]) -> Index | None:
    """None if there is none yet, or if a power cut or a cleaner of old files has left only a part."""
    try:
        index = Index(folder, dtype)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
    with suppress(OSError):
        os.utime(folder)
    return index


def _remove_outdated(parent: Path) -> None:
    for folder in parent.iterdir():
        if folder.name.endswith(".partial") or (
            folder.is_dir() and folder.stat().st_mtime < time.time() - KEEP_OUTDATED_SECONDS
        ):
            shutil.rmtree(folder)


class _Tally:
    """Counts problems by kind, and keeps the first few names of each."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[bool, str], tuple[int, list[str]]] = {}
        self._last: object = None

    def add(self, problem: Problem) -> None:
        key = (problem.skipped_frames is None, problem.kind)
        if problem.name and (key, problem.name) == self._last:
            return  # The same fault again in one episode.
        self._last = key, problem.name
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
            counted = "1 episode" if count == 1 else f"{count:,} episodes"
            counted += "" if trains else " skipped"
            lines.append(f"{kind}: {counted}: {', '.join(names)}{more}" if names else kind)
        return lines


def _write(folder: Path, items: Iterable[Checked | Problem], fps: float, root: Path) -> Summary:
    """Writes every file of the index but its summary."""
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
            episode, rows, breaks = item
            digests.add(episode, rows)
            for target, flag in FLAGS.items():
                spans[target].extend((starts[-1] + flagged_spans(rows, flag)).ravel().tolist())
            rows_file.write(rows.tobytes())
            if episode.times is not None:
                times_file.write(episode.times.astype("<f8").tobytes())
            record = [
                episode.name,
                episode.clips,
                episode.texts,
                episode.answers,
                breaks,
                episode.image_frames,
            ]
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
    arrays["digests"] = np.array(digests.episodes, np.uint64)
    np.savez(folder / "episodes.npz", starts=starts, offsets=offsets, draws=draws, **arrays)
    return summary


def _draw(family: str) -> float:
    return int.from_bytes(hashlib.blake2b(family.encode(errors="replace"), digest_size=6).digest()) / 2**48
