"""A profile applied to one dataset: its embodiment, and where each of its labels comes from."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from thinkworld_episodes.embodiments.channels import Channels
from thinkworld_episodes.embodiments.kinematics import ArmPose
from thinkworld_episodes.embodiments.poses import RecordedPose
from thinkworld_episodes.embodiments.profile import Profile
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents
from thinkworld_episodes.types import Embodiment

WRIST_WORDS = re.compile(r"wrist|hand(?!le)|grip", re.IGNORECASE)
MAIN_WORDS = re.compile(r"main|top|high|head|front|ego|base|agent", re.IGNORECASE)
NOT_COLOUR = re.compile(r"depth|mask|segment|tactile", re.IGNORECASE)
USUAL_STATE, USUAL_ACTIONS = ("observation.state", "state"), ("action", "actions")
TWO_ARMS = re.compile(r"aloha|bimanual|dual|^bi_|humanoid", re.IGNORECASE)
# One arm with a gripper has at most this many action channels, even with a 6D rotation.
ONE_ARM_CHANNELS = 10


class Layout:
    """Raises `ValueError`, worded to follow the dataset's name, if the profile does not fit."""

    def __init__(self, profile: Profile, contents: Contents) -> None:
        self.profile, columns = profile, contents.columns
        self.state = Channels(_chosen(profile.state, USUAL_STATE, contents), columns)
        self.actions = Channels(_chosen(profile.actions, USUAL_ACTIONS, contents), columns)
        self.head = RecordedPose(profile.head, columns) if profile.head else None
        self.wrists: list[RecordedPose | ArmPose] = [RecordedPose(pose, columns) for pose in profile.wrists]
        self.why_no_wrists = self._why_no_wrists()
        if self.why_no_wrists:
            self.wrists, self.head = [], None
        elif profile.urdf and profile.joint_unit and profile.arms:
            self.wrists = [
                ArmPose(arm, Path(profile.urdf), profile.joint_unit, columns) for arm in profile.arms
            ]
        parts = [self.state, self.actions, *self.wrists, self.head]
        self.keys = sorted({key for part in parts if part for key in part.keys})
        self.embodiment = self._embodiment(contents)

    def _why_no_wrists(self) -> str:
        profile = self.profile
        if not profile.wrists and not profile.arms:
            return "no poses" if profile.human else "no embodiment file says where the poses are"
        needed = {"urdf": profile.urdf, "joint_unit": profile.joint_unit} if profile.arms else {}
        needed |= {"up": profile.up} if profile.head else {}
        unset = [f"`{key}`" for key, value in needed.items() if value is None]
        return f"set {' and '.join(unset)}" if unset else ""

    def _embodiment(self, contents: Contents) -> Embodiment:
        profile = self.profile
        cameras = _cameras(profile, list(contents.cameras))
        if profile.wrist_cameras is None:
            wrist_cameras = [camera for camera in cameras[1:] if WRIST_WORDS.search(camera)]
        else:
            named = [_camera(name, list(contents.cameras)) for name in profile.wrist_cameras]
            wrist_cameras = [camera for camera in cameras[1:] if camera in named]
        hands = len(profile.wrists or profile.arms) or profile.hands or self._count_hands(contents)
        robot = "a single robot arm" if hands == 1 else "a robot with two arms"
        return Embodiment(
            name=profile.name,
            setup=profile.setup or ("a person seen from their own head" if profile.human else robot),
            control=profile.control,
            cameras=tuple(cameras),
            wrist_cameras=tuple(wrist_cameras),
            state_names=_names("state_names", profile.state_names, self.state),
            action_names=_names("action_names", profile.action_names, self.actions),
            hands=hands,
            human=profile.human,
            fps=profile.fps or contents.fps,
            **profile.model_dump(include={"horizon", "history_rate"}, exclude_none=True),
        )

    def _count_hands(self, contents: Contents) -> int:
        names = " ".join(self.actions.names).lower()
        if self.profile.human or TWO_ARMS.search(contents.robot_type) or not self.actions.width:
            return 2
        sided = "left" in names and "right" in names and "finger" not in names
        return 2 if sided or self.actions.width > ONE_ARM_CHANNELS else 1


def _chosen(given: Sequence[str] | None, usual: Sequence[str], contents: Contents) -> Sequence[str]:
    return [key for key in usual if key in contents.columns][:1] if given is None else given


def _names(key: str, given: tuple[str, ...] | None, channels: Channels) -> tuple[str, ...]:
    if given is not None and not len(given) == len(set(given)) == channels.width:
        raise InputError(f"`{key}` must hold {channels.width} different names, one for each channel")
    return channels.names if given is None else given


def _camera(name: str, present: Sequence[str]) -> str:
    """Accepts a camera's short name or its whole key."""
    found = [camera for camera in present if name == camera or name.endswith((f".{camera}", f"/{camera}"))]
    if not found:
        raise InputError(f"it has no camera {name!r}, only {', '.join(present) or 'numbers'}")
    return max(found, key=len)


def _cameras(profile: Profile, present: Sequence[str]) -> list[str]:
    colour = [camera for camera in present if not NOT_COLOUR.search(camera)]
    named, patterns = [_camera(name, present) for name in profile.cameras], profile.optional_cameras
    if not named:
        if not colour:
            raise InputError("it has no colour camera")
        named = [
            min(colour, key=lambda camera: (bool(WRIST_WORDS.search(camera)), not MAIN_WORDS.search(camera)))
        ]
        patterns = patterns or ("*",)
    named += [camera for pattern in patterns for camera in colour if fnmatchcase(camera, pattern)]
    return list(dict.fromkeys(named))
