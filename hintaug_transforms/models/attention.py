"""Reads the attention of any ViT, by intercepting the torch functions that it calls.

Queries and keys arrive here after LoRA, QK-norm and rotary embeddings, whichever library built the model.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as nnf
from torch.overrides import TorchFunctionMode

from hintaug_transforms.functional import attention_rows
from hintaug_transforms.models.handle import get_autocast_dtype, set_autocast

_SOFTMAXES = frozenset({Tensor.softmax, torch.softmax, nnf.softmax})
_MULTI_HEAD_SIGNATURE = inspect.signature(nnf.multi_head_attention_forward)
_UNSUPPORTED = ("bias_k", "add_zero_attn", "key_padding_mask", "attn_mask", "use_separate_proj_weight", "static_k")


class StopForward(Exception):  # noqa: N818
    """Ends a forward pass early, once the requested block has been read."""


@dataclass(frozen=True)
class FusedAttention:
    """The arguments of `scaled_dot_product_attention`, under its names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.key.shape[-2])

    def compute_rows(self, queries: slice) -> Tensor:
        """The attention of some queries in float32: (B, heads, queries, tokens)."""
        key, mask = self.key.detach().float(), self.attn_mask
        if self.is_causal:
            mask = torch.ones(self.shape[2:], dtype=torch.bool, device=key.device).tril()
        if mask is not None:
            mask = mask.detach().expand(self.shape)[:, :, queries]
        if self.enable_gqa:
            key = key.repeat_interleave(self.shape[1] // key.shape[1], dim=1)
        autocast_dtype = get_autocast_dtype(key.device)
        set_autocast(key.device, None)
        rows = attention_rows(self.query.detach()[:, :, queries].float(), key, self.scale, mask)
        set_autocast(key.device, autocast_dtype)
        return rows

    def find_nan_tokens(self) -> Tensor:
        return self.key.isnan().any(dim=-1).any(dim=1)


@dataclass(frozen=True)
class UnfusedAttention:
    """The input of a softmax over (B, heads, tokens, tokens)."""

    logits: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.logits.shape)

    def compute_rows(self, queries: slice) -> Tensor:
        return self.logits.detach()[:, :, queries].float().softmax(dim=-1)

    def find_nan_tokens(self) -> Tensor:
        return self.logits.diagonal(dim1=2, dim2=3).isnan().any(dim=1)


Attention = FusedAttention | UnfusedAttention


@dataclass(frozen=True)
class Convolution:
    """The arguments of `conv2d`, under its names."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: int | Sequence[int] = 1
    padding: int | Sequence[int] | str = 0
    dilation: int | Sequence[int] = 1
    groups: int = 1

    @property
    def has_disjoint_windows(self) -> bool:
        """Whether each pixel lies in one window at most, and the first window starts at the corner."""
        stride = (self.stride, self.stride) if isinstance(self.stride, int) else tuple(self.stride)
        return stride == self.weight.shape[2:] and self.padding in (0, (0, 0), [0, 0], "valid")


class AttentionMode(TorchFunctionMode):
    """Dispatches a forward pass's attention calls, linear layers and convolutions to overridable methods.

    `shapes` holds each block's (heads, tokens, tokens), which distinguishes it from attention pooling or a text tower.
    `block` counts the blocks whose attention has finished. `run` executes the model's original call.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], block: int = 0) -> None:
        super().__init__()
        self.shapes, self.block = shapes, block

    def is_block(self, shape: tuple[int, ...], queries: Tensor) -> bool:
        return self.block < len(self.shapes) and shape[1:] == self.shapes[self.block]

    def may_replace_output(self) -> bool:
        """Whether the methods below may return something other than the model's own result."""
        return False

    def on_attention(self, attention: Attention, run: Callable[[], Tensor]) -> Tensor:
        """Return the attention's output or, for unfused attention, its probabilities."""
        return run()

    def on_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return nnf.linear(input, weight, bias)

    def on_convolution(self, convolution: Convolution, output: Tensor) -> Tensor:
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nnf.linear:
            return self.on_linear(*args, **kwargs)
        if func is nnf.scaled_dot_product_attention:
            fused = FusedAttention(*args, **kwargs)
            return self._dispatch_attention(fused, fused.query, lambda: func(*args, **kwargs))
        if func in _SOFTMAXES and args and kwargs.get("dim", args[-1]) in (-1, 3):
            return self._dispatch_attention(UnfusedAttention(args[0]), args[0], lambda: func(*args, **kwargs))
        if func is nnf.multi_head_attention_forward:
            return self._run_multi_head(args, kwargs)
        if func is torch.conv2d:
            return self.on_convolution(Convolution(*args, **kwargs), func(*args, **kwargs))
        return func(*args, **kwargs)

    def _dispatch_attention(self, attention: Attention, queries: Tensor, run: Callable[[], Tensor]) -> Tensor:
        if not self.is_block(attention.shape, queries):
            return run()
        output = self.on_attention(attention, run)
        self.block += 1
        return output

    def _run_multi_head(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Decompose `nn.MultiheadAttention`, whose inner calls are invisible to a function mode."""
        arguments = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
        tokens, heads = arguments["query"], arguments["num_heads"]
        is_self_attention = tokens is arguments["key"] and tokens is arguments["value"] and tokens.ndim == 3
        if not (is_self_attention and self.is_block((tokens.shape[1], heads, len(tokens), len(tokens)), tokens)):
            return nnf.multi_head_attention_forward(*args, **kwargs)
        if used := [name for name in _UNSUPPORTED if arguments.get(name) is not None and arguments[name] is not False]:
            raise ValueError(f"Cannot read the attention of an nn.MultiheadAttention that uses {', '.join(used)}.")
        may_replace_output = self.may_replace_output()
        # A checkpoint's recomputation must save the same tensors, so a read-only projection must save none.
        inputs = [tokens.transpose(0, 1), arguments["in_proj_weight"], arguments["in_proj_bias"]]
        packed = self.on_linear(*(item if may_replace_output or item is None else item.detach() for item in inputs))
        query, key, value = rearrange(packed, "b n (qkv h d) -> qkv b h n d", qkv=3, h=heads)
        attention = FusedAttention(query, key, value)
        if not may_replace_output:
            self._dispatch_attention(attention, tokens, lambda: value)
            return nnf.multi_head_attention_forward(*args, **kwargs)
        attended = self._dispatch_attention(
            attention, tokens, lambda: nnf.scaled_dot_product_attention(query, key, value)
        )
        output = self.on_linear(
            rearrange(attended, "b h n d -> b n (h d)"), arguments["out_proj_weight"], arguments["out_proj_bias"]
        )
        weights = attention.compute_rows(slice(None)).to(output.dtype) if arguments.get("need_weights", True) else None
        if weights is not None and arguments.get("average_attn_weights", True):
            weights = weights.mean(dim=1)
        return output.transpose(0, 1), weights
