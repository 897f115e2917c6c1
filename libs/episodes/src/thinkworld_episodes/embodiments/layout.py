"""A profile applied to one dataset: its embodiment, and where each of its labels comes from."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.embodiments.channels import Channels, distinct
from thinkworld_episodes.embodiments.joints import (
    evident_unit,
    has_so_kinematics,
    joint_channels,
    missing_for_angles,
)
from thinkworld_episodes.embodiments.kinematics import ArmPose
from thinkworld_episodes.embodiments.poses import RecordedOpening, RecordedPose
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents, Vector
from thinkworld_episodes.types import Embodiment

WRIST_WORDS = re.compile(r"wrist|hand(?!le)|grip", re.IGNORECASE)
MAIN_WORDS = re.compile(r"main|top|high|head|front|ego|base|agent", re.IGNORECASE)
NOT_COLOUR = re.compile(r"depth|mask|segment|tactile", re.IGNORECASE)
USUAL_STATE, USUAL_ACTIONS = ("observation.state", "state"), ("action", "actions")
TWO_ARMS = re.compile(r"aloha|bimanual|dual|^bi_|humanoid", re.IGNORECASE)
# One arm with a gripper has at most this many action channels, even with a 6D rotation.
ONE_ARM_CHANNELS = 10


class Layout:
    """Applies a profile to a dataset's contents.

    Args:
        profile: The embodiment file or preset.
        contents: What the dataset declares.
        dead_cameras: The fault of each camera that a scan found black or frozen throughout.
        left_out: Those of them that are not to be used.

    Raises:
        InputError: If the profile does not fit, worded to follow the dataset's name.
    """

    def __init__(
        self,
        profile: Profile,
        contents: Contents,
        dead_cameras: Mapping[str, str] | None = None,
        left_out: Sequence[str] = (),
    ) -> None:
        self.profile, self.contents, columns = profile, contents, contents.columns
        self.dead_cameras, self._left_out = dict(dead_cameras or {}), left_out
        self._state_vector = None if profile.state is not None or profile.state_names else contents.state
        self._action_vector = (
            None if profile.actions is not None or profile.action_names else contents.actions
        )
        self.state = _channels(profile.state, profile.state_names, contents.state, USUAL_STATE, contents)
        self.actions = _channels(
            profile.actions, profile.action_names, contents.actions, USUAL_ACTIONS, contents
        )
        # Poses in the robot's frame need no actor's frame.
        self.head = (
            RecordedPose(profile.head, columns) if profile.head and not profile.to_robot_frame else None
        )
        self.wrists: list[RecordedPose | ArmPose] = [RecordedPose(pose, columns) for pose in profile.wrists]
        self.why_no_wrists = self._why_no_wrists()
        if self.why_no_wrists:
            self.wrists, self.head = [], None
        elif profile.arms:
            self.wrists = [ArmPose(profile, index, columns) for index in range(len(profile.arms))]
        self.embodiment = self._embodiment(contents)
        self.openings = self._openings() if self.wrists else []
        parts = [self.state, self.actions, *self.wrists, *self.openings, self.head]
        self.keys = sorted({key for part in parts if part for key in part.keys})

    def notes(self) -> list[str]:
        """What this layout leaves unread or unmended, for the source's problems."""
        notes = []
        for camera, fault in self.dead_cameras.items():
            outcome = "is left out" if camera in self._left_out else "the model sees nothing through it"
            notes.append(f"the camera {camera} is {fault} throughout, and {outcome}")
        if self.profile.actions is None and not self.profile.control and not self._action_vector:
            prefixes = tuple(f"{key}." for key in self.actions.keys)
            if unread := [key for key in self.contents.columns if key.startswith(prefixes)]:
                notes.append(
                    f"the actions are the column {self.actions.keys[0]} alone: to command {', '.join(unread)} "
                    "too, list them under `actions` in an embodiment file"
                )
        return notes

    def evident_unit(self, state: NDArray[np.floating]) -> str | None:
        """For an SO arm: the joint unit that its `[frames, channels]` state leaves no doubt about, if any."""
        profile = self.profile
        if not has_so_kinematics(profile) or any(arm.scale for arm in profile.arms):
            return None
        joints = joint_channels(profile, 0, self.contents.columns).names
        return evident_unit(state[:, [i for i, name in enumerate(self.state.names) if name in joints]])

    def check_unit(self, state: NDArray[np.floating]) -> None:
        """Refuses a `joint_unit` that the recorded state contradicts, and suggests one that is missing."""
        stated, evident = self.profile.joint_unit, self.evident_unit(state)
        if evident and not stated:
            self.why_no_wrists = f'set `joint_unit` to "{evident}", on whose grid the recorded joints lie'
            if evident == "ticks" and not self.profile.calibration:
                self.why_no_wrists += ", and `calibration` to LeRobot's file of the follower"
        elif evident and evident != stated and not any(arm.offset for arm in self.profile.arms):
            raise InputError(
                f'`joint_unit` is "{stated}", but every recorded joint value is a whole number of encoder '
                f'steps in "{evident}": set that, or give `scale` and `offset` under [[arms]].'
            )

    def _why_no_wrists(self) -> str:
        profile = self.profile
        if not profile.wrists and not profile.arms:
            return "no poses" if profile.human else "no embodiment file says where the poses are"
        if profile.arms and (missing := missing_for_angles(profile, self.contents.columns)):
            return missing
        if profile.human and not profile.head and not profile.to_robot_frame:
            return "set `to_robot_frame`, since no [head] pose fixes the actor's frame"
        return "set `up`" if self.head and profile.up is None else ""

    def _openings(self) -> list[RecordedOpening]:
        named = zip(self.embodiment.state_names, self.state.cells, strict=True)
        state = {name: f"{key}[{index}]" for name, (key, index) in named}
        try:
            return [RecordedOpening(own, self.contents.columns, state) for own in self.profile.openings]
        except InputError:
            if all(opening.optional for opening in self.profile.openings):
                return []
            raise

    def _embodiment(self, contents: Contents) -> Embodiment:
        profile = self.profile
        present = _camera_names(profile, contents)
        cameras = [camera for camera in _cameras(profile, present) if camera not in self._left_out]
        if self._left_out and not profile.cameras:
            cameras.insert(0, cameras.pop(cameras.index(_main_view(cameras))))
        if profile.wrist_cameras is None:
            wrist_cameras = [camera for camera in cameras[1:] if WRIST_WORDS.search(camera)]
        else:
            named = [_camera(name, present) for name in profile.wrist_cameras]
            wrist_cameras = [camera for camera in cameras[1:] if camera in named]
        hands = len(profile.wrists or profile.arms) or profile.hands or self._count_hands(contents)
        robot = {None: "a robot", 1: "a single robot arm", 2: "a robot with two arms"}[hands]
        return Embodiment(
            name=profile.name,
            setup=profile.setup or ("a person seen from their own head" if profile.human else robot),
            control=profile.control,
            cameras=tuple(cameras),
            wrist_cameras=tuple(wrist_cameras),
            state_names=_names("state_names", profile.state_names, self._state_vector, self.state),
            action_names=_names("action_names", profile.action_names, self._action_vector, self.actions),
            hands=hands or 2,
            human=profile.human,
            fps=profile.fps or contents.fps or 0,
            joint_unit=profile.joint_unit,
            **profile.model_dump(include={"horizon", "history_rate"}, exclude_none=True),
        )

    def _count_hands(self, contents: Contents) -> int | None:
        """One or two, or None where nothing tells."""
        if self.profile.human or TWO_ARMS.search(contents.robot_type):
            return 2
        acts = self.actions.width > 0
        channels, vector = (self.actions, self._action_vector) if acts else (self.state, self._state_vector)
        parts = vector.parts if vector else {}
        names = " ".join([*channels.names, *parts]).lower()
        if "left" in names and "right" in names and "finger" not in names:
            return 2
        if sum("left" in part or "right" in part for part in parts) > 1:
            return 2
        # Parts may describe one arm several times over, as joints and as a pose, so their sum says nothing.
        widest = max(parts.values(), default=channels.width)
        if widest > ONE_ARM_CHANNELS:
            return 2 if acts else None
        if len(parts) > 1 and channels.width > 2 * ONE_ARM_CHANNELS:
            return None
        return 1 if widest else None


