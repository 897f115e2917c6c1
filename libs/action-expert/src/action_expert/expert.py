"""The action expert: a diffusion transformer that reads a backbone's keys and values, layer by layer."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from action_expert import flow, molmoact2, storage
from action_expert.block import BLOCK_MODULATIONS, Block, Modulation
from action_expert.checks import check_chunk, check_context, check_previous
from action_expert.chunking import Continuation
from action_expert.config import ExpertConfig
from action_expert.context import ContextProjection, Layers
from action_expert.flow import FlowDraws, Seed
from action_expert.layers import attention_bias, modulate, rotary
from action_expert.packing import pack_linears
from action_expert.storage import Source


class ActionExpert(nn.Module):
    """MolmoAct2's expert. It computes in its weights' dtype, whatever autocast the backbone runs under.

    `keys` and `values` hold one tensor per backbone layer, of any float dtype: [B, S, kv_width], or
    [B, kv_heads, S, head_size]. `context_mask` [B, S] is true on the tokens to read. Actions are normalised
    and padded to [B, steps, action_width], and the bool `mask` of that shape is true on the real entries.
    """

    schedule: Tensor | None

    def __init__(self, config: ExpertConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ExpertConfig()
        self.checkpointing = False
        """Recompute activations in the backward pass instead of storing them."""
        self.modulation = Modulation(config)
        self.context = ContextProjection(config)
        self.embed = nn.Linear(config.action_width, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.output = nn.Linear(config.width, config.action_width)
        self.register_buffer("schedule", None, persistent=False)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        # Zero gates and a zero output make a fresh expert predict exactly 0.
        for name, weight in self.named_parameters():
            if name.endswith("bias") or name.startswith(("modulation.table", "output")):
                weight.zero_()
                continue
            residual = name.endswith(("self_out.weight", "cross_out.weight", "down.weight"))
            for matrix in weight.chunk(2 if "gate_up" in name else 1):
                nn.init.xavier_uniform_(matrix, gain=(2 * self.config.blocks) ** -0.5 if residual else 1.0)

    def draw(self, seeds: Sequence[Seed] | Tensor, steps: int | None = None) -> FlowDraws:
        """Noise and times for `loss`, each example's from its own seed: an int, or a tuple like (step, id).

        An example gets the same draws whatever its batch, its device and the `steps` it is padded to.
        """
        listed = seeds.tolist() if isinstance(seeds, Tensor) else seeds
        return flow.seeded_draws(listed, steps or self.config.max_steps, self.config)

    def loss(
        self,
        keys: Layers,
        values: Layers,
        actions: Tensor,
        mask: Tensor,
        context_mask: Tensor | None = None,
        generator: torch.Generator | None = None,
        *,
        noise: Tensor | None = None,
        time: Tensor | None = None,
    ) -> Tensor:
        """The flow-matching loss: an FP32 mean over valid entries and draws, or a differentiable 0 with none.

        `noise` [B, draws, steps or more, action_width] and `time` [B, draws] come from `generator` unless
        given. To add up micro-batches, weight each by its `mask.sum()`.
        """
        self._require_weights()
        check_chunk("actions", actions, mask, self.config)
        check_context(keys, values, context_mask, len(actions), self.config)
        noise, time = flow.complete_draws(actions, noise, time, generator, self.config)

        # Examples with no actions, and steps that are padding in every example, are never computed. One row
        # always stays, so that every weight gets a gradient: distributed training hangs otherwise.
        valid_steps = mask.any(dim=2).cpu()
        rows = valid_steps.any(dim=1).nonzero()[:, 0].tolist() or [0]
        steps = max(valid_steps.any(dim=0).nonzero()[:, 0].tolist(), default=0) + 1
        if len(rows) < len(actions):
            index = torch.tensor(rows, device=actions.device)
            keys, values = [layer[index] for layer in keys], [layer[index] for layer in values]
            actions, mask, noise, time = actions[index], mask[index], noise[index], time[index]
            context_mask = None if context_mask is None else context_mask[index]
        actions, mask, noise = actions[:, :steps].float(), mask[:, :steps], noise[:, :, :steps]
        ragged = not valid_steps[rows, :steps].all()

        with self._own_precision():
            network = self._condition(
                keys, values, context_mask, mask if ragged else None, time.shape[1], steps
            )
            table = self.modulation(time)
            return flow.flow_loss(lambda x: network(x, table), actions, mask, FlowDraws(noise, time))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """`loss`, under the name that wrappers such as DistributedDataParallel call."""
        return self.loss(*args, **kwargs)

    @torch.no_grad()
    def sample(
        self,
        keys: Layers,
        values: Layers,
        noise: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        previous: Continuation | None = None,
    ) -> Tensor:
        """Integrate `noise` [B, steps, action_width] into FP32 actions, with 0 in the masked entries.

        Pass the horizon and the `mask` that the robot was trained with: padding takes part in attention
        unless it is masked. `previous` turns on real-time chunking. Nothing here waits for the device.
        """
        if noise is None:
            full = (len(keys[0]), self.config.max_steps, self.config.action_width)
            noise = torch.randn(full if mask is None else mask.shape, device=self.embed.weight.device)
        check_chunk("noise", noise, mask, self.config)
        check_context(keys, values, context_mask, len(noise), self.config)
        check_previous(previous, noise)
        with self._own_precision():
            network = self._condition(keys, values, context_mask, mask, 1, noise.shape[1])
            tables = self._euler_tables() if self.schedule is None else self.schedule.float()
            return flow.euler(
                lambda x, step: network(x[:, None], tables[step])[:, 0],
                noise,
                mask,
                self.config.euler_steps,
                previous,
            )

    def _condition(
        self,
        keys: Layers,
        values: Layers,
        context_mask: Tensor | None,
        mask: Tensor | None,
        draws: int,
        steps: int,
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Do the work that flow time leaves unchanged. Returns (x, modulation table) -> velocity."""
        dtype = self.embed.weight.dtype
        layers = self.config.layers_read(len(keys))
        contexts = {
            layer: self._run(self.context, keys[layer], values[layer], dtype)
            for layer in dict.fromkeys(layers)
        }
        positions = rotary(steps, self.config.width // self.config.heads, self.embed.weight)
        context_bias = None if context_mask is None else attention_bias(context_mask.bool(), dtype)
        step_bias = None
        if mask is not None:
            step_bias = attention_bias(mask.any(dim=2).repeat_interleave(draws, dim=0), dtype)

        def velocity(x: Tensor, table: Tensor) -> Tensor:
            *modulations, last = table.split(BLOCK_MODULATIONS, dim=-2)
            hidden = self.embed(x.to(dtype)).float()
            for block, modulation, layer in zip(self.blocks, modulations, layers, strict=True):
                hidden = self._run(
                    block, hidden, modulation, *contexts[layer], positions, step_bias, context_bias
                )
            shift, gain = last.unbind(-2)
            return self.output(modulate(hidden, shift, gain, dtype)).float()

        return velocity

    def _run(self, module: nn.Module, *inputs: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(module, *inputs, use_reentrant=False, preserve_rng_state=False)
        return module(*inputs)

    def _own_precision(self) -> torch.autocast:
        device = self.embed.weight.device.type
        return torch.autocast("cpu" if device == "meta" else device, enabled=False)

    def _euler_tables(self) -> Tensor:
        steps = self.config.euler_steps
        return self.modulation(torch.arange(steps, device=self.embed.weight.device) / steps)

    @torch.no_grad()
    def for_inference(self) -> Self:
        """Trade training and saving for speed and memory, in place.

        The modulations of the Euler steps replace the weights that made them (a third of the model), and on a
        CPU the remaining matrices are packed.
        """
        if self.schedule is None:
            with self._own_precision():
                self.schedule = self._euler_tables()
            del self.modulation
            for module in (self.context, *self.blocks):
                pack_linears(module, self.config.max_steps)
            self.register_state_dict_pre_hook(ActionExpert._require_weights)
        return self.requires_grad_(False).eval()

    def _require_weights(self, *_: Any) -> None:
        if self.schedule is not None:
            raise ValueError(
                "for_inference() freed weights that training and saving need: load the expert again"
            )

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile in place, block by block, with `torch.compile`'s arguments.

        The blocks share one compiled graph, whereas compiling `sample` whole unrolls blocks x Euler steps.
        """
        for module in (self.context, *self.blocks):
            module.compile(*args, **kwargs)

    def save_pretrained(self, folder: Source) -> None:
        storage.save(folder, self.config, self.state_dict())

    @classmethod
    def from_pretrained(cls, source: Source) -> Self:
        """Load what `save_pretrained` wrote, from a folder or a hub id, in FP32 on the CPU."""
        expert = cls._unfilled(storage.load_config(source))
        path, weights = storage.locate(source, storage.WEIGHTS), expert.state_dict()
        storage.check_names(set(storage.tensor_names(path)), set(weights), path)
        storage.read_into(path, weights)
        return expert

    @classmethod
    def from_molmoact2(cls, source: Source, **overrides: Any) -> Self:
        """Load the expert alone from a MolmoAct2 folder or hub id, in the hub's or LeRobot's key layout.

        `overrides` set fields of the config, such as `layer_map`, `draws` or `euler_steps`.
        """
        saved = molmoact2.Checkpoint(source)
        expert = cls._unfilled(saved.config(overrides))
        saved.read_into(expert.state_dict(), expert.config)
        return expert

    @classmethod
    def _unfilled(cls, config: ExpertConfig) -> Self:
        with torch.device("meta"):
            expert = cls(config)
        return expert.to_empty(device="cpu").eval()
