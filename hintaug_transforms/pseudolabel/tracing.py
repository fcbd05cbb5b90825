"""Finds a network's head from the operations of one forward pass.

The head is the last linear layer that no residual connection bypasses. Consecutive linear layers count as one, and
parallel ones, as in a distilled DeiT, belong to the same head.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hintaug_transforms.pseudolabel.observers import flatten_tensors

_PRODUCT = re.compile(
    r"^_*r?(linear|matmul|(add|badd|b|scaled_|int_)?mm|einsum|tensordot|cosine_sim|cdist|conv[\do_])|gem[mv]"
)
_ATTENTION = re.compile(r"attention|transformer")
# tanh, sigmoid and softmax are absent: they follow logits, and the untrained pooler of transformers' ViTModel.
_NONLINEAR = re.compile(r"norm|rsqrt|elu|silu|swish|mish|glu|hardtanh")
_CHANNELS_FIRST = re.compile(r"conv|(batch|group|instance)_norm")
_CHANNELS_LAST = re.compile(r"linear|matmul|addmm|(layer|rms)_norm")
_USES_FIRST_ARGUMENT_ONLY = re.compile(r"^to$|_as$")


@dataclass(frozen=True)
class Pooling:
    """Reduces tokens or a feature map to one vector per image. `channel_axis` is None if there is one already."""

    channel_axis: int | None = None
    has_class_token: bool = False

    def __call__(self, values: Tensor, image_count: int) -> Tensor:
        if self.channel_axis is None:
            return values.reshape(image_count, -1).float()
        tokens = values.movedim(self.channel_axis, -1).flatten(1, -2)
        return tokens[:, 0].float() if self.has_class_token else tokens.mean(dim=1, dtype=torch.float32)


@dataclass(frozen=True)
class Signature:
    """Identifies the calls of a linear layer at any batch size: its function, and its weights' shapes."""

    function: Any
    input_position: int
    weight_shapes: tuple[torch.Size, ...]

    def count_matches(self, calls: list[tuple[Any, list[torch.Size]]]) -> int:
        """How many of `calls`, each a function and the shapes of its tensor arguments, have this signature."""
        position = self.input_position
        return sum(
            function is self.function and (*shapes[:position], *shapes[position + 1 :]) == self.weight_shapes
            for function, shapes in calls
        )


@dataclass(frozen=True, eq=False)
class LinearCall:
    """One traced call of a linear layer. `index` counts the products, and `upstream` is a bit set of such indices."""

    signature: Signature
    index: int
    upstream: int
    input_shape: torch.Size
    pooling: Pooling

    @property
    def input_width(self) -> int:
        axis = self.pooling.channel_axis
        return self.input_shape[1:].numel() if axis is None else self.input_shape[axis]


@dataclass(frozen=True)
class Origin:
    """How a tensor was computed from the images."""

    step: int = 0  # the number of operations that ran before it
    upstream: int = 0  # the bit set of the products that it depends on
    head: frozenset[LinearCall] = frozenset()  # the linear layers that all paths from the images go through last
    is_affine: bool = True  # False if an activation or a normalisation follows `head`
    channels: tuple[int, int] = (0, 0)  # the size and the stride of the channel axis in the latest layer's output
    class_sequence_length: int = 0  # the length of the token sequence that starts with a class token, if any


