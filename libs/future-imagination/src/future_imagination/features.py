"""Checks shared by everything that compares two maps of patch features."""

import torch
from torch import Tensor


def check_maps(**maps: Tensor) -> None:
    shapes = {tensor.shape for tensor in maps.values()}
    if len(shapes) > 1 or len(shapes.pop()) != 3:
        found = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in maps.items())
        raise ValueError(f"feature maps must share one [batch, patches, features] shape, not {found}")


def valid_patches(valid: Tensor | None, features: Tensor) -> Tensor:
    """None, bool [B] or bool [B, P] -> bool [B, P]."""
    batch, patches, _ = features.shape
    if valid is None:
        return features.new_ones(batch, patches, dtype=torch.bool)
    if valid.dtype != torch.bool or valid.shape not in ((batch,), (batch, patches)):
        raise ValueError(
            f"valid must be bool [{batch}] or [{batch}, {patches}], not {valid.dtype} {list(valid.shape)}"
        )
    return (valid[:, None] if valid.ndim == 1 else valid).expand(batch, patches).to(features.device)
