"""Figures of what the augmenter and `HintedDataset` do. Requires the `plot` extra.

Each figure has `show()` and `savefig()`. It is registered with pyplot only by `show()`, so creating one in every epoch
does not leak memory.
"""

from hintaug_transforms.plot.additions import plot_additions
from hintaug_transforms.plot.confusion import most_confused, plot_confusion
from hintaug_transforms.plot.hints import plot_hints

__all__ = ["most_confused", "plot_additions", "plot_confusion", "plot_hints"]
