"""The running confusion matrix of Eq. 5."""

from typing import NamedTuple

import torch
from torch import Tensor

from hintaug_transforms import functional

# The matrix is dense float32: 4 GiB at this many classes.
MAX_CLASSES = 32_768
# Above this many, a matrix that is not read is allocated only when its pending updates would be as large.
_MAX_EAGER_CLASSES = 1024


class ConfusionUpdate(NamedTuple):
    """What one call adds to the matrix. An image whose `is_known` is False adds nothing and decays nothing."""

    logits: Tensor  # (B, M)
    labels: Tensor  # (B,) or (B, M)
    is_known: Tensor  # (B,)

    def apply(self, columns: Tensor, classes: Tensor, momentum: float | Tensor | None) -> Tensor:
        """The (C, M) `columns` of `classes`, decayed once for each of their images and then incremented."""
        is_known = self.is_known[:, None]
        weights = self.labels[:, None] == classes if self.labels.ndim == 1 else self.labels[:, classes]
        weights = (weights * is_known).float()
        if momentum is not None:
            columns = columns * torch.pow(momentum, weights.sum(dim=0))[:, None]
        return columns + functional.confusion_update(self.logits.where(is_known, 0.0), weights).T


def select_classes(labels: Tensor) -> Tensor:
    """The classes whose columns these labels affect, possibly with duplicates."""
    if labels.ndim == 1:
        return labels
    # MixUp's labels cover few classes, but finding them would synchronise a GPU.
    classes = torch.arange(labels.shape[1], device=labels.device)
    return classes[labels.any(dim=0)] if labels.is_cpu else classes


class Confusion:
    """Stores the matrix transposed, so that a class's column is contiguous and a call accesses B x M values."""

    def __init__(self, matrix: Tensor | None = None) -> None:
        self.num_classes = 0 if matrix is None else len(matrix)
        self._columns = None if matrix is None else matrix.T.float().clone(memory_format=torch.contiguous_format)
        self._pending: list[tuple[ConfusionUpdate, float | None]] = []
        self._pending_image_count = 0

    def check_classes(self, num_classes: int, is_read: bool) -> None:
        if is_read and num_classes > MAX_CLASSES:
            raise ValueError(
                f"This objective reads the confusion, which holds up to {MAX_CLASSES:,} classes, but the model has "
                f"{num_classes:,}. objective='untargeted' has no such limit."
            )
        if self.num_classes not in (0, num_classes):
            raise ValueError(
                f"The augmenter's confusion is for {self.num_classes} classes, but the model has {num_classes} "
                "classes. Load the checkpoint that belongs to this model, or call reset()."
            )

    def get_matrix(self) -> Tensor:
        """(M, M), where a column is a true class; (0, 0) before the first image."""
        if self.num_classes > MAX_CLASSES:
            raise ValueError(f"The confusion is kept for up to {MAX_CLASSES:,} classes, not {self.num_classes:,}.")
        self._flush_updates()
        return torch.zeros(0, 0) if self._columns is None else self._columns.T

    def get_columns(self, classes: Tensor, num_classes: int) -> Tensor:
        self._flush_updates()
        if self._columns is None:
            return classes.new_zeros(len(classes), num_classes, dtype=torch.float32)
        self._columns = self._columns.to(classes.device)
        return self._columns[classes]

    def add(self, update: ConfusionUpdate, momentum: float | None) -> None:
        image_count, self.num_classes = update.logits.shape
        if self.num_classes > MAX_CLASSES:
            return
        self._pending.append((update, momentum))
        self._pending_image_count += image_count
        if self._columns is not None or self.num_classes <= max(_MAX_EAGER_CLASSES, self._pending_image_count):
            self._flush_updates()

    def _flush_updates(self) -> None:
        while self._pending:
            update, momentum = self._pending[0]
            with torch.inference_mode(False):
                if self._columns is None:
                    self._columns = update.logits.new_zeros(self.num_classes, self.num_classes)
                self._columns, classes = self._columns.to(update.logits.device), select_classes(update.labels)
                columns = update.apply(self._columns[classes], classes, momentum)
                del self._pending[0]
                self._columns.index_copy_(0, classes, columns)  # a duplicate class has equal values
