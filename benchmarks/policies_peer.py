"""LeRobot's side of `policies.py`, run by the Python that has LeRobot: a request and a reply per line."""

import base64
import gc
import json
import math
import os
import runpy
import sys
import time
from functools import cached_property
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, on the clock.
from diffusers import DDIMScheduler  # noqa: F401  Likewise.
from huggingface_hub import hf_hub_download
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy, SpatialSoftmax
from lerobot.policies.diffusion.processor_diffusion import make_diffusion_pre_post_processors
from lerobot.utils.constants import ACTION, IMAGENET_STATS, OBS_STATE
from policies_candidates import Settings
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

RESNET = "timm/resnet18.a1_in1k"
STEM = 4
"""The ResNet's modules before its first stage."""
RECOLOR = v2.Compose([v2.ColorJitter(0.2, 0.2, 0.2, 0.05), v2.RandomGrayscale(0.3)])
COLOR_CHANGES = 256
WARMUP = 0.03


class FeatureMap(nn.Module):
    """Stands where ACT's ResNet was."""

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"feature_map": features}


class Model(nn.Module):
    """LeRobot's policy and processors, with the policy's ResNet moved in front of it.

    The arithmetic is the same, but all cameras go through the ResNet at once, and its frozen part can be cached.

    Args:
        settings: What to build.
        spec: The number of `cameras`, the images' `size`, and the `statistics` of the state and the actions.
        resnet: Pretrained weights, under torchvision's names.
        device: Where it runs.
    """

    def __init__(self, settings: Settings, spec: dict, resnet: dict[str, Tensor], device: str) -> None:
        super().__init__()
        self.settings, self.size = settings, tuple(spec["size"])
        self.cameras = [f"observation.images.{index}" for index in range(spec["cameras"])]
        statistics = {
            key: {name: torch.tensor(values) for name, values in own.items()}
            for key, own in (spec["statistics"] | dict.fromkeys(self.cameras, IMAGENET_STATS)).items()
        }
        inputs = dict.fromkeys(self.cameras, PolicyFeature(FeatureType.VISUAL, (3, *self.size)))
        inputs[OBS_STATE] = PolicyFeature(FeatureType.STATE, tuple(statistics[OBS_STATE]["mean"].shape))
        common = {
            "input_features": inputs,
            "output_features": {ACTION: PolicyFeature(FeatureType.ACTION, statistics[ACTION]["mean"].shape)},
            "n_obs_steps": 1,
            "n_action_steps": settings.chunk,
            "pretrained_backbone_weights": None,
            "device": device,
        }
        if settings.policy == "act":
            layers = self._build_act(common)
            self.before, self.after = make_act_pre_post_processors(self.policy.config, statistics)
        else:
            layers = self._build_diffusion(common)
            self.before, self.after = make_diffusion_pre_post_processors(self.policy.config, statistics)

        names = "conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"
        nn.ModuleDict(zip(names, layers, strict=True)).load_state_dict(resnet)
        cut = STEM + settings.frozen if settings.frozen else 0
        self.frozen = _with_norms_folded(nn.Sequential(*layers[:cut])).requires_grad_(False)
        self.vision = nn.Sequential(*layers[cut : STEM + settings.stages])
        for part in (self.frozen, self.vision):
            part.to(memory_format=torch.channels_last)
        self.to(device)

    @property
    def _feature_shape(self) -> tuple[int, ...]:
        stages = self.settings.stages
        return 32 * 2**stages, *(math.ceil(side / 2 ** (stages + 1)) for side in self.size)

    def _build_act(self, common: dict[str, Any]) -> list[nn.Module]:
        settings = self.settings
        config = ACTConfig(
            **common,
            chunk_size=settings.chunk,
            dim_model=settings.width,
            dim_feedforward=4 * settings.width,
            n_heads=4,
            n_encoder_layers=2,
            n_decoder_layers=settings.decoder_layers,
            use_vae=settings.vae,
            n_vae_encoder_layers=1,
            dropout=settings.dropout,
        )
        self.policy = ACTPolicy(config)
        act = self.policy.model
        layers, act.backbone = list(act.backbone.children()), FeatureMap()
        act.encoder_img_feat_input_proj = nn.Conv2d(self._feature_shape[0], settings.width, 1)
        return layers

    def _build_diffusion(self, common: dict[str, Any]) -> list[nn.Module]:
        settings = self.settings
        config = DiffusionConfig(
            **common,
            horizon=settings.chunk,
            down_dims=(settings.width, 2 * settings.width),
            kernel_size=3,
            diffusion_step_embed_dim=64,
            noise_scheduler_type="DDIM",
            prediction_type=settings.prediction,
            use_group_norm=False,  # It would throw away the pretrained batch norms.
            do_mask_loss_for_padding=True,
        )
        self.policy = DiffusionPolicy(config)
        encoders = self.policy.diffusion.rgb_encoder
        layers = list(encoders[0].backbone)
        for encoder in encoders:
            encoder.backbone = nn.Identity()
            encoder.pool = SpatialSoftmax(self._feature_shape, config.spatial_softmax_num_keypoints)
        self.policy.diffusion.unet.register_forward_pre_hook(_share_condition, with_kwargs=True)
        return layers

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Takes bytes `[images, height, width, 3]` as far as the frozen stages go."""
        pixels = images.permute(0, 3, 1, 2) / 255
        if pixels.shape[2:] != self.size:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear")
        if self.training and self.settings.augment:
            pixels = _augmented(pixels)
        pixels = self.before({self.cameras[0]: pixels})[self.cameras[0]]
        return self.frozen(pixels.contiguous(memory_format=torch.channels_last))

    def inputs(self, encoded: Tensor, state: Tensor) -> dict[str, Tensor]:
        """Makes the policy's batch of encoded images, sample by sample, and of normalised states."""
        features = self.vision(encoded)
        if self.training and self.settings.patch_dropout:
            features = features * (torch.rand_like(features[:, :1]) >= self.settings.patch_dropout)
        views = features.unflatten(0, (len(state), -1)).unbind(1)
        batch = dict(zip(self.cameras, views, strict=True))
        return batch | {OBS_STATE: state if self.settings.policy == "act" else state[:, None]}


