"""Reading the expert out of a MolmoAct2 checkpoint, without its backbone and without running its code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from action_expert import storage
from action_expert.block import BLOCK_MODULATIONS
from action_expert.config import ExpertConfig
from action_expert.errors import InputError
from action_expert.layers import EPS
from action_expert.storage import Source

# Hub exports, then LeRobot's saves. The final dot keeps out the Think variants' `action_expert_depth_gate`.
_PREFIXES = ("model.action_expert.", "model.model.action_expert.")
_INDEX = storage.WEIGHTS + ".index.json"
# Switches that leave no trace in any tensor's shape, at the only values this architecture has.
_FIXED = {"context_layer_norm": True, "qk_norm": True, "qk_norm_eps": EPS, "rope": True, "causal_attn": False}
_TOP_LEVEL = {
    "max_action_dim": "action_width",
    "max_action_horizon": "max_steps",
    "flow_matching_num_steps": "euler_steps",
}
_MODULES = {
    "modulation.time_in": "time_embed.1",
    "modulation.time_out": "time_embed.3",
    "embed": "action_embed",
    "context.keys": "context_k_proj",
    "context.values": "context_v_proj",
    "output": "final_layer.linear",
}
_BLOCK_MODULES = {
    "qkv": "self_attn.qkv",
    "self_out": "self_attn.out_proj",
    "cross_query": "cross_attn.q_proj",
    "cross_out": "cross_attn.out_proj",
    "down": "mlp.down_proj",
}


def as_molmoact2(weights: Mapping[str, Tensor], config: ExpertConfig) -> dict[str, Tensor]:
    """Views of our weights under MolmoAct2's names; it keeps apart some matrices that we hold as one."""
    views = {}
    for name, weight in weights.items():
        module, kind = name.rsplit(".", 1)
        block, _, part = module.rpartition(".")
        if module == "modulation.table":
            owners = [*(f"blocks.{index}" for index in range(config.blocks)), "final_layer"]
            theirs = [f"{owner}.modulation.linear" for owner in owners]
            pieces = weight.split(BLOCK_MODULATIONS * config.width)
        elif part == "gate_up":
            theirs, pieces = [f"{block}.mlp.gate_proj", f"{block}.mlp.up_proj"], weight.chunk(2)
        else:
            theirs, pieces = [_MODULES.get(module) or f"{block}.{_BLOCK_MODULES[part]}"], (weight,)
        views.update({f"{their}.{kind}": piece for their, piece in zip(theirs, pieces, strict=True)})
    return views


class Checkpoint:
    """A MolmoAct2 folder or hub repository. Only the shards that hold the expert are opened or fetched."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.config_path = storage.locate(source, storage.CONFIG)
        shards = _shards(source)
        used = [prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in shards)]
        if not used:
            raise InputError(f"{source} holds no action expert: use a checkpoint such as allenai/MolmoAct2")
        self.prefix = prefix = used[0]
        self.shards = {name.removeprefix(prefix): shards[name] for name in shards if name.startswith(prefix)}

    def config(self, overrides: Mapping[str, Any]) -> ExpertConfig:
        top = storage.read_json(self.config_path)
        if "action_expert_config" not in top and isinstance(top.get("checkpoint_path"), str):
            # LeRobot saves its own settings here, and names the export that describes the architecture.
            top = storage.read_json(storage.locate(top["checkpoint_path"], storage.CONFIG))
        expert = top.get("action_expert_config")
        if not isinstance(expert, dict) or "num_heads" not in expert:
            raise InputError(
                f"{self.config_path} lacks action_expert_config.num_heads, which no tensor reveals: "
                "use the config.json of the MolmoAct2 export"
            )
        for key, value in _FIXED.items():
            if expert.get(key, value) != value:
                raise InputError(
                    f"{self.config_path} sets {key}={expert[key]}: only the released value, {value}, works"
                )
        width, context_width = self._shape("context_k_proj.weight")
        fields = {
            "width": width,
            "context_width": context_width,
            "heads": expert["num_heads"],
            "blocks": expert.get("num_layers"),
            "mlp_width": self._shape("blocks.0.mlp.up_proj.weight")[0],
            "time_features": self._shape("time_embed.1.weight")[1],
            **{ours: top[theirs] for theirs, ours in _TOP_LEVEL.items() if theirs in top},
        }
        return storage.parse_config(fields | dict(overrides), self.config_path)

    def read_into(self, weights: Mapping[str, Tensor], config: ExpertConfig) -> None:
        views = as_molmoact2(weights, config)
        # Training checkpoints carry these two, which the forward pass never reads.
        used = {name for name in self.shards if ".kv_proj." not in name and "state_encoder" not in name}
        storage.check_names(used, set(views), self.source)
        for shard in sorted({self.shards[name] for name in views}):
            targets = {self.prefix + name: view for name, view in views.items() if self.shards[name] == shard}
            storage.read_into(storage.locate(self.source, shard), targets)

    def _shape(self, name: str) -> list[int]:
        if name not in self.shards:
            raise InputError(f"{self.source} lacks {self.prefix}{name}: copy or download it again")
        with storage.open_weights(storage.locate(self.source, self.shards[name])) as file:
            return file.get_slice(self.prefix + name).get_shape()


def _shards(source: Source) -> dict[str, str]:
    """Which file holds each tensor."""
    try:
        index = storage.locate(source, _INDEX)
    except FileNotFoundError:
        return dict.fromkeys(storage.tensor_names(storage.locate(source, storage.WEIGHTS)), storage.WEIGHTS)
    shards = storage.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(shard)).name != shard for shard in shards.values()):
        raise InputError(f"{index} needs a weight_map that names files beside it: download it again")
    return shards
