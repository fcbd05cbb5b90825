"""Finds which of a block's tokens are which patches, by running the model on a few synthetic images.

The probes trace NaNs. A NaN propagates through any weight, zero included, so the result holds throughout training.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn

from hintaug_transforms.functional import attention_scores
from hintaug_transforms.models.attention import Attention, AttentionMode, Convolution, StopForward, UnfusedAttention
from hintaug_transforms.models.inputs import BoundForward, ModelInputs
from hintaug_transforms.models.tracing import ModelSpec

_CLASS_TOKEN_NAMES = ("cls_token", "class_token", "class_embedding")
_PRODUCTS = frozenset({Tensor.__matmul__, Tensor.matmul, torch.matmul, torch.einsum, torch.bmm, Tensor.bmm})


@dataclass(frozen=True)
class TokenLayout:
    """The location of a model's score map: the block, the queries' tokens and each patch's token."""

    layer: int
    queries: slice
    patch_tokens: Tensor


class ScoreMode(AttentionMode):
    """Records Eq. 2's scores in `scores`, and ends the pass there if `stop_early`."""

    def __init__(self, spec: ModelSpec, layout: TokenLayout, *, stop_early: bool, block: int = 0) -> None:
        super().__init__(spec.shapes, block)
        self.layout, self.stop_early, self.requires_grad = layout, stop_early, torch.is_grad_enabled()
        self.scores: Tensor | None = None

    def on_attention(self, attention: Attention, run: Callable[[], Tensor]) -> Tensor:
        if self.block == self.layout.layer:
            self.scores = attention_scores(attention.compute_rows(self.layout.queries), self.layout.patch_tokens)
            if self.stop_early:
                raise StopForward
        return run()


def find_layout(
    call: BoundForward,
    spec: ModelSpec,
    inputs: ModelInputs,
    layer: int,
    query: str | int,
    num_prefix_tokens: int | None,
) -> TokenLayout:
    """`inputs` holds one synthetic image."""
    role = call.handle.role
    # If the second attention ignores the first, counting them would not count blocks.
    if spec.depth > 1 and not bool(_NanProbe(spec, layer=1, fill=math.nan).run(call, inputs).any()):
        raise ValueError(f"The {role} runs parallel attention layers in a block, so a block has no single map.")
    patch_tokens = _trace_patch_tokens(call, spec, inputs, layer)
    if patch_tokens is None:
        patch_tokens = _get_consecutive_tokens(spec, layer, num_prefix_tokens, role).to(inputs.images.device)
    if query == "mean":
        return TokenLayout(layer, slice(None), patch_tokens)
    if query == "cls":
        token = _trace_class_token(call, spec, inputs, layer)
    else:
        rows, columns = spec.grid_size
        patch = (rows - 1) // 2 * columns + (columns - 1) // 2 if query == "center" else int(query)
        if patch >= spec.num_patches:
            raise ValueError(f"query is {patch}, but an image has {spec.num_patches} patches.")
        token = int(patch_tokens[patch])
    return TokenLayout(layer, slice(token, token + 1), patch_tokens)


def _trace_patch_tokens(call: BoundForward, spec: ModelSpec, inputs: ModelInputs, layer: int) -> Tensor | None:
    """Each patch's position among the tokens of block `layer`, or None where tokens mix outside attention.

    Patch i is NaN in the images that match the set bits of i + 1, and attention outputs are zeroed, so the
    NaNs in a token's key encode its patch number in binary.
    """
    count, image = spec.num_patches, inputs.images
    # One code more than the patches need: a token that depends on all of them must not encode a patch.
    bits = torch.arange((count + 1).bit_length(), device=image.device)[:, None]
    numbers = torch.arange(1, count + 1, device=image.device)
    height, width = spec.patch_size
    marked = repeat(numbers >> bits & 1, "b (r c) -> b 1 (r h) (c w)", r=spec.grid_size[0], h=height, w=width)
    padding = (0, image.shape[3] - marked.shape[3], 0, image.shape[2] - marked.shape[2])
    images = torch.where(nn.functional.pad(marked, padding).bool(), math.nan, image)
    first, second = (_NanProbe(spec, layer).run(call, inputs.replace_images(part)) for part in (images, images[:2]))
    if not torch.equal(first[:2], second):
        raise ValueError(
            f"The {call.handle.role} shuffles its tokens, so that their order differs from pass to pass, as ViTMAE's "
            "does. Load its weights into a ViT that keeps the order."
        )
    matches = numbers[:, None] == (first.long() << bits).sum(dim=0)
    return matches.long().argmax(dim=1) if bool((matches.sum(dim=1) == 1).all()) else None