def _with_norms_folded(layers: nn.Module) -> nn.Module:
    """Merges each batch norm into the convolution before it, which is faster and keeps its statistics fixed."""
    for parent in list(layers.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if hasattr(norm, "running_var"):
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
    return layers


def _share_condition(unet: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Gives each of a sample's noise draws that sample's observation."""
    condition = kwargs["global_cond"]
    return args, {"global_cond": condition.repeat(len(args[0]) // len(condition), 1)}


def _augmented(pixels: Tensor) -> Tensor:
    count, _, height, width = pixels.shape
    margin = max(height, width) // 32
    padded = functional.pad(pixels, [margin] * 4, mode="replicate")
    corners = torch.randint(2 * margin + 1, (count, 2)).tolist()
    shifted = [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
    gains = torch.empty(count, 3, 1, 1, device=pixels.device).uniform_(0.7, 1.3)
    return (torch.stack(shifted) * gains).clamp_(0, 1)


class Frames:
    """The decoded frames, `[frames, cameras, height, width, 3]`. Each is prepared when it is first drawn."""

    def __init__(self, model: Model, images: Tensor) -> None:
        self._model, self._images = model, images
        self._seen: set[int] = set()
        self._features: dict[int, Tensor] = {}

    def encoded(self, rows: Tensor) -> Tensor:
        settings = self._model.settings
        if new := sorted(set(rows.tolist()) - self._seen):
            self._prepare(new)
        if not settings.frozen:
            return self._model.encode(self._images[rows].flatten(0, 1))
        features = torch.cat([self._features[row] for row in rows.tolist()])
        if not settings.color_noise:
            return features
        changes = self._color_changes[torch.randint(len(self._color_changes), (len(features),))]
        gains = features.new_empty(len(features), 1, 1, 1).uniform_(-1, 1)
        return features.addcmul(changes, gains, value=settings.color_noise)

    @cached_property
    def _color_changes(self) -> Tensor:
        views = self._images.flatten(0, 1)
        views = views[torch.randperm(len(views))[:COLOR_CHANGES]]
        turn = v2.ColorJitter(saturation=(0.3, 2), hue=0.5)
        turned = torch.stack([turn(view.movedim(-1, 0)).movedim(0, -1) for view in views])
        return self._model.encode(turned) - self._model.encode(views)

    def _prepare(self, new: list[int]) -> None:
        self._seen.update(new)
        if self._model.settings.recolor:
            for row in new:
                self._images[row] = RECOLOR(self._images[row].movedim(-1, 1)).movedim(1, -1)
        if self._model.settings.frozen:
            features = self._model.encode(self._images[new].flatten(0, 1))
            self._features.update(zip(new, features.split(self._images.shape[1]), strict=True))


def _statistics(values: Tensor) -> dict[str, list[float]]:
    # A constant channel would be divided by zero.
    spread, high = values.std(0).clamp(min=1e-4), values.amax(0).maximum(values.amin(0) + 1e-4)
    named = {"mean": values.mean(0), "std": spread, "min": values.amin(0), "max": high}
    return {name: row.tolist() for name, row in named.items()}


def _optimizers(model: Model, muon_file: str, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    settings, muon = model.settings, runpy.run_path(muon_file)
    weights = list(model.policy.parameters())
    suited = muon["hidden_matrices"](model.policy) | {weight for weight in weights if weight.ndim == 3}
    matrices = suited if settings.muon else set()
    groups = [
        {"params": [weight for weight in weights if weight not in matrices], "lr": settings.rate},
        {"params": list(model.vision.parameters()), "lr": settings.backbone_rate},
    ]
    optimizers = [
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=settings.weight_decay, fused=True)
    ]
    if matrices:
        group = {"params": [weight for weight in weights if weight in matrices], "lr": settings.rate}
        optimizers.append(muon["Muon"]([group | {"weight_decay": settings.weight_decay}], 0.9, dtype))
    return optimizers


def _rate_factor(progress: float) -> float:
    """A warm-up and a cosine decay, over the share of the time that has been spent."""
    return min(1, 0.01 + progress / WARMUP) * (1 + math.cos(math.pi * progress)) / 2


class Peer:
    """Its public methods are the requests."""

    def __init__(self, settings: dict, folder: str, device: str, bf16: bool) -> None:
        self._settings, self._folder, self._device = Settings(**settings), Path(folder), device
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self._autocast = torch.autocast(device, torch.bfloat16, enabled=bf16)
        self._clock = time.process_time if device == "cpu" else time.perf_counter
        weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
        self._resnet = {name: weight for name, weight in weights.items() if not name.startswith("fc.")}

    def train(self, arrays: str, size: list[int], seconds: float, seed: int, muon_file: str) -> dict:
        """Trains until `seconds` are spent, and saves the model."""
        data = {name: tensor.to(self._device) for name, tensor in load_file(arrays).items()}
        start, settings, parent = self._clock(), self._settings, os.getppid()
        torch.manual_seed(seed)
        statistics = {
            OBS_STATE: _statistics(data["state"]),
            ACTION: _statistics(data["actions"][~data["is_pad"]]),
        }
        spec = {"cameras": data["images"].shape[1], "size": size, "statistics": statistics}
        model = Model(settings, spec, self._resnet, self._device).train()
        frames = Frames(model, data["images"])
        normalised = model.before({OBS_STATE: data["state"], ACTION: data["actions"]})
        optimizers = _optimizers(model, muon_file, self._dtype)
        rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        averages = [weight.detach().clone() for weight in weights] if settings.average else []
        draws = settings.draws if settings.policy == "diffusion" else 1

        losses, order, first = [], torch.empty(0, dtype=torch.long), self._clock()
        while (now := self._clock()) < start + seconds:
            if os.getppid() != parent:
                sys.exit("The benchmark has ended.")
            for group, rate in rates:
                group["lr"] = rate * _rate_factor((now - first) / (start + seconds - first))
            if len(order) < settings.batch:
                order = torch.cat([order, torch.randperm(len(data["state"]))])
            rows, order = order[: settings.batch], order[settings.batch :]
            with self._autocast:
                batch = model.inputs(frames.encoded(rows), normalised[OBS_STATE][rows])
                drawn = rows.repeat(draws)
                targets = {ACTION: normalised[ACTION][drawn], "action_is_pad": data["is_pad"][drawn]}
                loss, _ = model.policy(batch | targets)
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            for average, weight in zip(averages, weights, strict=False):
                average.lerp_(weight.detach(), len(losses) ** -0.75)
        for average, weight in zip(averages, weights, strict=False):
            weight.detach().copy_(average)
        spent = self._clock() - start
        if not losses:
            sys.exit("The time was spent before the first step: give more --seconds.")

        stored = {name: weight.contiguous() for name, weight in model.state_dict().items()}
        save_file(stored, self._folder / "model.safetensors")
        (self._folder / "spec.json").write_text(json.dumps(spec))
        span = max(1, len(losses) // 20)
        return {
            "seconds": spent,
            "steps": len(losses),
            "first_loss": fmean(losses[:span]),
            "last_loss": fmean(losses[-span:]),
            "versions": {name: version(name) for name in ("lerobot", "torch")},
        }

    def load(self, denoising_steps: int) -> None:
        spec = json.loads((self._folder / "spec.json").read_text())
        self._model = Model(self._settings, spec, self._resnet, self._device).eval()
        self._model.load_state_dict(load_file(self._folder / "model.safetensors"))
        if self._settings.policy == "diffusion":
            self._model.policy.diffusion.num_inference_steps = denoising_steps

    def reset(self) -> None:
        torch.manual_seed(0)
        self._model.policy.reset()

    @torch.inference_mode()
    def infer(self, images: str, shape: list[int], state: list[float]) -> dict:
        model, start = self._model, time.process_time()
        pixels = torch.tensor(np.frombuffer(base64.b64decode(images), np.uint8).reshape(shape))
        normalised = model.before({OBS_STATE: torch.tensor([state])})[OBS_STATE]
        with self._autocast:
            chunk = model.policy.predict_action_chunk(model.inputs(model.encode(pixels), normalised))
        return {"actions": model.after(chunk.float())[0].tolist(), "seconds": time.process_time() - start}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    peer = Peer(**json.loads(sys.argv[1]))
    gc.freeze()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(**arguments)), file=replies, flush=True)
    gc.unfreeze()  # Extension modules would report their objects as leaks.


if __name__ == "__main__":
    main()
