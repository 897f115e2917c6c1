"""Question-answer files on images and videos. An entry is an episode, whose frames are its questions."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow

from thinkworld_episodes.files import json_records
from thinkworld_episodes.indexing.cache import digest, fingerprint, remembered
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Unusable
from thinkworld_episodes.readers.conversations import Conversation, is_conversation, parse
from thinkworld_episodes.readers.video_checks import open_checked

MEDIA_FOLDERS = ("", "images", "videos")
MAX_IMAGES = 32


def holds_questions(path: Path) -> bool:
    return any(is_conversation(entry) for _, entry in islice(_entries(path), 20))


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    for position, entry in json_records(path):
        # Some files wrap their list, as in {"data": [...]}.
        lists = [] if is_conversation(entry) or not isinstance(entry, dict) else entry.values()
        inner = next((v for v in lists if isinstance(v, list) and v and is_conversation(v[0])), None)
        if inner is None:
            yield position, entry
        else:
            yield from ((f"entry {number}", item) for number, item in enumerate(inner, 1))


def camera_name(index: int) -> str:
    return "image" if index == 0 else f"image_{index + 1}"


class QuestionReader:
    def __init__(self, paths: Sequence[Path], media: str | None) -> None:
        self._paths = paths
        self.root = Path(media).expanduser().absolute() if media else paths[0].parent
        if not self.root.is_dir():
            raise FileNotFoundError(f"`media` is {self.root}, which is not a folder.")
        self._listing = remembered("questions", digest(fingerprint(paths)), self._list_media)
        self.contents = Contents(
            "questions", 1, dict.fromkeys(map(camera_name, range(self._listing["most"])))
        )

    def _conversations(self) -> Iterator[tuple[str, Conversation | Unusable]]:
        for path in self._paths:
            for position, entry in _entries(path):
                try:
                    yield f"{path.name} {position}", parse(entry)
                except Unusable as fault:
                    yield f"{path.name} {position}", fault

    def _list_media(self) -> dict[str, Any]:
        names: dict[str, None] = {}
        most = 1
        for _, conversation in self._conversations():
            if isinstance(conversation, Conversation) and len(conversation.media) <= MAX_IMAGES:
                names.update(dict.fromkeys(conversation.media))
                most = max(most, len(conversation.media))
        return {"names": list(names), "most": most}

    def files(self) -> Iterator[str | Path]:
        yield from self._paths
        folders = [self.root / folder for folder in MEDIA_FOLDERS if (self.root / folder).is_dir()]
        for name in self._listing["names"]:
            yield from (folder / name for folder in folders)

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        clip = lru_cache(4096)(self._clip)
        for name, talk in self._conversations():
            if isinstance(talk, Unusable):
                yield talk.skip(name, 0)
                continue
            length = len(talk.answers)
            try:
                if len(talk.media) > len(cameras):
                    raise Unusable(f"over {len(cameras)} images")
                clips = {
                    camera: clip(file, talk.is_video)
                    for camera, file in zip(cameras, talk.media, strict=False)
                }
            except Unusable as fault:
                yield fault.skip(name, length)
            else:
                # Questions about one image share a family, or validation would show trained images.
                ids = np.arange(length)
                yield Episode(
                    name, length, clips, talk.questions, ids, answers=talk.answers, family=talk.media[0]
                )

    def _clip(self, name: str, is_video: bool) -> Clip:
        if name.startswith(("http://", "https://", "data:")):
            raise Unusable("a URL, not a file (download it and give its path)", name)
        paths = (Path(folder, name).as_posix() for folder in MEDIA_FOLDERS)
        try:
            path = next((path for path in paths if (self.root / path).is_file()), None)
            if path is None:
                raise Unusable("missing image or video (`media` sets their folder)", name)
            if is_video:
                open_checked(self.root, path)
                return Clip("video", path, step=0)
            Pillow.open(self.root / path).close()
        except (OSError, Pillow.DecompressionBombError) as error:
            raise Unusable("unreadable image", error) from None
        return Clip("picture", path)
