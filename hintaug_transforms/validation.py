"""Converts a call's batch, labels and further inputs to one validated form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hintaug_transforms.models.inputs import ModelInputs
from hintaug_transforms.tensors import detach_tensor, to_device

IGNORE_INDEX = -100
CONVERSION_ADVICE = "Convert it with v2.ToDtype(torch.float32, scale=True), then v2.Normalize, before HintAugment."

_PIXEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Labels(NamedTuple):
    """`values` are (B,) int64 indices or (B, M) float32 weights, with placeholders where `is_known` is False."""

    values: Tensor
    is_known: Tensor


def check_shapes(batch: Tensor, labels: Tensor) -> None:
    """The checks that need neither the models nor a tensor's values."""
    for name, value in (("batch", batch), ("labels", labels)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if batch.ndim != 4:
        raise ValueError(f"batch must have shape (images, channels, height, width), got {tuple(batch.shape)}.")
    if batch.dtype not in _PIXEL_DTYPES:
        raise TypeError(f"batch must be floating-point, got {batch.dtype}. {CONVERSION_ADVICE}")
    count = batch.shape[0]
    if labels.ndim not in (1, 2) or labels.shape[0] != count:
        raise ValueError(
            f"labels must have shape ({count},) or ({count}, classes) for {count} images, got {tuple(labels.shape)}."
        )


def convert_inputs(batch: Tensor, kwargs: dict[str, Any]) -> ModelInputs:
    tensors = {name: detach_tensor(value) for name, value in kwargs.items() if isinstance(value, Tensor)}
    per_image = tuple(name for name, value in tensors.items() if value.shape[:1] == batch.shape[:1])
    return ModelInputs(detach_tensor(batch), kwargs | tensors, per_image)


def convert_labels(labels: Tensor, num_logits: int, multilabel: bool, device: torch.device, allow_sync: bool) -> Labels:
    """Validate the labels against the model. One logit represents two classes, unless `multilabel`."""
    labels, num_classes = detach_tensor(labels), max(num_logits, 2)
    if labels.shape[1:] == (1,) and not multilabel:
        labels = labels[:, 0]
    is_known = (labels if labels.is_signed() else labels.long()) != IGNORE_INDEX  # as uint8, -100 would equal 156
    if multilabel:
        values = _convert_weights(labels.reshape(len(labels), -1), is_known, num_logits, allow_sync)
    elif labels.ndim == 2:
        values = _convert_weights(labels, is_known, num_classes, allow_sync)
        sums = values.sum(dim=1)
        message = "Each image's label weights must sum to 1 (for several labels, pass multilabel=True)"
        _assert_all(((sums - 1).abs() < 0.05) | ~is_known.any(dim=1), sums, message, allow_sync)
    elif num_logits == 1 and labels.is_floating_point():
        positive = _convert_weights(labels[:, None], is_known, 1, allow_sync)
        values = torch.cat([1 - positive, positive], dim=1)
    else:
        if (labels.is_floating_point() or (labels.dtype == torch.bool and num_logits > 1)) and len(labels):
            raise TypeError(f"labels that are class indices must be integers, got {labels.dtype}.")
        values = labels.long() * is_known
        message = f"The model has {num_classes} classes, so it takes labels from 0 to {num_classes - 1} or -100"
        _assert_all(values.clamp(0, num_classes - 1) == values, values, message, allow_sync)
    return Labels(to_device(values, device), to_device(is_known if is_known.ndim == 1 else is_known.any(dim=1), device))


def _convert_weights(weights: Tensor, is_known: Tensor, num_classes: int, allow_sync: bool) -> Tensor:
    """An ignored entry becomes 0.5, which is neutral."""
    if weights.shape[1] != num_classes:
        raise ValueError(f"labels must cover the model's {num_classes} classes, got {weights.shape[1]}.")
    weights = weights.float().where(is_known.view_as(weights), 0.5)
    _assert_all((weights >= 0) & (weights <= 1.01), weights, "labels must be weights from 0 to 1", allow_sync)
    return weights


def _assert_all(is_valid: Tensor, values: Tensor, message: str, allow_sync: bool) -> None:
    if is_valid.is_cuda and not allow_sync:
        torch._assert_async(is_valid.all(), f"{message}.")  # it has no public equivalent, and MPS lacks it
    elif not is_valid.all():
        raise ValueError(f"{message}, got {values[~is_valid][0].item():g}.")