def _get_consecutive_tokens(spec: ModelSpec, layer: int, start: int | None, role: str) -> Tensor:
    tokens = spec.shapes[layer][1]
    if start is None:
        raise ValueError(
            f"Cannot determine which of the {role}'s {tokens} tokens in block {layer} are its "
            f"{spec.num_patches} patches, since tokens mix outside attention. Pass num_prefix_tokens, the "
            "number of class, register and prompt tokens before the patches."
        )
    if start > (extra_count := tokens - spec.num_patches):
        raise ValueError(
            f"num_prefix_tokens is {start}, but only {extra_count} of the {role}'s tokens are not patches."
        )
    return torch.arange(start, start + spec.num_patches)


def _trace_class_token(call: BoundForward, spec: ModelSpec, inputs: ModelInputs, layer: int) -> int:
    """Prompt tokens may precede it."""
    owners = [
        (module, name)
        for module in call.handle.modules
        for name, _ in module.named_parameters(recurse=False)
        if name in _CLASS_TOKEN_NAMES
    ]
    positions = _NanProbe(spec, layer, nan_parameters=owners).run(call, inputs)[0].nonzero()
    if len(positions) != 1:
        raise ValueError(f"query='cls' needs a class token, and the {call.handle.role} has none. Pass query='mean'.")
    return int(positions)


class _NanProbe(AttentionMode):
    """Replaces every attention's output with `fill`, and reports which tokens are NaN in block `layer`."""

    def __init__(
        self, spec: ModelSpec, layer: int, fill: float = 0.0, nan_parameters: Sequence[tuple[nn.Module, str]] = ()
    ) -> None:
        super().__init__(spec.shapes)
        self.layer, self.fill, self.nan_parameters = layer, fill, nan_parameters
        self.awaits_product = False

    def run(self, call: BoundForward, inputs: ModelInputs) -> Tensor:
        self.may_stop = not call.handle.shards
        with suppress(StopForward), self:
            call(inputs)
        return self.nan_tokens

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for module, name in self.nan_parameters:
            args = tuple(item * math.nan if item is getattr(module, name) else item for item in args)
        output = super().__torch_function__(func, types, args, kwargs)
        if self.awaits_product and func in _PRODUCTS:
            self.awaits_product = False
            return torch.full_like(output, self.fill)
        return output

    def may_replace_output(self) -> bool:
        return True

    def on_convolution(self, convolution: Convolution, output: Tensor) -> Tensor:
        # Some kernels read past a patch's edge and multiply by zero, which would carry a NaN to its neighbour.
        if not convolution.has_disjoint_windows:
            return output
        is_nan = convolution.input.isnan().any(dim=1, keepdim=True)
        marked = nn.functional.max_pool2d(is_nan.float(), convolution.weight.shape[2:])
        return output.nan_to_num().masked_fill(marked.bool(), math.nan)

    def on_attention(self, attention: Attention, run: Callable[[], Tensor]) -> Tensor:
        if self.block == self.layer:
            self.nan_tokens = attention.find_nan_tokens()
            if self.may_stop:
                raise StopForward
        self.awaits_product = isinstance(attention, UnfusedAttention)
        return torch.full_like(run(), self.fill)
