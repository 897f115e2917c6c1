"""Opens a user's reader, and checks what it gives, so that a mistake in it is named where it is made."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.indexing.cache import digest
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.plugins import reference_name, resolve
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Unusable, as_columns
from thinkworld_episodes.types import Image


class ForeignReader:
    """The reader that a source's `reader` setting names. An exception inside it keeps its traceback."""

    def __init__(self, path: Path, config: SourceConfig) -> None:
        self._name, reader_class = reference_name(config.reader), resolve(config.reader)
        self._reader = reader_class(path, config)
        if missing := [
            name for name in ("root", "contents", "files", "scan") if not hasattr(self._reader, name)
        ]:
            raise InputError(
                f"The reader {self._name} lacks {', '.join(missing)}: see thinkworld_episodes.Reader."
            )
        self.root, self.contents = Path(self._reader.root), self._reader.contents
        if not isinstance(self.contents, Contents):
            raise InputError(
                f"The reader {self._name} must set `contents` to a thinkworld_episodes.Contents."
            )
        if self.contents.fps is not None and not 0 < self.contents.fps < math.inf:
            raise InputError(
                f"The reader {self._name} gives {self.contents.fps} fps: give a positive rate, or None."
            )
        if hasattr(self._reader, "read_images"):
            self.read_images = self._checked_images

    def files(self) -> list[str | Path]:
        """Editing the reader makes its index stale too. In a notebook, only its methods' text shows that."""
        reader_class, code = type(self._reader), list[str]()
        with suppress(TypeError, OSError):
            code.append(inspect.getfile(reader_class))
        with suppress(TypeError, OSError):
            methods = inspect.getmembers(reader_class, inspect.isfunction)
            code.append(digest(*(inspect.getsource(method) for _, method in methods)))
        return [*code, *self._reader.files()]

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        for item in self._reader.scan(columns, cameras):
            if isinstance(item, Problem):
                yield item
            elif isinstance(item, Episode):
                try:
                    yield self._checked(item, columns, cameras)
                except Unusable as fault:
                    yield fault.skip(item.name, int(item.length))
            else:
                raise InputError(
                    f"The reader {self._name} must yield Episode or Problem, not {type(item).__name__}."
                )

    def _checked(self, episode: Episode, keys: Sequence[str], cameras: Sequence[str]) -> Episode:
        if missing := [key for key in keys if key not in episode.columns]:
            raise Unusable("missing column", ", ".join(missing))
        if missing := [camera for camera in cameras if camera not in episode.clips]:
            raise Unusable("missing camera", ", ".join(missing))
        length, ids = int(episode.length), np.asarray(episode.text_ids)
        texts = [episode.texts] if isinstance(episode.texts, str) else list(episode.texts) or [""]
        if ids.shape not in ((), (length,)) or ((ids < 0) | (ids >= len(texts))).any():
            raise InputError(
                f"The reader {self._name} must give each frame of {episode.name} an index into `texts`."
            )
        clips = {camera: _plain(episode.clips[camera]) for camera in cameras}
        if any(clip.kind == "reader" for clip in clips.values()) and not hasattr(self._reader, "read_images"):
            raise InputError(
                f'The reader {self._name} gives clips of the kind "reader", but has no `read_images`.'
            )
        columns = as_columns({key: episode.columns[key] for key in keys}, length, self.contents)
        return replace(episode, length=length, clips=clips, texts=texts, columns=columns)

    def _checked_images(self, clip: Clip, rows: Sequence[int]) -> list[Image]:
        # Copies, since a reader may give views of a buffer that it uses again.
        images = [np.array(image) for image in self._reader.read_images(clip, rows)]
        if len(images) != len(rows) or any(i.dtype != np.uint8 or i.shape[2:] != (3,) for i in images):
            given = f"{len(images)} of {images[0].dtype} {list(images[0].shape)}" if images else "none"
            raise InputError(
                f"`read_images` of {self._name} must give {len(rows)} images of uint8 [height, width, 3], not {given}."
            )
        return images


def _plain(clip: Clip) -> Clip:
    """The index stores a clip as JSON, which takes no `Path` and no NumPy number."""
    return Clip(clip.kind, str(clip.path), str(clip.key), float(clip.start), float(clip.step))
