"""The frozen DINO encoder that turns an observed frame into the features to imagine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from safetensors import SafetensorError
from torch import Tensor, nn

from future_imagination import storage
from future_imagination.errors import InputError
from future_imagination.images import resize
from future_imagination.storage import Source

_FORMAT = "dino-target"
_PAPER_MODEL = "facebook/dinov3-vith16plus-pretrain-lvd1689m"
# That model's config is gated along with its weights, and planning a run should need no account.
_PAPER_PATCH_SIZE, _PAPER_WIDTH = 16, 1280
_MODEL_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TargetShape(NamedTuple):
    """The size of one image's feature map."""

    patches: int
    feature_width: int


class TargetConfig(BaseModel):
    """Which DINO gives the features to imagine, and at what image size."""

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
    """A frozen DINO that turns images into final-layer patch features.

    As an attribute of your model it follows `.to()`, but it stays in eval mode and out of that model's
    `parameters()` and `state_dict()`. Its weights are those of `self.model`.

    Example:
        >>> target = DinoTarget(TargetConfig(model="facebook/dinov2-small", image_size=196))
        >>> target(batch["observation.images.top"]).shape
        torch.Size([8, 196, 384])
    """

    def __init__(self, config: TargetConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TargetConfig()
        architecture = _architecture(config)
        self.patches, self.feature_width = _shape(
            config.image_size, architecture.patch_size, architecture.hidden_size
        )
        model = _pretrained(config.model) if config.random_init is None else _random(architecture)
        # In a tuple, torch does not register it as a submodule. In training mode DINOv3 jitters its positions.
        self._unregistered = (model.requires_grad_(False).eval(),)
        self.register_load_state_dict_pre_hook(_load_registered_weights)
        self.eval()

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._unregistered[0]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A parent's `.to()` reaches its children only through here. Just the device and the dtype are followed:
        # the parent's checkpoint could not refill weights that its `to_empty()` had wiped.
        moved = fn(next(self.model.parameters()).new_empty(0))
        self.model.to(moved.device, moved.dtype)
        return self

    @torch.no_grad()
    def forward(self, images: Tensor | Sequence[Tensor]) -> Tensor:
        """Encode images. Each is resized straight to a square with no crop, so every part of the scene has a patch.

        Args:
            images: RGB [B, 3, H, W], or a list of [3, H, W] of any sizes, on any device. Either uint8, or floats
                from 0 to 1 as LeRobot's datasets give them.

        Returns:
            FP32 [B, patches, feature_width], on the target's device.
        """
        weight = next(self.model.parameters())
        if len(images) == 0:
            return weight.new_zeros(0, self.patches, self.feature_width, dtype=torch.float32)
        pixels = resize(images, self.config.image_size, weight.device)
        # Made on the device, they would make the host wait for it.
        constants = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], dtype=pixels.dtype, device="cpu")
        mean, std = constants.to(pixels.device, non_blocking=True)[..., None, None]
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


def _load_registered_weights(target: DinoTarget, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Take the DINO's weights out of a parent's checkpoint, which held them up to version 0.2."""
    start = prefix + "model."
    if names := [name for name in state_dict if name.startswith(start)]:
        target.model.load_state_dict({name.removeprefix(start): state_dict.pop(name) for name in names})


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
            fields, _ = PreTrainedConfig.get_config_dict(_cache_first(config.model, "config.json"))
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
            _cache_first(name, "config.json", "model.safetensors"),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise InputError(f"{name} lacks the weight {min(report['missing_keys'])}: copy or download it again")
    return model


def _cache_first(name: str, *files: str) -> str:
    """The folder in the hub's cache that holds these files of a model, or else its name.

    Given a hub id, transformers asks the hub even with `local_files_only`, and offline it retries for half a minute.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if not Path(name).exists():
        with suppress(HFValidationError):
            paths = [try_to_load_from_cache(name, file) for file in files]
            if all(isinstance(path, str) for path in paths):
                return str(Path(str(paths[0])).parent)
    return name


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
