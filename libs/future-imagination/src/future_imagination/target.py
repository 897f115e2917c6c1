"""The frozen DINO encoder that turns an observed frame into the features to imagine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from future_imagination import storage
from future_imagination.errors import InputError
from future_imagination.storage import Source

_FORMAT = "dino-target"
_PAPER_MODEL = "facebook/dinov3-vith16plus-pretrain-lvd1689m"
# That model's config is gated along with its weights, and planning a run should need no account.
_PAPER_PATCH_SIZE, _PAPER_WIDTH = 16, 1280
_MODEL_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Frames are resized a few at a time: as floats, a whole batch of large ones would dwarf the features.
_VALUES_PER_RESIZE = 1 << 22


class TargetShape(NamedTuple):
    patches: int
    feature_width: int


class TargetConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = _PAPER_MODEL
    """A DINOv2 or DINOv3 ViT: a hub id, or a folder in transformers' format."""
    image_size: PositiveInt = 224
    random_init: dict[str, Any] | None = None
    """A transformers config with its `model_type`, to build with fixed random weights in place of `model`."""

    def shape(self) -> TargetShape:
        """The size of the feature map. It fetches at most the model's config, and nothing for the default."""
        if self.random_init is None and self.model == _PAPER_MODEL:
            return _shape(self.image_size, _PAPER_PATCH_SIZE, _PAPER_WIDTH)
        architecture = _architecture(self)
        return _shape(self.image_size, architecture.patch_size, architecture.hidden_size)


class _Saved(BaseModel):
    target: TargetConfig
    architecture: dict[str, Any]


class DinoTarget(nn.Module):
    """Frames -> final-layer patch features. Frozen, and in eval mode whatever its parent module is in."""

    def __init__(self, config: TargetConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TargetConfig()
        architecture = _architecture(config)
        self.patches, self.feature_width = _shape(
            config.image_size, architecture.patch_size, architecture.hidden_size
        )
        self.model = _pretrained(config.model) if config.random_init is None else _random(architecture)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        # In training mode DINOv3 jitters its positions, which would make the target random.
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor | Sequence[Tensor]) -> Tensor:
        """uint8 RGB [B, 3, H, W], or a list of [3, H, W] of any sizes -> FP32 [B, patches, feature_width].

        Frames are resized straight to a square with no crop, so every part of the scene has a patch.
        """
        weight = next(self.model.parameters())
        if len(images) == 0:
            return weight.new_zeros(0, self.patches, self.feature_width, dtype=torch.float32)
        size = (self.config.image_size, self.config.image_size)
        resized = [
            F.interpolate(frames.to(weight.device).float(), size, mode="bilinear", antialias=True)
            for frames in _batches(images)
        ]
        pixels = torch.cat(resized) / 255
        mean, std = pixels.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
        # Under a caller's autocast, cached and fresh targets would differ.
        with torch.autocast(weight.device.type, enabled=False):
            tokens = self.model(pixel_values=((pixels - mean) / std).to(weight.dtype)).last_hidden_state
        # The class token and any registers come first.
        return tokens[:, -self.patches :].float().contiguous()

    def save_pretrained(self, folder: Source) -> None:
        """Save the architecture with the weights, so that loading needs no hub and no account."""
        fields = self.model.config.to_diff_dict()
        known = {key: fields[key] for key in _known_keys(fields["model_type"]) if key in fields}
        storage.save(folder, _FORMAT, _Saved(target=self.config, architecture=known), self.model)

    @classmethod
    def from_pretrained(cls, source: Source) -> Self:
        """Load what `save_pretrained` wrote. A published DINO is named by `TargetConfig.model` instead."""
        from transformers.initialization import no_init_weights

        saved = storage.load_config(source, _FORMAT, _Saved)
        with no_init_weights():
            target = cls(saved.target.model_copy(update={"random_init": saved.architecture}))
        storage.load_weights(source, target.model)
        target.config = saved.target
        return target


def _batches(images: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    for frame in images[:1] if isinstance(images, Tensor) else images:
        if not isinstance(frame, Tensor):
            raise ValueError(
                f"images must be uint8 RGB tensors, not {type(frame).__name__}: "
                "convert each with torch.tensor(numpy.array(frame)).permute(2, 0, 1)"
            )
        if frame.dtype != torch.uint8 or frame.ndim != 3 or len(frame) != 3 or frame.numel() == 0:
            raise ValueError(
                "images must be uint8 RGB, [batch, 3, height, width] or a list of [3, height, width], not "
                f"frames of {frame.dtype} {list(frame.shape)}: pass raw frames with the channels first"
            )
    if isinstance(images, Tensor):
        return images.split(1 + _VALUES_PER_RESIZE // images[0].numel())
    return [frame[None] for frame in images]


def _shape(image_size: int, patch_size: int, width: int) -> TargetShape:
    if image_size % patch_size:
        raise InputError(
            f"image_size {image_size} would leave the frame's edge out of the {patch_size}-pixel patches: "
            f"use a multiple of {patch_size}"
        )
    return TargetShape((image_size // patch_size) ** 2, width)


def _known_keys(model_type: str) -> list[str]:
    from transformers import AutoConfig

    return list(AutoConfig.for_model(model_type).to_dict())


def _architecture(config: TargetConfig) -> Any:
    # transformers takes seconds to import, and the head and the loss do not need it.
    from transformers import AutoConfig, PreTrainedConfig

    fields = config.random_init
    if fields is None:
        with _one_line_errors(config.model):
            fields, _ = PreTrainedConfig.get_config_dict(config.model)
    if fields.get("model_type") not in _MODEL_TYPES:
        raise InputError(
            f"{config.model if config.random_init is None else 'random_init'} has model_type "
            f"{fields.get('model_type')}: use one of {', '.join(_MODEL_TYPES)}"
        )
    if config.random_init and (unknown := set(fields) - set(_known_keys(fields["model_type"]))):
        raise InputError(f"{fields['model_type']} has no setting {min(unknown)}: take it out of random_init")
    return AutoConfig.for_model(**fields)


def _pretrained(name: str) -> Any:
    from transformers import AutoModel

    with _one_line_errors(name):
        model, report = AutoModel.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{name} lacks the weight {min(report['missing_keys'])}: copy or download it again")
    return model


def _random(architecture: Any) -> Any:
    from transformers import AutoModel

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return AutoModel.from_config(architecture, dtype=torch.float32)


@contextmanager
def _one_line_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if Path(name).is_dir():
            raise OSError(
                f"cannot load {name}: it needs a whole config.json and model.safetensors"
            ) from error
        raise OSError(
            f"cannot fetch {name}: check the name and the network; if it is gated, as DINOv3 is, accept its "
            "terms on its hub page and run `hf auth login`, or use the open facebook/dinov2-small"
        ) from error
