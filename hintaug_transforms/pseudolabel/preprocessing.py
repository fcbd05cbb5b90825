"""Converts a PIL image to the reference's input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn

Preprocess = Callable[[Any], Tensor]

_PASS_PREPROCESS = "Pass preprocess=, a function that converts a PIL image to the reference's input tensor."


@dataclass(frozen=True)
class Preprocessing:
    """`convert` runs on each image in the loader. With `mean` and `std`, it gives uint8, which is cheaper to move."""

    convert: Callable[[Any], Any]
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def create_normalizer(self, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """A function that moves a batch to `device` without synchronising, and completes its preprocessing there."""
        if self.mean is None:
            return lambda batch: batch.to(device, non_blocking=True).to(dtype)
        mean, std = 255 * torch.tensor([self.mean, self.std], dtype=torch.float32, device=device)[..., None, None]
        return lambda batch: (batch.to(device, non_blocking=True) - mean).div_(std).to(dtype)


def get_image_mode(modules: list[nn.Module]) -> str:
    """The PIL mode with as many channels as the first convolution takes. The default is RGB."""
    channel_count = next((module.in_channels for module in modules if isinstance(module, nn.Conv2d)), 3)
    return {1: "L", 4: "RGBA"}.get(channel_count, "RGB")


def find_preprocessing(modules: list[nn.Module]) -> Preprocessing:
    """The evaluation preprocessing of the first timm or transformers model among `modules`."""
    for module in modules:
        if "mean" in vars(module).get("pretrained_cfg", {}):
            return _create_timm_preprocessing(module)
        if checkpoint := vars(module).get("name_or_path"):
            from transformers import AutoImageProcessor

            try:
                return Preprocessing(partial(_apply_processor, AutoImageProcessor.from_pretrained(checkpoint)))
            except (OSError, ValueError) as error:
                raise ValueError(f"Cannot load an image processor from {checkpoint}. {_PASS_PREPROCESS}") from error
    raise ValueError(f"reference has neither a timm data config nor an image processor. {_PASS_PREPROCESS}")


def _create_timm_preprocessing(model: nn.Module) -> Preprocessing:
    config = resolve_data_config({}, model.pretrained_cfg)
    modules = list(model.modules())
    # The config keeps the size and the channel count of pretraining, even if the model was built for others.
    size = next(filter(None, (vars(module).get("img_size") for module in modules)), config["input_size"][1:])
    config["input_size"] = (config["input_size"][0], *((size, size) if isinstance(size, int) else size))
    mean, std = config["mean"], config["std"]
    if len(mean) != len(get_image_mode(modules)):
        mean, std = (sum(mean) / len(mean),), (sum(std) / len(std),)
    return Preprocessing(create_transform(**config, use_prefetcher=True), tuple(mean), tuple(std))


def _apply_processor(processor: Any, image: Any) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]
