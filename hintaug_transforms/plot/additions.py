"""The figure of the images that a `HintedDataset` has added."""

import textwrap
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torchvision.transforms.v2.functional import resize, to_dtype, to_image

from hintaug_transforms.plot.drawing import ShowableFigure, draw_image
from hintaug_transforms.plot.names import ClassNames, resolve_class_names
from hintaug_transforms.pseudolabel.dataset import HintedDataset

_THUMBNAIL_SIZE = 256
_MAX_FILE_NAME_LENGTH = 22


def plot_additions(
    dataset: HintedDataset, class_names: ClassNames = None, *, count: int = 3, max_classes: int = 20
) -> Figure:
    """A row per class: up to `count` each of its shots, its most confident additions and its least confident ones.

    Each row has its image counts, and each image its file name. A class without additions has the reason instead.
    `class_names` defaults to `dataset.classes`. Only the first `max_classes` classes are shown.

    Example:
        >>> _ = torch.manual_seed(0)
        >>> ant, bee = torch.rand(2, 3, 4, 4)
        >>> pool = [image + 0.1 * torch.randn(3, 4, 4) for image in (ant, bee) * 15]
        >>> network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LayerNorm(48))
        >>> train = HintedDataset(network, [(ant, 0), (bee, 1)], pool, preprocess=torch.clone)
        >>> figure = plot_additions(train, ["ant", "bee"])
    """
    if min(count, max_classes) < 1:
        raise ValueError(f"count and max_classes must be positive, got {count} and {max_classes}.")
    classes, shot_counts = dataset.labelled.labels.unique(return_counts=True)
    class_names = dataset.classes if class_names is None else class_names
    names = resolve_class_names(class_names, max(len(class_names or ()), int(classes[-1]) + 1))
    is_added = torch.tensor([status == "added" for status in dataset.statuses], dtype=torch.bool, device="cpu")
    row_count, shot_width, reasons = min(len(classes), max_classes), min(count, int(shot_counts.max())), dataset.reasons

    figure = ShowableFigure(figsize=(1.4 * (shot_width + 2 * count) + 1.8, 1.7 * row_count + 0.7), layout="constrained")
    figure.suptitle(
        f"{int(is_added.sum())} of {len(is_added)} pool images added; {row_count} of {len(classes)} classes shown"
    )
    # The two narrow columns separate the three groups.
    widths = [*[1] * shot_width, 0.1, *[1] * count, 0.1, *[1] * count]
    style = {"xticks": [], "yticks": [], "frame_on": False}
    panels = figure.subplots(row_count, len(widths), squeeze=False, width_ratios=widths, subplot_kw=style)
    for row, label in zip(panels, classes.tolist(), strict=False):
        shots = (dataset.labelled.labels == label).nonzero()[:, 0].tolist()
        for axes, index in zip(row[:shot_width], shots, strict=False):
            _draw_sample(axes, dataset.labelled[index][0], _format_file_name(dataset.labelled.paths[index], index))
        is_member = dataset.labels == label
        added = (is_member & is_added).nonzero()[:, 0]
        ranked = added[dataset.confidence[added].argsort(descending=True, stable=True)].tolist()
        for group, indices in ((row[shot_width + 1 :], ranked[:count]), (row[-count:], ranked[count:][-count:])):
            for axes, index in zip(group, indices, strict=False):
                caption = f"{_format_file_name(dataset.paths[index], index)}\n{dataset.confidence[index]:.2f}"
                _draw_sample(axes, dataset.unlabelled[index], caption)
        if label in reasons:
            text = textwrap.fill(reasons[label], 35 * count)
            row[shot_width + 1].text(0, 0.5, text, va="center", color="firebrick", parse_math=False, in_layout=False)
        counts = f"{len(shots)} labelled\n{len(added)} added"
        if corrected_count := int((is_member & ~is_added).sum()):
            counts += f"\n{corrected_count} corrected"
        name = textwrap.fill(names[label], 18, max_lines=3)
        row[0].set_ylabel(f"{name}\n{counts}", parse_math=False, rotation=0, ha="right", va="center")
    for column, title in ((0, "shots"), (shot_width + 1, "most confident"), (-count, "least confident")):
        panels[0, column].set_title(title, loc="left")
    return figure


def _draw_sample(axes: Axes, image: Any, caption: str) -> None:
    pixels = to_image(image)
    if max(pixels.shape[1:]) > _THUMBNAIL_SIZE:  # the figure would otherwise hold every photo at full size
        scale = _THUMBNAIL_SIZE / max(pixels.shape[1:])
        pixels = resize(pixels, [max(1, round(side * scale)) for side in pixels.shape[1:]])
    draw_image(axes, to_dtype(pixels, scale=True))
    axes.set_xlabel(caption, parse_math=False, fontsize="x-small")


def _format_file_name(path: Path | None, index: int) -> str:
    """A long name keeps its end, which usually has the number that identifies the file."""
    name = f"image {index}" if path is None else path.name.encode(errors="replace").decode()
    return name if len(name) <= _MAX_FILE_NAME_LENGTH else f"…{name[1 - _MAX_FILE_NAME_LENGTH :]}"