class Tracer:
    """Records the `Origin` of each tensor that depends on `images`."""

    def __init__(self, images: Tensor) -> None:
        self.origins = WeakIdKeyDictionary({images: Origin()})
        self.products: list[tuple[Any, list[torch.Size]]] = []
        self._step = 0

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, output: Any) -> None:
        name = "linear" if isinstance(function, nn.Linear) else getattr(function, "__name__", "").partition(".")[0]
        tensors = flatten_tensors((args, kwargs))[: 1 if _USES_FIRST_ARGUMENT_ONLY.search(name) else None]
        if _PRODUCT.search(name):
            self.products.append((function, [tensor.shape for tensor in tensors]))
        self._step += 1
        for result in tensors[:1] if name == "__setitem__" else flatten_tensors(output):
            if "empty" in name:  # a custom kernel may fill it from the images
                self.origins[result] = Origin(self._step)
            elif any(tensor in self.origins for tensor in tensors):
                self.origins[result] = self._derive_origin(name, tensors, result)

    def _derive_origin(self, name: str, tensors: list[Tensor], result: Tensor) -> Origin:
        positions = [position for position, tensor in enumerate(tensors) if tensor in self.origins]
        origin = replace(_merge_origins([self.origins[tensors[position]] for position in positions]), step=self._step)
        if _PRODUCT.search(name):
            head = self._find_head(name, tensors, positions[0]) if len(positions) == 1 else frozenset()
            origin = replace(origin, head=head, is_affine=True, upstream=origin.upstream | 1 << len(self.products) - 1)
        elif _ATTENTION.search(name):
            origin = replace(origin, head=frozenset())
        elif _NONLINEAR.search(name):
            origin = replace(origin, is_affine=False)
        elif name in ("cat", "concat") and result.ndim == 3 and (positions[0] > 0 or origin.class_sequence_length):
            origin = replace(origin, class_sequence_length=result.shape[1])  # a constant precedes the patches
        if result.ndim > 1 and (_CHANNELS_FIRST.search(name) or _CHANNELS_LAST.search(name)):
            axis = 1 if _CHANNELS_FIRST.search(name) else -1
            origin = replace(origin, channels=(result.shape[axis], result.stride(axis)))
        return origin

    def _find_head(self, name: str, tensors: list[Tensor], position: int) -> frozenset[LinearCall]:
        """The head after the latest product, in which only `tensors[position]` depends on the images."""
        values, (function, shapes) = tensors[position], self.products[-1]
        origin, is_convolution = self.origins[values], "conv" in name
        if is_convolution and (position > 0 or shapes[1][1:].numel() != values.shape[1] or shapes[1][1] == 1):
            return frozenset()  # it is not pointwise
        if origin.head and origin.is_affine and all(call.pooling.channel_axis is None for call in origin.head):
            return origin.head
        signature = Signature(function, position, (*shapes[:position], *shapes[position + 1 :]))
        pooling = choose_pooling(values, origin, 1 if is_convolution else values.ndim - 1)
        return frozenset([LinearCall(signature, len(self.products) - 1, origin.upstream, values.shape, pooling)])


def _merge_origins(origins: list[Origin]) -> Origin:
    head = frozenset().union(*(origin.head for origin in origins))
    is_residual = any(call.upstream >> other.index & 1 for call in head for other in head)
    upstream = 0
    for origin in origins:
        upstream |= origin.upstream
    return Origin(
        upstream=upstream,
        head=head if all(origin.head for origin in origins) and not is_residual else frozenset(),
        is_affine=all(origin.is_affine for origin in origins),
        channels=max(origins, key=lambda origin: origin.step).channels,
        class_sequence_length=max(origin.class_sequence_length for origin in origins),
    )


def is_pooled(values: Tensor) -> bool:
    return sum(size > 1 for size in values.shape[1:]) <= 1


def choose_pooling(values: Tensor, origin: Origin, channel_axis: int | None = None) -> Pooling:
    """How to pool `values`. Without `channel_axis`, the axis is found from the layer that produced them."""
    if is_pooled(values):
        return Pooling()
    if channel_axis is None:
        # A permutation keeps the channels' size and stride, and a copy keeps their size. Ties go to NCHW and NLC.
        size, stride = origin.channels
        axes = (2, 1) if values.ndim == 3 else range(1, values.ndim)
        channel_axis = max(
            axes, key=lambda axis: (values.shape[axis] == size) * (1 + (values.stride()[axis] == stride))
        )
    return Pooling(channel_axis, values.ndim == 3 and values.shape[3 - channel_axis] == origin.class_sequence_length)
