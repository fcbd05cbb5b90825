"""The figure of one call of the augmenter."""

import textwrap
from typing import Any

import numpy as np
import torch
from einops import repeat
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from hintaug_transforms.augment import HintAugment
from hintaug_transforms.hints import Hints
from hintaug_transforms.plot.drawing import ShowableFigure, draw_image
from hintaug_transforms.plot.names import ClassNames, resolve_class_names
from hintaug_transforms.validation import IGNORE_INDEX, convert_inputs

_TITLES = ("image", "tuned attention", "change from reference", "chosen patches", "perturbation", "augmented")
# The query's neighbours get most of the attention in every image. Clipping them makes the other patches visible.
_ATTENTION_QUANTILES = (0.05, 0.92)
_MIN_ATTENTION = 1e-12
_CAPTION_WIDTH = 28


def plot_hints(
    hint_aug: HintAugment,
    batch: Tensor,
    labels: Tensor,
    class_names: ClassNames = None,
    *,
    max_images: int = 8,
    **inputs: Any,
) -> Figure:
    """A row per image: its attention, the change from the reference, the chosen patches, and the augmented image.

    It shows the first `max_images` images as if `p` had selected them, and changes no state. The caption of an
    unchanged image gives the reason. `inputs` are the model's additional inputs.

    Example:
        >>> import timm
        >>> from hintaug_transforms import frozen_reference
        >>> model = timm.create_model("test_vit", num_classes=5)
        >>> hint_aug = HintAugment(frozen_reference(model), model)
        >>> figure = plot_hints(hint_aug, torch.rand(2, 3, 160, 160), torch.tensor([0, 3]))
    """
    if min(len(batch), max_images) < 1:
        raise ValueError(f"batch must have at least one image, got {len(batch)} with max_images={max_images}.")
    selected = convert_inputs(batch, inputs)[:max_images]
    batch, labels = selected.images, labels[:max_images]
    hints, augmented = hint_aug.preview(batch, labels, **selected.kwargs)
    names = resolve_class_names(class_names, hints.target.shape[1])
    all_pixels, all_augmented_pixels = hint_aug.to_pixels(torch.cat([batch, augmented])).float().cpu().chunk(2)

    figure = ShowableFigure(figsize=(14, 2.2 * len(batch) + 0.3), layout="constrained")
    panels = figure.subplots(len(batch), len(_TITLES), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for index, (pixels, augmented_pixels) in enumerate(zip(all_pixels, all_augmented_pixels, strict=True)):
        image_axes, attention_axes, change_axes, patch_axes, perturbation_axes, augmented_axes = panels[index]
        draw_image(image_axes, pixels)
        _set_caption(image_axes, _format_label(labels[index], names, hint_aug.multilabel))
        _draw_attention(figure, attention_axes, change_axes, hints, index)
        _draw_patches(patch_axes, pixels, hints, index)
        perturbation = (augmented_pixels - pixels).nan_to_num(0.0, 0.0, 0.0)
        amplitude = float(perturbation.abs().max())
        draw_image(perturbation_axes, 0.5 + perturbation / (2 * amplitude or 1))
        draw_image(augmented_axes, augmented_pixels)
        if amplitude:
            _set_caption(perturbation_axes, f"up to {255 * amplitude:.3g} levels of 255")
        else:
            reason = _explain_unchanged(hint_aug, batch[index], labels[index], hints, index)
            _set_caption(augmented_axes, f"unchanged: {reason}", color="firebrick")
    for axes, title in zip(panels[0], _TITLES, strict=True):
        axes.set_title(title)
    return figure


def _draw_attention(figure: Figure, attention_axes: Axes, change_axes: Axes, hints: Hints, index: int) -> None:
    """Draw the tuned scores on a log scale, and their relative change from the reference's."""
    reference, tuned = (
        scores[index].float().nan_to_num().clamp(min=_MIN_ATTENTION).cpu().numpy()
        for scores in (hints.reference_scores, hints.tuned_scores)
    )
    aspect = hints.patch_size[0] / hints.patch_size[1]
    low, high = np.quantile(tuned, _ATTENTION_QUANTILES)
    attention_map = attention_axes.imshow(tuned, norm=LogNorm(low, high), aspect=aspect)
    colorbar = figure.colorbar(attention_map, extend="both", ticks=[low, high], format="%.2g", shrink=0.85)
    colorbar.minorticks_off()
    _set_caption(attention_axes, "log scale")
    change = tuned / reference - 1
    limit = float(np.clip(abs(change).max(), 1e-3, 1))
    change_map = change_axes.imshow(change, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect=aspect)
    figure.colorbar(change_map, format=PercentFormatter(xmax=1), shrink=0.85)
    _set_caption(change_axes, f"divergence {hints.divergence[index]:.2g}")


def _draw_patches(axes: Axes, pixels: Tensor, hints: Hints, index: int) -> None:
    """Draw the chosen patches unaltered, and fade and hatch the others."""
    (row_count, column_count), (patch_height, patch_width) = hints.grid, hints.patch_size
    is_chosen = torch.zeros(row_count * column_count, dtype=torch.bool, device="cpu")
    is_chosen[hints.patches[index].cpu()] = True
    mask = repeat(is_chosen, "(r c) -> (r h) (c w)", r=row_count, h=patch_height, w=patch_width)
    # The grid is larger than the image if the model pads it, and smaller if it drops a remainder.
    height, width = pixels.shape[1:]
    mask = torch.nn.functional.pad(mask, (0, width - mask.shape[1], 0, height - mask.shape[0]))
    draw_image(axes, pixels.where(mask, 0.85 + 0.15 * pixels))
    if not mask.all():
        hatching = axes.contourf(mask.numpy(), levels=[-1, 0.5], colors="none", hatches=["////"])
        hatching.set(edgecolor="0.75", linewidth=0)
    _set_caption(axes, f"{hints.patches.shape[1]} of {len(is_chosen)}; others hatched")


def _explain_unchanged(hint_aug: HintAugment, image: Tensor, label: Tensor, hints: Hints, index: int) -> str:
    margin, uses_margin = float(hints.margin[index]), hint_aug.strength == "margin" and not hint_aug.patch_transform
    has_no_strength = not hints.strength[index]
    reasons = {
        f"the label is {IGNORE_INDEX}": (label == IGNORE_INDEX).all(),
        "the image has non-finite values": not image.isfinite().all(),
        "the attention is not finite": not hints.divergence[index].isfinite(),
        "eps is 0": hint_aug.eps == 0,
        "margin_share is 0": uses_margin and hint_aug.margin_share == 0,
        "the true class's probability is 0 or not finite": hint_aug.strength == "confidence" and has_no_strength,
        "the logits are not finite": not np.isfinite(margin) if uses_margin else has_no_strength,
        f"no positive margin ({margin:.2g}) for this label": margin <= 0,
        "patch_transform changed no pixel": hint_aug.patch_transform is not None,
    }
    default = "the gradient is zero, or rounding or clamping removed the perturbation"
    return next((reason for reason, applies in reasons.items() if applies), default)


def _format_label(label: Tensor, names: list[str], multilabel: bool) -> str:
    values = label.flatten().float()
    if (values == IGNORE_INDEX).all():
        return "no label"
    if multilabel:
        return ", ".join(name for name, value in zip(names, values.tolist(), strict=True) if value > 0.5)
    return names[int(values.argmax() if len(values) > 1 else values.round())]


def _set_caption(axes: Axes, text: str, color: str = "black") -> None:
    axes.set_xlabel(textwrap.fill(text, _CAPTION_WIDTH, max_lines=4), parse_math=False, color=color)
