"""Reads a network's features: the input of its head, or its output if it has no head."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hintaug_transforms.pseudolabel.observers import (
    DispatchObserverMode,
    FunctionObserverMode,
    flatten_tensors,
    observe_layers,
)
from hintaug_transforms.pseudolabel.tracing import LinearCall, Origin, Tracer, choose_pooling, is_pooled

# An output that is this many times narrower than the preceding layer holds class scores, whatever computes them.
_SCORE_WIDTH_RATIO = 4


class FeatureReader:
    """Traces `forward` on `images` once, and then gives the (images, width) float32 features of any batch.

    `modules` are those that `forward` runs.
    """

    def __init__(self, forward: Callable[[Tensor], Any], modules: Sequence[nn.Module], images: Tensor) -> None:
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        mode = DispatchObserverMode if is_scripted else FunctionObserverMode
        self._forward, tracer = forward, Tracer(images)
        # The hooks also cover subclasses whose kernels the tracer does not know, such as quantised layers.
        with observe_layers([module for module in modules if isinstance(module, nn.Linear)], tracer), mode(tracer):
            outputs = flatten_tensors(forward(images))
        self._output_index = _choose_output(outputs, tracer, len(images))
        output = outputs[self._output_index]
        self._pooling = choose_pooling(output, tracer.origins[output])
        head = _choose_head(tracer.origins[output], self._pooling(output, len(images)).shape[1], len(images))
        # Each call is counted from the end of the pass, so earlier data-dependent control flow does not matter.
        self._head = [(call, call.signature.count_matches(tracer.products[call.index :])) for call in head]
        functions = {call.signature.function for call in head}
        self._layers = [function for function in functions if isinstance(function, nn.Module)]
        # A mode costs time in every operation, which shows on a GPU, so it serves only heads that are no modules.
        self._mode = mode if len(self._layers) < len(functions) else nullcontext

    def __call__(self, images: Tensor) -> Tensor:
        inputs: list[deque[Tensor]] = [deque(maxlen=call_count) for _, call_count in self._head]

        def record_inputs(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, _: Any) -> None:
            for (call, _), recorded in zip(self._head, inputs, strict=True):
                if function is call.signature.function:
                    tensors = flatten_tensors((args, kwargs))
                    if call.signature.count_matches([(function, [tensor.shape for tensor in tensors])]):
                        recorded.append(tensors[call.signature.input_position])

        with observe_layers(self._layers, record_inputs), self._mode(record_inputs):
            output = self._forward(images)
        if not self._head:
            return self._pooling(flatten_tensors(output)[self._output_index], len(images))
        if any(len(recorded) != recorded.maxlen for recorded in inputs):
            raise ValueError("reference must run the same head for every batch, but it skipped the traced one.")
        parts = [call.pooling(recorded[0], len(images)) for (call, _), recorded in zip(self._head, inputs, strict=True)]
        return torch.stack(parts).mean(dim=0) if len({part.shape for part in parts}) == 1 else torch.cat(parts, dim=1)


def _choose_output(outputs: list[Tensor], tracer: Tracer, image_count: int) -> int:
    """The index of the output that was computed last, among the pooled ones if there are any."""
    indices = [
        index
        for index, output in enumerate(outputs)
        if output in tracer.origins and output.is_floating_point() and output.shape[:1] == (image_count,)
    ]
    if not indices:
        raise ValueError(
            "its output must hold a floating-point tensor with one row per image that PyTorch computes from the "
            f"images, got tensors of shapes {[tuple(output.shape) for output in outputs]}"
        )
    return max(indices, key=lambda index: (is_pooled(outputs[index]), tracer.origins[outputs[index]].step))


def _choose_head(origin: Origin, width: int, image_count: int) -> list[LinearCall]:
    """The calls whose inputs are the features, or none if the output, of `width` channels, is the features."""
    head = sorted(origin.head, key=lambda call: call.index)
    # A layer that runs on each position is a head only if its output channels are those of the network's output.
    head = [call for call in head if call.pooling.channel_axis is None] or (head if origin.channels[0] == width else [])
    if not origin.is_affine and all(call.input_width <= _SCORE_WIDTH_RATIO * width for call in head):
        head = []  # these layers compute the features, as in a hidden layer without its classifier
    if any(call.input_shape[0] != image_count for call in head):
        raise ValueError(f"its last linear layer must take one row per image, got {tuple(head[0].input_shape)}")
    if not head and _SCORE_WIDTH_RATIO * width < origin.channels[0]:
        raise ValueError(f"it reduces {origin.channels[0]} channels to {width} scores without a linear layer")
    return head
