"""Checks the images that a target is given, and brings them to one size and range."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from future_imagination.errors import InputError

# Images are resized a few at a time: as floats, a whole batch of large ones would dwarf the features.
_VALUES_PER_RESIZE = 1 << 22
# Interpolation and colour jitter can leave a float image slightly outside 0 to 1.
_OVERSHOOT = 0.01


def resize(images: Tensor | Sequence[Tensor], size: int, device: torch.device) -> Tensor:
    """Bring uint8 images, or float ones from 0 to 1, to FP32 [B, 3, size, size] from 0 to 1."""
    resized = [
        F.interpolate(_levels(batch, device), (size, size), mode="bilinear", antialias=True)
        for batch in _batches(images)
    ]
    return torch.cat(resized) / 255


def _levels(images: Tensor, device: torch.device) -> Tensor:
    """Returns FP32 from 0 to 255, so that an image gives the same features in either form."""
    if images.dtype == torch.uint8:
        return images.to(device, non_blocking=images.is_cpu).float()
    low, high = torch.stack(images.aminmax()).tolist()
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise InputError(
            f"float images must lie from 0 to 1, but these reach from {low:.3g} to {high:.3g}: pass them before "
            "any normalisation, and as uint8 if they run to 255"
        )
    return 255 * images.to(device).float()


def _batches(images: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    for image in images[:1] if isinstance(images, Tensor) else images:
        if not isinstance(image, Tensor):
            raise ValueError(
                f"images must be float or uint8 RGB tensors, not {type(image).__name__}: "
                "convert each with torch.tensor(numpy.array(image)).permute(2, 0, 1)"
            )
        known_dtype = image.dtype == torch.uint8 or image.is_floating_point()
        if not known_dtype or image.ndim != 3 or len(image) != 3 or image.numel() == 0:
            raise ValueError(
                "images must be float or uint8 RGB, [batch, 3, height, width] or a list of [3, height, width], "
                f"not each {image.dtype} {list(image.shape)}: pass raw images with the channels first"
            )
    if isinstance(images, Tensor):
        return images.split(1 + _VALUES_PER_RESIZE // images[0].numel())
    return [image[None] for image in images]
