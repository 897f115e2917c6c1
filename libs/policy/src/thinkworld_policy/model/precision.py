"""Where BF16 is worth using."""

import torch


def bf16_pays(device: torch.device, width: int) -> bool:
    """A CPU builds new BF16 kernels for each length of batch, which a narrow backbone never earns back."""
    return device.type != "cpu" or width >= 512


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in BF16. Emulated BF16 is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
