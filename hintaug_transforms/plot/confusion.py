"""The augmenter's confusion matrix_axes, as a figure and as a list of class pairs."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from hintaug_transforms.functional import attack_label
from hintaug_transforms.plot.drawing import ShowableFigure
from hintaug_transforms.plot.names import ClassNames, resolve_class_names


def most_confused(
    confusion: Tensor, class_names: ClassNames = None, *, count: int = 10
) -> list[tuple[str, str, float]]:
    """The `count` largest entries of Eq. 6's labels, as (true class, the class it is confused with, weight).

    Example:
        >>> most_confused(torch.tensor([[9.0, 1, 1], [3, 9, 1], [1, 1, 9]]), ["ant", "bee", "fly"], count=1)
        [('ant', 'bee', 0.75)]
    """
    if not len(confusion):
        raise ValueError("confusion is empty, since the augmenter has not seen an image yet.")
    names = resolve_class_names(class_names, len(confusion))
    weights, pairs = _find_largest_weights(confusion, count)
    return [
        (names[true_class], names[other_class], weight)
        for (true_class, other_class), weight in zip(pairs.tolist(), weights.tolist(), strict=True)
    ]


def plot_confusion(confusion: Tensor, class_names: ClassNames = None, *, max_classes: int = 40) -> Figure:
    """Each true class's label (Eq. 6) as a column, beside the most confused pairs.

    Of more than `max_classes` classes, it shows those in the most confused pairs.

    Example:
        >>> figure = plot_confusion(torch.rand(3, 3), {0: "ant", 1: "bee", 2: "fly"})
    """
    pairs, names = most_confused(confusion, class_names), resolve_class_names(class_names, len(confusion))
    class_indices = torch.arange(len(names))
    if len(names) > max_classes:
        class_indices = _find_largest_weights(confusion, max_classes // 2)[1].unique()
    weights = _compute_attack_labels(confusion, class_indices)[:, class_indices].fill_diagonal_(torch.nan).T

    figure = ShowableFigure(figsize=(13, 7), layout="constrained")
    matrix_axes, bar_axes = figure.subplots(1, 2, width_ratios=(3, 1))
    figure.colorbar(matrix_axes.imshow(weights.numpy()), label="weight in the attack label", shrink=0.7)
    ticks = (range(len(class_indices)), [names[index] for index in class_indices.tolist()])
    matrix_axes.set_xticks(*ticks, rotation=90, parse_math=False, fontsize="small")
    matrix_axes.set_yticks(*ticks, parse_math=False, fontsize="small")
    matrix_axes.set(xlabel="true class", ylabel="confused with")
    bar_axes.barh(range(len(pairs)), [weight for *_, weight in pairs])
    bar_axes.set_yticks(
        range(len(pairs)), [f"{true_class}\n→ {other_class}" for true_class, other_class, _ in pairs], parse_math=False
    )
    bar_axes.set(title="most confused", xlabel="weight")
    bar_axes.invert_yaxis()
    return figure


def _compute_attack_labels(confusion: Tensor, classes: Tensor) -> Tensor:
    """Eq. 6's label for each of `classes`. An unseen class gets zeros."""
    classes = classes.to(confusion.device)
    columns = confusion.T[classes]
    return (attack_label(columns, classes) * columns.any(dim=1, keepdim=True)).cpu()


def _find_largest_weights(confusion: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the weights and their (true class, other class) pairs. Blocks of classes bound the memory."""
    count_per_class = min(count, len(confusion) - 1)
    largest = [
        _compute_attack_labels(confusion, block).topk(count_per_class)
        for block in torch.arange(len(confusion)).split(1024)
    ]
    weights, others = (torch.cat(parts).flatten() for parts in zip(*largest, strict=True))
    order = weights.argsort(descending=True, stable=True)[:count]
    order = order[weights[order] > 0]
    return weights[order], torch.stack([order // count_per_class, others[order]], dim=1)
