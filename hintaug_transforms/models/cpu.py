"""Faster CPU kernels for the two cases in which PyTorch's default takes twice as long or more."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nnf

from hintaug_transforms.functional import attention_rows
from hintaug_transforms.models.attention import Attention, FusedAttention
from hintaug_transforms.models.layout import ScoreMode

# Tokens times the squared width from which the kernels save more than intercepting every torch call costs.
MIN_PASS_SIZE = 4_000_000
# Below this many multiplications, oneDNN's set-up costs more than its kernel saves.
_MIN_ONEDNN_SIZE = 4_000_000


class FastCpuMode(ScoreMode):
    """Also replaces float32 linear layers and bfloat16 attention. The weights are treated as constants."""

    def may_replace_output(self) -> bool:
        """A checkpoint's recomputation runs outside this mode, and must match the forward pass."""
        # A reentrant checkpoint disables gradients. The other kind installs hooks, which have no public getter.
        return not self.requires_grad or (
            torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        )

    def on_attention(self, attention: Attention, run: Callable[[], Tensor]) -> Tensor:
        if not (isinstance(attention, FusedAttention) and has_slow_attention(attention) and self.may_replace_output()):
            return super().on_attention(attention, run)
        scale = attention.query.shape[-1] ** -0.5 if attention.scale is None else attention.scale
        arguments = (attention.query.bfloat16(), attention.key.bfloat16(), attention.value, scale)
        return super().on_attention(attention, lambda: _MatmulAttention.apply(*arguments))

    def on_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (
            input.is_cpu
            and input.dtype == weight.dtype == torch.float32
            and input.numel() * weight.shape[0] >= _MIN_ONEDNN_SIZE
            and type(weight) in (Tensor, torch.nn.Parameter)
            and weight.grad_fn is None
            and (bias is None or bias.grad_fn is None)
            and not torch.is_autocast_enabled("cpu")
            and torch.backends.mkldnn.enabled
            and has_slow_mkl()
            and self.may_replace_output()
        ):
            return _OneDnnLinear.apply(input, weight.detach(), None if bias is None else bias.detach())
        return nnf.linear(input, weight, bias)


def has_slow_attention(attention: FusedAttention) -> bool:
    """In bfloat16, the CPU's fused attention is several times slower than the equivalent matrix products."""
    has_options = attention.attn_mask is not None or attention.dropout_p or attention.is_causal or attention.enable_gqa
    return attention.value.is_cpu and attention.value.dtype == torch.bfloat16 and not has_options


def has_fast_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def has_slow_mkl() -> bool:
    """On AMD processors with AVX-512, MKL's float32 product runs at half the rate of oneDNN's."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    )


def _multiply_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # The operator returns a view, and autograd forbids in-place changes to a view made in here.
        return _multiply_onednn(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _multiply_onednn(gradients[0], ctx.saved_tensors[0].T, None), None, None


class _MatmulAttention(torch.autograd.Function):
    """Like fused attention, it keeps no probabilities for the backward, which computes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        return attention_rows(query, key, scale) @ value

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, gradient = (tensor.contiguous() for tensor in (*ctx.saved_tensors, gradients[0]))
        rows = attention_rows(query, key, ctx.scale)
        logits_gradient = torch.ops.aten._softmax_backward_data(gradient @ value.mT, rows, -1, rows.dtype)
        return (logits_gradient @ key) * ctx.scale, (logits_gradient.mT @ query) * ctx.scale, rows.mT @ gradient, None
