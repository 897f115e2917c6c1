"""The stock path of `latency.py`: transformers' processor and model, without logits, then LeRobot's expert."""

import copy
import inspect
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from expert import peer_model
from torch import Tensor
from transformers import AutoProcessor, DynamicCache
from transformers.video_utils import VideoMetadata

from thinkworld_episodes import Embodiment, Observation
from thinkworld_policy import ThinkWorld


class Collector(DynamicCache):
    """Gathers keys and values in the order of the layers, so that all layers can share one compilation."""

    def __init__(self) -> None:
        super().__init__()
        self.states: list[tuple[Tensor, Tensor]] = []

    @torch.compiler.disable
    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.states.append((keys.transpose(1, 2).flatten(2), values.transpose(1, 2).flatten(2)))
        return keys, values


class Stock:
    """It runs in inference mode, resizes images on the model's device, and on a GPU replays the expert as a graph."""

    def __init__(self, model: ThinkWorld, folder: Path, peer: ModuleType, dtype: torch.dtype) -> None:
        self.model, self.peer = model, peer
        self.processor = AutoProcessor.from_pretrained(folder)
        vocabulary, tokenizer = model.processor.vocabulary, self.processor.tokenizer
        added = [vocabulary.tokenizer.id_to_token(i) for i in range(len(tokenizer), len(vocabulary))]
        tokenizer.add_tokens(added, special_tokens=True)
        self.vlm, expert = model.backbone.vlm.model, model.expert
        if dtype != torch.float32:
            self.vlm, expert = copy.deepcopy(self.vlm), copy.deepcopy(expert).to(dtype)
            for weight in self.vlm.parameters():  # Not the buffers: from_pretrained keeps RoPE's in FP32.
                weight.data = weight.data.to(dtype)
        self.expert = peer_model(peer, expert)
        renamed = "cache" in inspect.signature(self.vlm.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        self._forget_graph()

    def compile(self) -> None:
        """Compiles the layers of the tower, the decoder and the expert, as `Policy` does on a GPU."""
        for layer in self.vlm.language_model.layers:
            layer.self_attn.layer_idx = (
                0  # `Collector` does not read it, and each value would be compiled anew.
            )
        layers = [*self.vlm.visual.blocks, *self.vlm.language_model.layers, *self.expert.action_expert.blocks]
        for layer in layers:
            layer.compile(dynamic=False)
        self._forget_graph()

    def _forget_graph(self) -> None:
        if self.model.device.type == "cuda":
            self.expert.action_cuda_graph_manager = self.peer.ActionCudaGraphManager(self.expert)

    def text(self, observation: Observation, embodiment: Embodiment) -> str:
        """The words and state tokens of our prompt, so that both sides read the same."""
        processor = self.model.processor
        ids = processor.prompt(observation, embodiment).ids.tolist()
        whole = processor.vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
        return whole.rpartition("<|vision_end|>")[2].partition("<|im_end|>")[0]

    @torch.inference_mode()
    def __call__(self, observation: Observation, text: str, noise: np.ndarray, steps: int) -> np.ndarray:
        """Gives normalised actions `[30, channels]` after `steps` Euler steps."""
        device, channels = self.model.device, len(observation.state)
        inputs, cache = self._inputs(observation, text), Collector()
        self.vlm(**inputs, **{self._cache_argument: cache}, use_cache=True)
        actions = self.expert.generate_actions_from_inputs(
            input_ids=None,
            encoder_kv_states=[
                cache.states[i] for i in self.model.expert.config.layers_read(len(cache.states))
            ],
            # A lone prompt has no padding, and without a mask the expert gets a faster attention kernel.
            encoder_attention_mask=None,
            action_dim_is_pad=torch.arange(noise.shape[1], device=device)[None] >= channels,
            noise=torch.from_numpy(noise)[None].to(device),
            num_steps=steps,
        )
        return actions[0, :, :channels].float().cpu().numpy().clip(-1, 1)

    def _inputs(self, observation: Observation, text: str) -> dict[str, Tensor]:
        device, sizes, frames = self.model.device, self.model.manifest.prompt, len(observation.history)
        content = [*({"type": "image"} for _ in observation.images), {"type": "text", "text": text}]
        video = {}
        if frames:
            content.insert(0, {"type": "video"})
            area = {"shortest_edge": sizes.min_pixels * frames, "longest_edge": sizes.history_pixels * frames}
            video["videos"] = [torch.stack([_upload(frame, device) for frame in observation.history])]
            video["videos_kwargs"] = {
                "size": area,
                "do_sample_frames": False,
                "video_metadata": [VideoMetadata(frames, fps=2, frames_indices=list(range(frames)))],
            }
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return self.processor(
            # transformers 5.17, unlike the versions before and after it, would leave this wrapper around the video.
            text=chat.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>"),
            images=[_upload(image, device) for image in observation.images.values()],
            images_kwargs={"size": {"shortest_edge": sizes.min_pixels, "longest_edge": sizes.image_pixels}},
            return_tensors="pt",
            **video,
        ).to(device)


def _upload(image: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(image).to(device).permute(2, 0, 1)
