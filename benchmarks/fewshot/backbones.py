"""A pretrained ViT from timm or transformers, as a network from normalised images to features."""

import copy
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from benchmarks.folders import DataError
from benchmarks.tuning import TUNINGS
from hintaug_transforms import frozen_reference


class Backbone:
    """A pretrained network on `device`, with the state that all runs share."""

    def __init__(self, name: str, size: int, precision: str, device: torch.device) -> None:
        network, self.width, self.normalization = load_network(name, size)
        self.device, self.uses_bf16 = device, precision == "bf16"
        self._network = network.requires_grad_(False).eval().to(device)
        self.reference = self._apply_precision(frozen_reference(self._network), is_frozen=True)
        self._mean, self._std = (
            torch.tensor(self.normalization[key], device=device)[:, None, None] for key in ("mean", "std")
        )

    def create_model(self, tuning: str, num_classes: int) -> nn.Module:
        network = self._apply_precision(copy.deepcopy(self._network), is_frozen=tuning != "full")
        return TUNINGS[tuning](Classifier(network, self.width, num_classes)).to(self.device)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalise uint8 `images`, which must be on `device`."""
        return (images / 255 - self._mean) / self._std

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def _apply_precision(self, network: nn.Module, is_frozen: bool) -> nn.Module:
        for module in network.modules() if self.uses_bf16 else ():
            if is_frozen and isinstance(module, nn.Linear):
                module.bfloat16()  # otherwise autocast casts the weights in every step
            if self.device.type == "cpu" and hasattr(module, "fused_attn"):
                vars(module)["fused_attn"] = False  # on a CPU, the fused bf16 backward doubles the step time
        return network


class Classifier(nn.Sequential):
    def __init__(self, network: nn.Module, width: int, num_classes: int) -> None:
        super().__init__()
        self.network, self.head = network, nn.Linear(width, num_classes)
        # A short schedule does not remove the noise of a random initialisation.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)


class _TransformersFeatures(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)
        # This pooler is untrained in ViT and DeiT checkpoints.
        if hasattr(getattr(self.model, "pooler", None), "dense"):
            self.model.pooler = None

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, interpolate_pos_encoding=True)
        return output.get("pooler_output", output.last_hidden_state[:, 0])


def load_network(name: str, size: int) -> tuple[nn.Module, int, dict[str, tuple[float, ...]]]:
    """Return the network, its feature width, and its mean and std.

    A directory, or a name with a slash, is a transformers checkpoint unless it has one of timm's prefixes.
    """
    name = name.removeprefix("timm/")
    try:
        if ("/" in name and not name.startswith(("hf-hub:", "local-dir:"))) or Path(name).is_dir():
            from transformers import AutoImageProcessor, AutoModel

            network: Any = _TransformersFeatures(AutoModel.from_pretrained(name, dtype=torch.float32))
            processor = AutoImageProcessor.from_pretrained(name)
            width, mean, std = network.model.config.hidden_size, processor.image_mean, processor.image_std
        else:
            network = timm.create_model(name, pretrained=True, img_size=size, num_classes=0)
            width, mean, std = network.num_features, network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    except (OSError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"Cannot load --model {name} as a pretrained ViT for --size {size}: {error}") from error
    return network, width, {"mean": tuple(mean), "std": tuple(std)}
