"""Captions of plain videos: a file beside each, or a table for a folder."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from csv import Error as CsvError
from pathlib import Path

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import VIDEO_SUFFIXES
from thinkworld_episodes.readers.caption_files import Caption, sidecar_captions, table_captions
from thinkworld_episodes.readers.contract import Problem

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
SUBTITLE_SUFFIXES = (".srt", ".vtt")
CAPTION_SUFFIXES = (".txt", *SUBTITLE_SUFFIXES, *TABLE_SUFFIXES)
# A file or folder with one of these in its name is meant to hold captions.
CAPTION_WORDS = ("caption", "meta", "annotation", "label", "instruction")
# People round an end upwards, but one that is this many times the video's length is in frames or milliseconds.
LONGEST_OVERSHOOT = 10


def name_key(path: Path) -> str:
    """Spelled alike however it was typed: macOS decomposes accents, and phones shout `.MOV`."""
    bare = path.with_suffix("") if path.suffix.lower() in VIDEO_SUFFIXES + CAPTION_SUFFIXES else path
    if bare.suffix.lower() in VIDEO_SUFFIXES:
        bare = bare.with_suffix("")
    return unicodedata.normalize("NFC", Path(os.path.normpath(bare)).as_posix()).casefold()


def _is_for_captions(name: str) -> bool:
    return any(word in name.lower() for word in CAPTION_WORDS)


def _names_several_videos(path: Path) -> bool:
    """Tells a table that happens to bear one video's name from that video's own file."""
    try:
        return path.suffix.lower() in TABLE_SUFFIXES and len({row.video for row in table_captions(path)}) > 1
    except InputError:
        return False


class Captions:
    """Gives each video under `root` its captions from the `files` there. `problems` names what is not used."""

    def __init__(self, root: Path, videos: Sequence[Path], files: Sequence[Path]) -> None:
        self.problems: list[Problem] = []
        self._root = root
        self._whole: dict[Path, tuple[Path, str]] = {}
        self._stretches: dict[Path, tuple[Path, list[Caption]]] = {}
        """Each of these two holds the file that a video's captions came from, and the captions."""
        self._by_path: dict[str, list[Path]] = {}
        self._by_name: dict[str, list[Path]] = {}
        for video in videos:
            self._by_path.setdefault(name_key(video), []).append(video)
            self._by_name.setdefault(name_key(Path(video.name)), []).append(video)
        self._folders = {folder for video in videos for folder in video.parents}
        self._folder_names = {video.parent.name.casefold() for video in videos}
        # The nearest file is read first and wins: one beside the video, then the tables from the deepest up.
        for path in sorted(files, key=lambda path: (name_key(path) not in self._by_path, -len(path.parts))):
            try:
                if name_key(path) in self._by_path and not _names_several_videos(path):
                    self._read_sidecar(path)
                elif path.suffix.lower() in TABLE_SUFFIXES or path.stem.lower().startswith("caption"):
                    self._read_table(path)
            except (InputError, OSError, CsvError) as error:
                if name_key(path) in self._by_path or _is_for_captions(path.stem):
                    self.problems.append(Problem(f"captions are not used: {error}"))

    def whole(self, video: Path) -> str:
        """The caption of the whole video, or ""."""
        return self._whole[video][1] if video in self._whole else ""

    def stretches(self, video: Path, seconds: float) -> Iterator[tuple[float, float, str] | Problem]:
        """Each timed caption of a video of that length as (start, end, text), or why it is not used."""
        file, captions = self._stretches.get(video, (video, []))
        for _, text, span, _ in captions:
            start, end = span or (0, 0)
            if 0 <= start < min(end, seconds) and end <= LONGEST_OVERSHOOT * max(seconds, 1):
                yield start, end, text
            else:
                kind = f"a caption in {file.name} has impossible times, and is not used"
                yield Problem(kind, self._name(video), f"{start:g} to {end:g} s of {seconds:.1f} s")

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _read_sidecar(self, path: Path) -> None:
        captions = sidecar_captions(path)
        for video in self._by_path[name_key(path)]:
            for caption in captions:
                self._add(video, caption, path)

    def _read_table(self, path: Path) -> None:
        for caption in table_captions(path):
            if video := self._video(path, Path(caption.video.replace("\\", "/"))):
                self._add(video, caption, path)
            else:
                self.problems.append(
                    Problem(f"a caption in {self._name(path)} names no single video", caption.video)
                )

    def _video(self, table: Path, typed: Path) -> Path | None:
        """The video that a row names. A bare name is looked for only under the table's own folder."""
        if not typed.name:
            return None
        scope = table.parent
        while scope not in self._folders and scope != self._root and _is_for_captions(scope.name):
            scope = scope.parent  # As from `annotations/` beside `videos/`.
        starts = [table.parent, scope]
        if len(typed.parts) > 1:
            starts += [folder for folder in scope.parents if folder.is_relative_to(self._root)]
        videos = next(filter(None, (self._by_path.get(name_key(start / typed)) for start in starts)), None)
        if videos is None:
            videos = [v for v in self._by_name.get(name_key(Path(typed.name)), []) if v.is_relative_to(scope)]
            # The path may be another machine's, but then it must not name another folder of this one.
            folder = typed.parent.name.casefold()
            videos = [
                video
                for video in videos
                if folder in ("", video.parent.name.casefold())
                or (video.parent == scope and folder not in self._folder_names)
                or (folder not in self._folder_names and (typed.is_absolute() or ":" in typed.parts[0]))
            ]
        if len(videos) > 1:
            videos = [video for video in videos if video.name.casefold() == typed.name.casefold()]
        return videos[0] if len(videos) == 1 else None

    def _add(self, video: Path, caption: Caption, file: Path) -> None:
        name = self._name(video)
        if caption.fault:
            self.problems.append(Problem(f"a caption in {self._name(file)} is not used", name, caption.fault))
        elif caption.span:
            first, captions = self._stretches.setdefault(video, (file, []))
            if first == file:
                captions.append(caption)
            elif not any(own[1:] == caption[1:] for own in captions):
                self._overridden(name, file, first)
        elif caption.text:
            first, text = self._whole.setdefault(video, (file, caption.text))
            if text != caption.text and first == file:
                self.problems.append(Problem("several captions, of which the first is used", name))
            elif text != caption.text:
                self._overridden(name, file, first)
            elif self._stretches.get(video, (file,))[0].suffix.lower() in SUBTITLE_SUFFIXES:
                kind = f"subtitles override the caption in {self._name(file)} while they last"
                self.problems.append(Problem(kind, name))

    def _overridden(self, name: str, file: Path, by: Path) -> None:
        problem = Problem(f"a caption in {self._name(file)} gives way to a nearer file's", name, by.name)
        if self.problems[-1:] != [problem]:
            self.problems.append(problem)
