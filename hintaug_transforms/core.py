"""The third part of a call, which is the method: scores, patches, logit gradient, pixel gradient, perturbation.

`compute` has static shapes. It draws no random number, reads no tensor value and has no state, so it runs eagerly or
as a CUDA graph. The exceptions, which always run eagerly, are a user's `patch_transform` and `gather_ranks`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hintaug_transforms import functional, kernels, objectives, pixels
from hintaug_transforms.confusion import ConfusionUpdate
from hintaug_transforms.hints import Hints
from hintaug_transforms.models.inputs import ModelInputs
from hintaug_transforms.passes import ModelPasses
from hintaug_transforms.planning import ExecutionPlan
from hintaug_transforms.sampling import Draws

# Keeps a float16 backward pass clear of underflow, and leaves a factor of 256 before overflow.
_GRADIENT_SCALE = 256.0


class CoreInputs(NamedTuple):
    images: Tensor  # (B, channels, height, width)
    labels: Tensor  # (B,) or (B, M)
    is_known: Tensor  # (B,)
    scalars: Tensor  # eps, margin_share, threshold, momentum
    limits: Tensor | None  # None estimates them from the images
    confusion_classes: Tensor | None  # (C,); None skips Eq. 5 and 6
    confusion_columns: Tensor | None  # (C, M), those classes' columns before this batch


class CoreOutputs(NamedTuple):
    logits: Tensor  # this and the next two are the input of Eq. 5
    labels: Tensor
    is_known: Tensor
    images: Tensor
    statistics: Tensor  # the increment of `State.sums`
    hints: Hints | None = None


def compute(
    plan: ExecutionPlan,
    inputs: CoreInputs,
    draws: Draws,
    model_kwargs: dict[str, Any],
    *,
    gather_ranks: Callable[[ConfusionUpdate], ConfusionUpdate] | None = None,
    with_hints: bool = False,
    with_images: bool = True,
) -> CoreOutputs:
    """Augment the images `draws.rows` of a batch. The models must be frozen."""
    options, spec, images, rows = plan.options, plan.models.tuned.spec, inputs.images, draws.rows
    eps, margin_share, threshold, momentum = inputs.scalars.unbind()
    labels, is_known = inputs.labels[rows], inputs.is_known[rows] & draws.is_selected
    needs_gradient = options.needs_gradient and (with_images or options.strength == "margin")

    # Eq. 2 to 4: attention scores and patches
    selected_inputs = ModelInputs(images, model_kwargs, plan.models.per_image)
    selected_inputs = selected_inputs[rows] if len(rows) < len(images) else selected_inputs
    passes = ModelPasses(plan, selected_inputs, requires_grad=needs_gradient)
    logits, scores = passes.logits, (passes.reference_scores, passes.tuned_scores)
    divergence, overfit, patches = kernels.detect(*scores, threshold, plan.patch_count)
    if draws.patch_priority is not None:
        patches = draws.patch_priority.topk(plan.patch_count).indices
    elif plan.selection == "all":
        patches = torch.arange(plan.patch_count, device=images.device).repeat(len(rows), 1)
    max_logit = logits.abs().amax(dim=1)
    is_known = is_known & (max_logit < torch.inf)
    is_valid = is_known & (divergence < torch.inf)

    # Eq. 5 and 6: the attack label
    update, attack_label = ConfusionUpdate(logits, labels, is_known), None
    update = update if gather_ranks is None else gather_ranks(update)
    if inputs.confusion_classes is not None and inputs.confusion_columns is not None:
        columns = update.apply(inputs.confusion_columns, inputs.confusion_classes, momentum)
        columns = columns[rows] if labels.ndim == 1 else labels[:, inputs.confusion_classes] @ columns
        attack_label = functional.attack_label(columns, labels)

    # Eq. 7, or the margin: the gradient. Large logits imply a large factor, such as CLIP's, in the backward pass too.
    scale, margin, gradient = _GRADIENT_SCALE / max_logit.clamp(min=1), None, None
    if needs_gradient:
        target = _select_target(plan, labels, attack_label, draws)
        if options.strength == "margin":
            logit_gradient, margin = objectives.compute_margin_gradient(logits, labels, target, options.multilabel)
        else:
            logit_gradient = objectives.compute_loss_gradient(logits, labels, target, options.multilabel)
        gradient = passes.compute_pixel_gradient((logit_gradient * scale[:, None]).nan_to_num(0.0))

    # The perturbation
    limits = pixels.estimate_limits(images, eps) if inputs.limits is None else inputs.limits
    strength, full_drop, grid_width = is_valid.float(), None, spec.grid_size[1]
    scaled_margin = None if margin is None else margin * scale
    if options.strength == "confidence":
        strength = functional.confidence_strength(logits, labels).where(is_valid, 0.0)
    noise = None
    if draws.noise is not None:
        blank = torch.zeros_like(selected_inputs.images, dtype=draws.noise.dtype)
        noise = functional.scatter_patches(
            blank, torch.arange(len(rows), device=rows.device), patches, draws.noise, grid_width
        )
    if options.patch_transform is not None and with_images and len(rows):
        images = _transform_patches(plan, options.patch_transform, images, is_valid, rows, patches, limits)
    elif (source := noise if gradient is None else gradient) is not None and len(rows):
        target_drop = None if scaled_margin is None else margin_share * scaled_margin
        images, strength, full_drop = kernels.perturb_patches(
            images,
            source,
            strength,
            rows,
            patches,
            limits,
            spec.patch_size,
            grid_width,
            draws.cell_size,
            target_drop,
            noise,
        )
    else:
        images = images.clone()

    ones = torch.ones_like(divergence)
    size = strength * (eps if options.patch_transform is None else 0.0)
    if scaled_margin is None or full_drop is None:
        is_correct = margin_reduction = ones * 0
    else:
        is_correct = scaled_margin > 0
        margin_reduction = (strength * full_drop / scaled_margin).nan_to_num(0.0)
    statistics = torch.stack([ones, overfit, divergence, ones, size, is_correct, margin_reduction])
    hints = None
    if with_hints and attack_label is not None:
        reference_map, tuned_map = (values.unflatten(1, spec.grid_size) for values in scores)
        margin = ones * torch.nan if margin is None else margin
        hints = Hints(
            reference_map, tuned_map, divergence, overfit, patches, attack_label, strength, spec.patch_size, margin
        )
    return CoreOutputs(*update, images, statistics.where(is_valid, 0.0).sum(dim=1), hints)


def _select_target(plan: ExecutionPlan, labels: Tensor, attack_label: Tensor | None, draws: Draws) -> Tensor | None:
    if draws.class_offset is not None:
        own_class = labels if labels.ndim == 1 else labels.argmax(dim=1)
        return functional.class_weights((own_class + draws.class_offset) % plan.num_classes, plan.num_classes)
    if attack_label is None or not plan.options.uses_confusion:
        return None
    return attack_label.softmax(dim=1) if plan.options.objective == "softmax" else attack_label


def _transform_patches(
    plan: ExecutionPlan,
    transform: Callable[[Tensor], Tensor],
    images: Tensor,
    is_valid: Tensor,
    rows: Tensor,
    patches: Tensor,
    limits: Tensor,
) -> Tensor:
    spec = plan.models.tuned.spec
    original = functional.gather_patches(images, rows, patches, spec.patch_size, spec.grid_size[1])
    values = pixels.to_pixels(original.flatten(0, 1), limits).nan_to_num().clamp(0, 1)
    transformed = transform(values)
    if transformed.shape != values.shape:
        raise ValueError(f"patch_transform must keep the shape {tuple(values.shape)}, got {tuple(transformed.shape)}.")
    transformed = pixels.from_pixels(transformed, limits).reshape(original.shape).to(original.dtype)
    transformed = transformed.where(is_valid.view(-1, 1, 1, 1, 1), original)
    return functional.scatter_patches(images, rows, patches, transformed, spec.grid_size[1])
