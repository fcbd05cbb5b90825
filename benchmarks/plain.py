"""Hint-Aug as a careful user would write it from the libraries: the baseline of all speed figures.

It reads attention from a full pass of each model, and then runs FGSM under a mask. Only the block that is read
disables fused attention, nothing loops over images, and no weight gradient is computed.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate


class PlainHintAug:
    """The paper's settings, for square batches normalised to [-1, 1] and models whose patch tokens come last."""

    def __init__(self, reference: nn.Module, model: nn.Module, num_classes: int, patch_size: int = 16) -> None:
        self.reference, self.model, self.patch_size = reference.eval(), model, patch_size
        self.layers = {vit: _find_attention_layer(vit) for vit in (reference, model)}
        self.confusion = torch.zeros(num_classes, num_classes, device=next(model.parameters()).device)

    def __call__(self, batch: Tensor, labels: Tensor) -> Tensor:
        patches, target = self.inspect(batch, labels)
        pixels = batch.clone().requires_grad_()
        self.model.eval()
        loss = cross_entropy(get_logits(self.model(pixels)), target.softmax(dim=1), reduction="sum")
        self.model.train()
        return apply_masked_fgsm(batch, torch.autograd.grad(loss, pixels)[0], patches, self.patch_size)

    @torch.no_grad()
    def inspect(self, batch: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        self.model.eval()
        (reference_scores, _), (tuned_scores, logits) = (
            self._read_scores(self.reference, batch),
            self._read_scores(self.model, batch),
        )
        self.model.train()
        difference = (reference_scores - tuned_scores).abs()
        overfit = difference.sum(dim=1) >= 0.1 * reference_scores.sum(dim=1)
        patches = torch.where(overfit[:, None], difference, tuned_scores).argmax(dim=1, keepdim=True)
        self.confusion.index_add_(0, labels, logits - logits.amin(dim=1, keepdim=True))
        target = self.confusion[labels].scatter_(1, labels[:, None], 0.0)
        return patches, target / target.sum(dim=1, keepdim=True)

    def _read_scores(self, vit: nn.Module, batch: Tensor) -> tuple[Tensor, Tensor]:
        with _record_attention(self.layers[vit]) as recorded:
            logits = get_logits(vit(batch))
        side = batch.shape[-1] // self.patch_size
        centre = (side - 1) // 2 * (side + 1)
        return recorded[0][:, :, centre - side**2, -(side**2) :].float().sum(dim=1), logits


def get_logits(output: Any) -> Tensor:
    logits: Tensor = getattr(output, "logits", output)
    return logits.float()


def apply_masked_fgsm(batch: Tensor, gradient: Tensor, patches: Tensor, patch_size: int, eps: float = 0.002) -> Tensor:
    count = (batch.shape[-1] // patch_size) ** 2
    selected = batch.new_zeros(len(batch), count).scatter_(1, patches, 1.0)
    mask = interpolate(selected.view(len(batch), 1, math.isqrt(count), -1), scale_factor=patch_size)
    return (batch - eps * mask * gradient.sign()).clamp(-1, 1)


def _find_attention_layer(vit: nn.Module) -> Any:
    layers = [m for m in vit.modules() if type(m).__name__ in ("Attention", "MultiheadAttention", "ViTAttention")]
    return layers[len(layers) // 3]


@contextmanager
def _record_attention(layer: Any) -> Iterator[list[Tensor]]:
    recorded: list[Tensor] = []
    with ExitStack() as stack:
        if hasattr(layer, "fused_attn"):  # timm
            stack.enter_context(patch.object(layer, "fused_attn", False))
            stack.enter_context(layer.attn_drop.register_forward_hook(lambda _, __, output: recorded.append(output)))
        else:
            stack.enter_context(layer.register_forward_hook(lambda _, __, output: recorded.append(output[1])))
            if isinstance(layer, nn.MultiheadAttention):  # torchvision
                arguments = {"need_weights": True, "average_attn_weights": False}
                stack.enter_context(layer.register_forward_pre_hook(lambda _, a, __: (a, arguments), with_kwargs=True))
            else:  # transformers
                config = copy.copy(layer.config)
                config._attn_implementation = "eager"
                stack.enter_context(patch.object(layer, "config", config))
        yield recorded