def _channels(
    given: Sequence[str] | None,
    names: Sequence[str] | None,
    declared: Vector | None,
    usual: Sequence[str],
    contents: Contents,
) -> Channels:
    """The profile's choice, else the source's. A profile that names the channels means the usual column."""
    if given is None:
        given = [key for key in usual if key in contents.columns][:1]
        if declared and not (names and given):
            given = declared.selections
    return Channels(given, contents.columns)


def _names(
    key: str, given: tuple[str, ...] | None, declared: Vector | None, channels: Channels
) -> tuple[str, ...]:
    if given is None:
        return distinct(declared.names) if declared else channels.names
    if not len(given) == len(set(given)) == channels.width:
        raise InputError(f"`{key}` must hold {channels.width} different names, one for each channel")
    return given


def _camera_names(profile: Profile, contents: Contents) -> list[str]:
    """The source's names for its cameras, or their stored names if those are what the profile uses."""
    for name in profile.cameras:
        if _matches(name, list(contents.cameras)):
            continue
        if _matches(name, contents.stored_cameras):
            return list(contents.stored_cameras)
        if _matches(name, contents.absent_cameras):
            raise InputError(f"it declares the camera {name!r} but has no files of it: download them")
    return list(contents.cameras)


def _matches(name: str, cameras: Sequence[str]) -> list[str]:
    return [camera for camera in cameras if name == camera or name.endswith((f".{camera}", f"/{camera}"))]


def _main_view(cameras: Sequence[str]) -> str:
    return min(cameras, key=lambda camera: (bool(WRIST_WORDS.search(camera)), not MAIN_WORDS.search(camera)))


def _camera(name: str, present: Sequence[str]) -> str:
    """Accepts a camera's short name or its whole key."""
    found = _matches(name, present)
    if not found:
        raise InputError(f"it has no camera {name!r}, only {', '.join(present) or 'numbers'}")
    return max(found, key=len)


def _cameras(profile: Profile, present: Sequence[str]) -> list[str]:
    colour = [camera for camera in present if not NOT_COLOUR.search(camera)]
    named, patterns = [_camera(name, present) for name in profile.cameras], profile.optional_cameras
    if not named:
        if not colour:
            raise InputError("it has no colour camera")
        named = [_main_view(colour)]
        patterns = patterns or ("*",)
    named += [camera for pattern in patterns for camera in colour if fnmatchcase(camera, pattern)]
    return list(dict.fromkeys(named))
