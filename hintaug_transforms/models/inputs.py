"""A model's arguments, and how it is called with them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hintaug_transforms.models.handle import ModelHandle, set_autocast
from hintaug_transforms.tensors import to_device

Forward = Callable[..., Any]


@dataclass(frozen=True)
class ModelInputs:
    """Images and keyword arguments. The arguments named in `per_image` have one row for each image."""

    images: Tensor
    kwargs: dict[str, Any]
    per_image: Collection[str]

    def __len__(self) -> int:
        return self.images.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "ModelInputs":
        def select_rows(tensor: Tensor) -> Tensor:
            return tensor[rows] if isinstance(rows, slice) else tensor[to_device(rows, tensor.device)]

        selected = {name: select_rows(self.kwargs[name]) for name in self.per_image}
        return ModelInputs(select_rows(self.images), self.kwargs | selected, self.per_image)

    def replace_images(self, images: Tensor) -> "ModelInputs":
        """Synthetic `images`, each with the first image's arguments, or with zeros if the batch is empty."""
        kwargs = dict(self.kwargs)
        for name in self.per_image:
            first_row = kwargs[name][:1] if len(self) else kwargs[name].new_zeros(1, *kwargs[name].shape[1:])
            kwargs[name] = torch.cat([first_row] * len(images))
        return replace(self, images=images, kwargs=kwargs)


@dataclass(frozen=True)
class BoundForward:
    """A forward function, bound to a model and an autocast dtype. None disables autocast."""

    handle: ModelHandle
    forward: Forward
    autocast_dtype: torch.dtype | None

    def __call__(self, inputs: ModelInputs) -> Any:
        set_autocast(inputs.images.device, self.autocast_dtype)
        try:
            return self.forward(self.handle.model, inputs.images.to(self.handle.dtype), **inputs.kwargs)
        finally:
            set_autocast(inputs.images.device, None)
