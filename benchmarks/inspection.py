"""What `full_size.py` finds out about a step: whether it is right, where it waits, and where its time goes."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from paper_model import clock
from stepping import Stepper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from thinkworld_policy.processing.loading import StepBatches

_KERNELS_SHOWN = 22


class OperatorCount(TorchDispatchMode):
    """Counts the operators that are dispatched within it, forward and backward."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += 1
        return operator(*arguments, **options or {})


def check_gradient(stepper: Stepper, batches: StepBatches) -> None:
    """Compares a micro-batch's loss and gradient with those of the plain path: padded, and not compiled."""
    model, one = stepper.stage.model, StepBatches({"main": batches.streams["main"][-1:]})

    def measure() -> tuple[float, torch.Tensor]:
        loss = next(stepper.stage.losses(one)).loss
        loss.backward()
        gradient = torch.cat([weight.grad.flatten()[::97] for weight in stepper.optimizer.parameters])
        model.zero_grad()
        return loss.item(), gradient

    loss, gradient = measure()
    share = model.backbone.checkpointing
    model.set_checkpointing(1)  # The plain path needs more memory.
    with (
        torch.compiler.set_stance("force_eager"),
        sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        plain_loss, plain_gradient = measure()
    model.set_checkpointing(share)
    error = float((gradient - plain_gradient).norm() / plain_gradient.norm())
    print(
        f"  loss {loss:.5f}, and {plain_loss:.5f} on the plain path; the gradients differ by {error:.2%}",
        flush=True,
    )
    if not (abs(loss / plain_loss - 1) < 5e-3 and error < 0.1):
        sys.exit("The results differ by more than BF16's rounding.")


@contextmanager
def waits_printed() -> Iterator[None]:
    """Prints the lines that made the host wait for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    lines = Counter(
        f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    )
    print(f"  waits for the GPU: {dict(lines) or 'none'}", flush=True)


def print_profile(stepper: Stepper, batches: StepBatches) -> None:
    device = stepper.stage.model.device
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        start = clock(device)
        stepper(batches)
        seconds = clock(device) - start
    times, calls = Counter(), Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.device_time_total / 1e6
            calls[event.name] += 1
    busy = times.total()
    print(
        f"  {calls.total():,} kernels keep the GPU busy for {busy:.3f} s of {seconds:.3f} s ({busy / seconds:.0%})"
    )
    kinds = {
        "products": ("nvjet", "gemm", "cutlass"),
        "attention": ("flash", "fmha"),
        "compiled": ("triton",),
    }
    shares = Counter()
    for name, time in times.items():
        shares[next((k for k in reversed(kinds) if any(word in name for word in kinds[k])), "other")] += (
            time / busy
        )
    print("  " + ", ".join(f"{kind} {share:.0%}" for kind, share in shares.most_common()))
    for name, time in times.most_common(_KERNELS_SHOWN):
        short = name.replace("at::native::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
        print(f"  {time / busy:6.1%}{calls[name]:6}  {short[:110]}", flush=True)
