"""The action expert: a diffusion transformer that reads a backbone's KV cache, layer by layer."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from action_expert import flow, molmoact2, storage
from action_expert.block import Modulation
from action_expert.checks import check_chunk, check_context, check_previous
from action_expert.chunking import Continuation
from action_expert.config import ExpertConfig
from action_expert.context import Layers
from action_expert.errors import InputError
from action_expert.flow import FlowDraws, Seed
from action_expert.layout import ChunkLayout, TrainingBatch
from action_expert.network import Conditioning, FlowNetwork
from action_expert.packing import pack_linears
from action_expert.storage import Source
from action_expert.student import Student, practice_continuations

# While the flow network trains, a student follows it on this many draws, as each costs a whole Euler solve.
_FOLLOWING_DRAWS = 2


class ActionExpert(FlowNetwork):
    """MolmoAct2's expert. It computes in its weights' dtype, whatever autocast the backbone runs under.

    Example:
        >>> expert = ActionExpert(ExpertConfig(context_width=kv_heads * head_size))
        >>> expert.loss(keys, values, actions, mask).backward()
        >>> chunk = expert.sample(keys, values, mask=mask)
    """

    schedule: Tensor | None
    student: Student | None
    """The distilled sampler, if there is one. `sample` then uses it in place of the flow network."""

    def __init__(self, config: ExpertConfig | None = None) -> None:
        config = config or ExpertConfig()
        super().__init__(config, Modulation(config))
        self.checkpointing = False
        """Recompute activations in the backward pass instead of storing them."""
        self._compile_options: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.register_buffer("schedule", None, persistent=False)
        self._initialise()
        self.student = Student.copy_of(self, config) if config.distilled_steps else None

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
        """Draw the noise and the flow times of a loss, each example's from its own seed.

        An example gets the same draws whatever its batch, its device and the length that it is padded to.

        Args:
            seeds: For each of B examples, an int or a tuple such as (step, index).
            steps: The chunks' length, by default `max_steps`.

        Returns:
            `noise` [B, draws, steps, action_width] and `time` [B, draws], on the CPU.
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
        layout: ChunkLayout | None = None,
    ) -> Tensor:
        """Compute the flow-matching loss, mean((v(x, t) - (a - noise))^2) with x = (1 - t) noise + t a.

        With `prediction="actions"` it is each chunk's distance from a, as in `distillation_loss`.

        What either mask leaves out is ignored, even NaN, and nothing here waits for the device. A distilled
        expert adds `distillation_loss` on two of the draws, so that the student keeps up with the flow network.

        Args:
            keys: The KV cache's keys, one tensor of any float dtype for each backbone layer:
                [B, S, context_width] or [B, kv_heads, S, head_size].
            values: Its values, likewise.
            actions: [B, steps, action_width], normalised and padded.
            mask: Bool [B, steps, action_width], true on the real entries.
            context_mask: [B, S], true on the cached tokens to read.
            generator: Draws whichever of `noise` and `time` is not given.
            noise: [B, draws, steps or more, action_width], as from `draw`.
            time: [B, draws] flow times, from 0 (noise) to 1 (actions).
            layout: `ChunkLayout.of(mask)`, which lets a GPU skip padded rows and steps. A CPU needs none.

        Returns:
            An FP32 mean over valid entries and draws, or a differentiable 0 with none. To add up micro-batches,
            weight each by its `mask.sum()`.
        """
        batch = self._batch(keys, values, actions, mask, context_mask, generator, noise, time, layout)
        with self._own_precision():
            network = self.condition(batch.given, batch.draws.noise, self.checkpointing)
            table = self.modulation(batch.draws.time)
            loss = flow.flow_loss(
                lambda x: network(x, table), batch.actions, batch.mask, batch.draws, self.config
            )
            if self.student is None:
                return loss
            few = FlowDraws(*(drawn[:, :_FOLLOWING_DRAWS] for drawn in batch.draws))
            return loss + self._student_loss(self.student, batch._replace(draws=few))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """`loss`, under the name that wrappers such as DistributedDataParallel call."""
        return self.loss(*args, **kwargs)

    def add_student(self, steps: int = 2) -> Student:
        """Start distilling: add a copy of the network, which `sample` uses from now on.

        Args:
            steps: The network passes in a sample, usually 1 or 2. A student with that many is kept as it is.

        Returns:
            The student. Train its parameters, and no others, on `distillation_loss`.
        """
        self._require_weights()
        if not 0 < steps < self.config.euler_steps:
            raise InputError(
                f"cannot distil {self.config.euler_steps} Euler steps into {steps}: use fewer, and at least 1"
            )
        if self.student is None or steps != self.config.distilled_steps:
            self.config = self.config.model_copy(update={"distilled_steps": steps})
            with self._own_precision():
                self.student = Student.copy_of(self, self.config)
            self._compile_blocks(self.student)
        return self.student

    def remove_student(self) -> Self:
        """Drop the student, in place, so that `sample` takes the flow network's `euler_steps` again."""
        self._require_weights()
        self.student, self.config = None, self.config.model_copy(update={"distilled_steps": None})
        return self

    def distillation_loss(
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
        layout: ChunkLayout | None = None,
    ) -> Tensor:
        """Compute sqrt(mean((student(noise) - flow(noise))^2) + c^2) - c for each chunk, with c = 0.03.

        Both sides are whole samples from the same noise, so the student learns which mode each noise leads to.
        Half of the draws continue the start of `actions`, as in real-time chunking; `time` decides which, and
        how. The arguments are those of `loss`. Only the student gets gradients.

        Example:
            >>> optimizer = torch.optim.Adam(expert.add_student(steps=2).parameters(), lr=1e-4)
            >>> expert.distillation_loss(keys, values, actions, mask).backward()

        Returns:
            An FP32 mean in normalised action units. To add up micro-batches, weight each by its `mask.sum()`.
        """
        if self.student is None:
            raise ValueError("this expert has no student: call add_student(steps) first")
        batch = self._batch(keys, values, actions, mask, context_mask, generator, noise, time, layout)
        with self._own_precision():
            return self._student_loss(self.student, batch)

    def _batch(
        self,
        keys: Layers,
        values: Layers,
        actions: Tensor,
        mask: Tensor,
        context_mask: Tensor | None,
        generator: torch.Generator | None,
        noise: Tensor | None,
        time: Tensor | None,
        layout: ChunkLayout | None,
    ) -> TrainingBatch:
        self._require_weights()
        check_chunk("actions", actions, mask, self.config)
        check_context(keys, values, context_mask, len(actions), self.config)
        draws = flow.complete_draws(actions, noise, time, generator, self.config)
        whole = TrainingBatch(Conditioning(keys, values, context_mask, None), actions, mask, draws)
        return whole.cropped(layout or ChunkLayout.without_waiting(mask))

    def _student_loss(self, student: Student, batch: TrainingBatch) -> Tensor:
        given = batch.given._replace(
            keys=[layer.detach() for layer in batch.given.keys],
            values=[layer.detach() for layer in batch.given.values],
        )
        noise, mask = batch.draws.noise, batch.mask[:, None]
        with torch.no_grad():
            previous = practice_continuations(batch, self.config)
            wanted = self._integrate(given, noise, mask, previous)
        found = student.integrate(given, noise, mask, previous, self.checkpointing)
        return flow.chunk_distance(found, wanted, batch.mask)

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
        """Turn noise into actions, by x += v(x, i / n) / n for n = `config.sampling_steps` steps.

        Nothing here waits for the device.

        Args:
            keys: The KV cache's keys, as for `loss`.
            values: Its values.
            noise: [B, steps, action_width], standard normal. By default it is drawn here.
            mask: Bool [B, steps, action_width]. Pass the horizon and the mask that the robot was trained with,
                because padding takes part in attention unless it is masked.
            context_mask: [B, S], true on the cached tokens to read.
            previous: From `continuation`, for real-time chunking.

        Returns:
            Normalised FP32 actions [B, steps, action_width], with 0 in the masked entries.
        """
        if noise is None:
            full = (len(keys[0]), self.config.max_steps, self.config.action_width)
            noise = torch.randn(full if mask is None else mask.shape, device=self.embed.weight.device)
        check_chunk("noise", noise, mask, self.config)
        check_context(keys, values, context_mask, len(noise), self.config)
        check_previous(previous, noise)
        given = Conditioning(keys, values, context_mask, None if mask is None else mask.any(dim=2))
        # The networks take several draws for each example, and here there is one.
        mask = None if mask is None else mask[:, None]
        if previous is not None:
            previous = Continuation(previous.actions[:, None], previous.weights[:, None]).within(mask)
        integrate = self._integrate if self.student is None else self.student.integrate
        with self._own_precision():
            return integrate(given, noise[:, None], mask, previous)[:, 0]

    def _integrate(
        self, given: Conditioning, noise: Tensor, mask: Tensor | None, previous: Continuation | None
    ) -> Tensor:
        tables = self._euler_tables() if self.schedule is None else self.schedule.float()
        return flow.euler(self.condition(given, noise), tables, noise, mask, previous, self.config)

    def _own_precision(self) -> torch.autocast:
        device = self.embed.weight.device.type
        return torch.autocast("cpu" if device == "meta" else device, enabled=False)

    def _euler_tables(self) -> Tensor:
        steps = self.config.euler_steps
        return self.modulation(torch.arange(steps, device=self.embed.weight.device) / steps)

    @torch.no_grad()
    def for_inference(self) -> Self:
        """Trade training and saving for speed and memory, in place.

        The modulations of the Euler steps replace the weights that made them (a third of the model), a student
        replaces the flow network, and on a CPU the remaining matrices are packed.
        """
        if self.schedule is None:
            with self._own_precision():
                self.schedule = self._euler_tables() if self.student is None else self.student.modulation()
            del self.modulation
            if self.student is not None:
                for name in ("context", "embed", "blocks", "output"):
                    setattr(self, name, getattr(self.student, name))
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
        self._compile_options = args, kwargs
        self._compile_blocks(self)
        if self.student is not None:
            self._compile_blocks(self.student)

    def _compile_blocks(self, network: FlowNetwork) -> None:
        if self._compile_options is not None:
            args, kwargs = self._compile_options
            for module in (network.context, *network.blocks):
                module.compile(*args, **kwargs)

    def save_pretrained(self, folder: Source) -> None:
        """Write `config.json` and `model.safetensors` into `folder`, which must hold no other model."""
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
        """Load the expert alone from a MolmoAct2 checkpoint, in FP32 on the CPU.

        Args:
            source: A folder or a hub id, in the hub's or LeRobot's key layout.
            **overrides: Fields of the config, such as `layer_map`, `draws` or `euler_steps`.
        """
        saved = molmoact2.Checkpoint(source)
        config = saved.config(overrides)
        expert = cls._unfilled(config.model_copy(update={"distilled_steps": None}))
        saved.read_into(expert.state_dict(), config)
        if config.distilled_steps is not None:
            expert.add_student(config.distilled_steps)
        return expert

    @classmethod
    def _unfilled(cls, config: ExpertConfig) -> Self:
        with torch.device("meta"):
            expert = cls(config)
        return expert.to_empty(device="cpu").eval()
