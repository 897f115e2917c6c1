"""The distilled sampler: a copy of the expert that learns to land in one or two steps where it lands in ten."""

import torch
from torch import Tensor, nn

from action_expert import flow
from action_expert.block import add_unit_gains, table_rows
from action_expert.chunking import Continuation, continuation_weights
from action_expert.config import ExpertConfig
from action_expert.layout import TrainingBatch
from action_expert.network import Conditioning, FlowNetwork

_CONTINUED_SHARE = 0.5


class StepModulation(nn.Module):
    """A learned modulation table for each step. The student is never asked about any other flow time."""

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.tables = nn.Parameter(torch.zeros(config.sampling_steps, 1, table_rows(config), config.width))

    def forward(self) -> Tensor:
        """Returns FP32 [sampling_steps, 1, rows, width]."""
        return add_unit_gains(self.tables)


class Student(FlowNetwork):
    """The expert's network with one more input, the chunk being continued.

    Guidance needs several steps to draw a sample into the last chunk's mode, so the student is shown that chunk.
    """

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__(config, StepModulation(config))
        self.embed_previous = nn.Linear(config.action_width + 1, config.width, bias=False)

    @classmethod
    @torch.no_grad()
    def copy_of(cls, teacher: FlowNetwork, config: ExpertConfig) -> "Student":
        """Make a student that samples as the teacher would with as few Euler steps. It draws no random number."""
        like = teacher.embed.weight
        with torch.device("meta"):
            student = cls(config)
        student.to_empty(device=like.device).to(like.dtype).train(teacher.training)
        time = torch.arange(config.sampling_steps, device=like.device) / config.sampling_steps
        weights: dict[str, Tensor] = {
            name: teacher.get_parameter(name) for name, _ in student.named_parameters() if _shared(name)
        }
        weights["modulation.tables"] = teacher.modulation.offsets(time)
        weights["embed_previous.weight"] = torch.zeros_like(student.embed_previous.weight)
        student.load_state_dict(weights)
        return student

    def integrate(
        self,
        given: Conditioning,
        noise: Tensor,
        mask: Tensor | None,
        previous: Continuation | None,
        checkpointing: bool = False,
    ) -> Tensor:
        """Turn `noise` [B, draws, steps, action_width] into actions, differentiably."""
        offset = None
        if previous is not None:
            weights = previous.weights[..., None]
            shown = torch.cat([weights * previous.actions, weights], dim=-1)
            offset = self.embed_previous(shown.to(self.embed_previous.weight.dtype))
        network = self.condition(given, noise, checkpointing, offset)
        return flow.euler(network, self.modulation(), noise, mask, previous, self.config)


def _shared(name: str) -> bool:
    return not name.startswith(("modulation.", "embed_previous."))


def practice_continuations(batch: TrainingBatch, config: ExpertConfig) -> Continuation:
    """Let half of the draws continue the start of the demonstrated chunk, each with its own overlap and delay.

    The draws' flow times have no other use here, so they are the source of these seeded choices.
    """
    uniform = flow.uniform_of(batch.draws.time, config)[..., None]
    length = batch.mask.any(dim=2).sum(dim=1)[:, None, None]
    left = ((1 - uniform / _CONTINUED_SHARE).clamp(min=0) * length).ceil()
    # Later digits of the same number serve as a second one. Its square favours short delays, as robots have.
    committed = ((1024 * uniform).frac().square() * (left + 1)).floor()
    weights = continuation_weights(left, committed, batch.mask.shape[1])
    return Continuation(batch.actions[:, None], weights).within(batch.mask[:, None])
