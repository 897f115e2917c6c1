"""Gives the sources of one robot one embodiment, whatever order their files list channels and cameras in."""

from collections.abc import Hashable, Sequence

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.source import Source
from thinkworld_episodes.types import Embodiment


def aligned(sources: Sequence[Source]) -> list[Source]:
    """Puts each source's channels and cameras in the order of the first source of the same robot.

    Sources of one robot that differ in more than order, such as in their rate, stay separate embodiments. Their
    channels are still aligned, since their prompts are the same.

    Raises:
        InputError: If two sources that would be pooled declare different joint units.
    """
    channel_orders: dict[Hashable, Embodiment] = {}
    camera_orders: dict[Hashable, Embodiment] = {}
    ordered = []
    for source in sources:
        own = source.embodiment
        robot = own.name, frozenset(own.state_names), frozenset(own.action_names)
        channels = channel_orders.setdefault(robot, own)
        cameras = camera_orders.setdefault((robot, frozenset(own.cameras)), own)
        changes = channels.model_dump(include={"state_names", "action_names"})
        if cameras.cameras != own.cameras:
            changes |= cameras.model_dump(include={"cameras", "wrist_cameras"})
        ordered.append(own.model_copy(update=changes | {"joint_unit": None}))

    # A source that does not know its unit takes the one that another declares. Their ranges are compared later.
    declared: dict[Embodiment, Source] = {}
    for source, embodiment in zip(sources, ordered, strict=True):
        if source.embodiment.joint_unit:
            first = declared.setdefault(embodiment, source)
            check_declared_units(first.embodiment, source.embodiment, (first.name, source.name))

    result = []
    for source, embodiment in zip(sources, ordered, strict=True):
        unit = declared.get(embodiment, source).embodiment.joint_unit
        wanted = embodiment.model_copy(update={"joint_unit": unit})
        result.append(source if wanted == source.embodiment else source.as_embodiment(wanted))
    return result


def check_declared_units(first: Embodiment, second: Embodiment, owners: tuple[str, str]) -> None:
    """Raises `InputError` if both declare a joint unit, and not the same one. `owners` names them in the message."""
    if first.joint_unit and second.joint_unit and first.joint_unit != second.joint_unit:
        raise InputError(
            f"{owners[0]} and {owners[1]} are not in the same unit: the joints are in {first.joint_unit!r} in"
            f" the first, and in {second.joint_unit!r} in the second. Convert one of them, or correct `joint_unit`."
        )
