"""The augmenter as a torchvision v2 transform."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torchvision import tv_tensors

LabelsGetter = Callable[[Any], Tensor] | Literal["default"] | None
InputsGetter = Callable[[Any], Mapping[str, Any]]
Path = tuple[Any, ...]


class HintTransform(nn.Module):
    """Augments the images in a batch's structure, and returns that structure. See `HintAugment.as_transform`."""

    def __init__(
        self,
        augmenter: nn.Module,
        labels_getter: LabelsGetter,
        inputs_getter: InputsGetter | None,
        inputs: dict[str, Any],
    ) -> None:
        super().__init__()
        if not (callable(labels_getter) or labels_getter in ("default", None)):
            raise ValueError(f"labels_getter must be 'default' or a callable, got {labels_getter!r}.")
        self.augmenter, self.inputs_getter, self.inputs = augmenter, inputs_getter, inputs
        self.labels_getter = labels_getter if callable(labels_getter) else _find_labels

    def forward(self, *sample: Any, **inputs: Any) -> Any:
        structure = sample[0] if len(sample) == 1 else sample
        if not isinstance(structure, (Mapping, tuple, list)):
            raise TypeError(f"Expected images and labels, as a pair or a dict, got only {type(structure).__name__}.")
        found = {} if self.inputs_getter is None else self.inputs_getter(structure)
        inputs = {**self.inputs, **found, **inputs}
        path, images = _find_images(structure, inputs)
        return _replace_leaf(structure, path, self.augmenter(images, self.labels_getter(structure), **inputs))


def _iterate_leaves(structure: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(structure, (Mapping, tuple, list)):
        for key, item in structure.items() if isinstance(structure, Mapping) else enumerate(structure):
            yield from _iterate_leaves(item, (*path, key))
    else:
        yield path, structure


def _replace_leaf(structure: Any, path: Path, value: Tensor) -> Any:
    """A copy with `value` at `path`. Only the containers along that path are copied."""
    if not path:
        return value
    key, item = path[0], _replace_leaf(structure[path[0]], path[1:], value)
    if isinstance(structure, tuple):
        items = (*structure[:key], item, *structure[key + 1 :])
        return structure._make(items) if hasattr(structure, "_make") else items
    result = copy.copy(structure)
    result[key] = item
    return result


def _find_images(structure: Any, inputs: dict[str, Any]) -> tuple[Path, Tensor]:
    batches = [
        (path, item)
        for path, item in _iterate_leaves(structure)
        if isinstance(item, Tensor) and item.ndim == 4 and not isinstance(item, tv_tensors.Mask)
        if not any(item is argument for argument in inputs.values())
    ]
    # As in torchvision, plain tensors are not images once one is marked as such.
    batches = [batch for batch in batches if isinstance(batch[1], tv_tensors.Image)] or batches
    if len(batches) != 1:
        raise ValueError(
            f"Expected one batch of shape (images, channels, height, width), found {len(batches)}. The transform takes "
            "whole batches in the training loop, not single images in a dataset."
        )
    return batches[0]


def _find_labels(structure: Any) -> Any:
    if not isinstance(structure, Mapping):
        structure = structure[1] if len(structure) > 1 else {}
        if not isinstance(structure, Mapping):
            return structure
    tensors = {path: item for path, item in _iterate_leaves(structure) if isinstance(item, Tensor)}
    paths = [path for path in tensors if "label" in str(path[-1]).lower()]
    for name in ("label", "labels"):
        if exact := [path for path in tensors if str(path[-1]).lower() == name]:
            paths = [path for path in exact if len(path) == min(map(len, exact))]
    if len(paths) != 1:
        raise ValueError(
            f"Expected one tensor under a key with 'label' in it, got {list(structure)}. Pass labels_getter."
        )
    return tensors[paths[0]]
