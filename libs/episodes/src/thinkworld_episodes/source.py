"""An opened dataset, and the cutting of one window out of it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import TARGETS, MixtureConfig, SourceConfig
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.indexing.index import FLAGS, Index, Record
from thinkworld_episodes.media.clips import ImageReader, read_clip, video_times
from thinkworld_episodes.media.frame_cache import FRAMES, default_limit
from thinkworld_episodes.sampling.history import even_history, history_indices
from thinkworld_episodes.types import Embodiment, Image, Observation, Sample, WristPath

DEFAULTS = MixtureConfig()
Times = NDArray[np.float64] | None
"""Each frame's time in an episode whose rate may vary."""


class _Window(NamedTuple):
    rows: NDArray[Any]
    flags: int
    text: int
    now: float
    earlier: tuple[int, ...]
    later: tuple[int, ...]
    """The future frame, if it is to be loaded."""


@dataclass(frozen=True, eq=False)
class Source:
    """An opened dataset, as `open_source` gives it. It holds no open file, so it pickles and survives a fork."""

    name: str
    format: str
    embodiment: Embodiment
    config: SourceConfig
    root: Path
    index: Index
    match: str
    """How the embodiment was chosen."""
    up: tuple[float, ...] | None
    why_no_wrists: str
    notes: tuple[str, ...] = ()
    image_reader: ImageReader | None = None
    """The source's reader, if it decodes its own images."""
    robot_type: str = ""
    """As the dataset declares it."""
    profile: Profile | None = None
    """The preset's or embodiment file's layout with which it was read."""
    declared: str = ""
    """A digest of the robot type, rate and columns that the dataset declares, before any setting applies."""

    @property
    def hours(self) -> float:
        """The hours of usable recording. A question counts as one second."""
        return self.index.summary.seconds / 3600

    @property
    def problems(self) -> list[str]:
        """One line for each kind of fault that was found, with what was done about it."""
        return [*self.index.summary.problems, *self.notes]

    @property
    def is_human(self) -> bool:
        """Whether it shows a person."""
        return self.embodiment.human

    @property
    def is_retargeted(self) -> bool:
        """Whether its states and actions were derived for a robot that it does not show."""
        return False

    @property
    def awaits_labels(self) -> bool:
        """Whether it is retargeted and has no wrist poses, so that a model must estimate its motion."""
        return False

    @property
    def demonstrates(self) -> bool:
        """Whether it has a robot's own commands, against which a policy can be scored."""
        return "actions" in self.targets and not self.is_retargeted

    @property
    def _cameras(self) -> Sequence[str]:
        return self.embodiment.cameras

    @property
    def episodes(self) -> int:
        """The number of usable episodes."""
        return len(self.index.draws)

    @cached_property
    def episode_names(self) -> tuple[str, ...]:
        """The name of each usable episode, in the order that `sample` counts them.

        These are the names that `inspect` prints and `exclude` takes, such as "episode 7" or "day1/cup.mp4".
        """
        return tuple(self.index.names())

    @property
    def episode_digests(self) -> NDArray[np.uint64]:
        """A number for each usable episode that depends on its content alone, to know it again elsewhere.

        It comes from each row's sorted state and action values, so neither the episode's name, the cameras
        nor the order of the channels matter. An episode whose numbers never change is known by its images.
        """
        return self.index.digests

    def as_embodiment(self, embodiment: Embodiment) -> "Source":
        """The same recordings under another embodiment, which may reorder or leave out cameras and channels.

        Args:
            embodiment: Its cameras and channels must all be among this source's, by name, and its windows
                must have as many steps and wrists.

        Returns:
            A source whose samples and statistics follow that embodiment's order.
        """
        own = self.embodiment
        for field in ("cameras", "state_names", "action_names"):
            if absent := [name for name in getattr(embodiment, field) if name not in getattr(own, field)]:
                raise InputError(
                    f"{self.name} lacks {', '.join(absent)}, which {embodiment.name} has among its {field}."
                )
        same_wrists = (own.hands, own.human) == (embodiment.hands, embodiment.human)
        if own.steps != embodiment.steps or (not same_wrists and not self.why_no_wrists):
            raise InputError(f"{self.name} and {embodiment.name} differ in their steps or their wrists.")
        index = self.index.with_channels(
            embodiment,
            [own.state_names.index(name) for name in embodiment.state_names],
            [own.action_names.index(name) for name in embodiment.action_names],
        )
        config = self.config
        if own.action_names and not embodiment.action_names:
            config = config.model_copy(update={"withhold": (*config.withhold, "actions")})
        return replace(self, embodiment=embodiment, index=index, config=config)

    def revealing(self, target: str) -> "Source":
        """The same source with a target that it withheld from training, such as "wrists"."""
        if target not in self.config.withhold:
            return self
        withhold = tuple(name for name in self.config.withhold if name != target)
        return replace(self, config=self.config.model_copy(update={"withhold": withhold}))

    def identity(self) -> dict[str, Any]:
        """Describes the content, so that a resumed run can refuse changed data and name the change.

        A dataset that is copied, moved or touched keeps its identity, and so does one opened by a later
        release. The digests are computed while indexing, so this call reads no file.

        Returns:
            JSON values by the name of what they describe: `cameras`, `state channels`, `action channels`,
            `fps`, the usable `episodes` and `frames`, and short digests of the `instructions`, the
            `state and actions`, the `wrist poses` and the `images`. Images are judged by their stored size
            and sampled bytes, so a video that is encoded again counts as changed.
        """
        return {
            "cameras": list(self.embodiment.cameras),
            "state channels": list(self.embodiment.state_names),
            "action channels": list(self.embodiment.action_names),
            "fps": float(self.embodiment.fps),
            "episodes": self.episodes,
            "frames": int(self.index.starts[-1]),
            **self.index.summary.digests,
        }

    @cached_property
    def targets(self) -> frozenset[str]:
        """The targets, such as "actions", that at least one window can feed."""
        return frozenset(t for t in TARGETS if len(self.index.spans[t]) and t not in self.config.withhold)

    @cached_property
    def _allowed(self) -> int:
        return sum(FLAGS[target] for target in self.targets)

    @property
    def lacks(self) -> dict[str, str]:
        """The reason for each missing target, among those that a source of this kind could feed."""
        embodiment = self.embodiment
        reasons = {
            "future": f"no two frames are {embodiment.horizon:g} s apart and show anything",
            "wrists": self.why_no_wrists or f"no {embodiment.horizon:g} s window has poses throughout",
            "actions": "human video" if embodiment.human else "no action column",
        }
        if embodiment.action_names:
            reasons["actions"] = "every window is masked"
        if self.format == "questions":
            reasons = {"answer": "no usable entry"}
        if not self.episodes:
            reasons = dict.fromkeys(reasons, "no usable episode")
        reasons |= dict.fromkeys(self.config.withhold, "withheld")
        return {target: reason for target, reason in reasons.items() if target not in self.targets}

    def summary(self) -> str:
        """Describes the source in one line: its format, embodiment, size and targets."""
        listed = self.index.summary
        if self.format == "questions":
            size = f"{self.index.starts[-1]:,} questions"
        else:
            length = f"{self.hours:,.1f} h" if self.hours >= 1 else f"{self.hours * 60:.1f} min"
            episodes = "1 episode" if self.episodes == 1 else f"{self.episodes:,} episodes"
            size = f"{episodes}, {length} at {self.embodiment.fps:g} fps"
        parts = [f"{self.name}: {self.format}, {self.match}, {size}"]
        parts.append(f"feeds {', '.join(t for t in TARGETS if t in self.targets) or 'nothing'}")
        if self.lacks:
            parts.append("lacks " + ", ".join(f"{target} ({why})" for target, why in self.lacks.items()))
        if listed.skipped:
            parts.append(f"skips {listed.skipped:,} of {listed.episodes:,} episodes")
        return "; ".join(parts)

    def instructions(self, episode: int) -> Sequence[str]:
        """The instructions that occur in the `episode`-th usable episode."""
        return self.index.record(episode).texts

    def sample(
        self, episode: int, frame: int, config: MixtureConfig = DEFAULTS, *, load_future: bool = True
    ) -> Sample:
        """Reads the window that begins at one frame.

        Args:
            episode: Counts the usable episodes from 0, as `episode_names` lists them.
            frame: Counts that episode's rows from 0.
            config: Gives the history's length, the images' size and the frame cache.
            load_future: Whether to decode the future frame.

        Returns:
            The observation and its targets. Its images are read-only.

        Raises:
            OSError: If an image does not decode.
        """
        return self.samples(episode, [frame], config, load_future=load_future)[0]

    def samples(
        self,
        episode: int,
        frames: Sequence[int],
        config: MixtureConfig = DEFAULTS,
        *,
        load_future: bool = True,
    ) -> list[Sample]:
        """Reads several windows of one episode as `sample` does, in one pass over each video."""
        embodiment, index = self.embodiment, self.index
        if not 0 <= episode < self.episodes:
            raise IndexError(f"{self.name} has {self.episodes} usable episodes, so no episode {episode}.")
        start, stop = index.starts[episode : episode + 2].tolist()
        if not all(0 <= frame < stop - start for frame in frames):
            raise IndexError(f"Episode {episode} of {self.name} has frames 0 to {stop - start - 1} only.")
        record = index.record(episode)
        if record.answers:
            return [self._question(record, turn, start, config) for turn in frames]
        times = index.times(start, stop) if index.has_times else None
        windows = [self._window(record, start, stop, frame, times, config, load_future) for frame in frames]
        main_view, views = embodiment.cameras[0], {}
        for camera in self._cameras:
            shown = [f for w in windows for f in (*w.earlier, *w.later)] if camera == main_view else []
            views[camera] = self._images(record, camera, start, sorted({*frames, *shown}), times, config)
        main, view_id = views[main_view], f"{index.folder.name} {main_view}"
        shows_state = "state" not in self.config.withhold
        return [
            Sample(
                Observation(
                    images={camera: images[frame] for camera, images in views.items()},
                    instruction=record.texts[text],
                    state=self._state(rows) if shows_state else None,
                    history=tuple(main[frame] for frame in earlier),
                    time=now,
                ),
                embodiment,
                future=main[later[0]] if later else None,
                wrists=self.wrist_path(rows) if flags & FLAGS["wrists"] else None,
                actions=rows["actions"][: embodiment.steps].copy() if flags & FLAGS["actions"] else None,
                current_id=(view_id, start + frame),
                future_id=(view_id, start + later[0]) if later else None,
                recorded_state=self._state(rows),
            )
            for frame, (rows, flags, text, now, earlier, later) in zip(frames, windows, strict=True)
        ]

    def _state(self, rows: NDArray[Any]) -> NDArray[np.float32] | None:
        return rows["state"][0].copy() if self.embodiment.state_names else None

    def _window(
        self,
        record: Record,
        start: int,
        stop: int,
        frame: int,
        times: Times,
        config: MixtureConfig,
        load_future: bool,
    ) -> _Window:
        embodiment = self.embodiment
        rows = self.index.rows(start + frame, min(stop, start + frame + embodiment.steps + 1))
        flags, text, future = rows[0].item()[:3]
        flags &= self._allowed
        if times is None:
            now = frame / embodiment.fps
            earlier = even_history(frame, embodiment.fps, embodiment.history_rate, config.history_frames)
        else:
            now = float(times[frame])
            earlier = tuple(history_indices(times, now, embodiment.history_rate, config.history_frames))
        if passed := bisect_right(record.breaks, frame):
            earlier = tuple(seen for seen in earlier if seen >= record.breaks[passed - 1])
        return _Window(
            rows, flags, text, now, earlier, (future,) if flags & FLAGS["future"] and load_future else ()
        )

    def wrist_path(self, rows: NDArray[Any]) -> WristPath:
        """Builds the wrist path from the `steps + 1` index rows of one window."""
        poses = rows["poses"].astype(np.float64)
        if self.up is None:
            return WristPath(poses)
        return WristPath(poses, rows["forward"][0].astype(np.float64), np.array(self.up))

    def _images(
        self,
        record: Record,
        camera: str,
        start: int,
        frames: Sequence[int],
        times: Times,
        config: MixtureConfig,
    ) -> dict[int, Image]:
        view, unasked = (self.index.version, camera, config.max_side, start), config.frame_cache_mb is None
        limit = default_limit() if config.frame_cache_mb is None else config.frame_cache_mb * 2**20
        images: dict[int, Any] = {frame: FRAMES.get((view, frame)) if limit else None for frame in frames}
        if missing := [frame for frame in frames if images[frame] is None]:
            # Past its last image an episode repeats it, since the video goes on with the next episode.
            held = (
                [min(frame, record.image_frames - 1) for frame in missing] if record.image_frames else missing
            )
            wanted = held if times is None else times[held].tolist()
            decoded = read_clip(
                self.root,
                self.index.version,
                record.clips[camera],
                wanted,
                config.max_side,
                self.image_reader,
            )
            for frame, image in zip(missing, decoded, strict=True):
                # Samples share these arrays, so an edit in place would corrupt the others.
                image.flags.writeable = False
                images[frame] = image
                # Of a source that does not fit, a frame would be gone before it was drawn again.
                whole = image.nbytes * int(self.index.starts[-1]) * len(self.embodiment.cameras)
                if limit and not (unasked and whole > limit):
                    FRAMES.put((view, frame), image, limit)
        return images

    def _question(self, record: Record, turn: int, start: int, config: MixtureConfig) -> Sample:
        """Reads one question. Its images keep their size, since an answer may name pixels."""
        version, history, images = self.index.version, [], {}
        for camera, clip in record.clips.items():
            wanted = [0.0]
            if clip.kind == "video":
                times = video_times(self.root, version, clip)
                elapsed = times - times[0]
                # A long video gets a coarser grid, so that the frames cover all of it.
                rate = min(
                    self.embodiment.history_rate, max(1, config.history_frames) / max(elapsed[-1], 1e-3)
                )
                wanted = times[
                    [*history_indices(elapsed, elapsed[-1], rate, config.history_frames), -1]
                ].tolist()
            *history, images[camera] = read_clip(self.root, version, clip, wanted)
        observation = Observation(images, record.texts[turn], history=tuple(history))
        return Sample(observation, self.embodiment, answer=record.answers[turn], current_id=(version, start))
