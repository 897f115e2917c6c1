"""The size at which pictures are returned."""


def fitted(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    """The same shape with no side over `max_side`; never larger than it was."""
    if max_side is None or max(width, height) <= max_side:
        return width, height
    scale = max_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))
