"""One model's passes: attention scores, logits, and the gradient from the logits to the pixels."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hintaug_transforms.models import cpu
from hintaug_transforms.models.attention import StopForward
from hintaug_transforms.models.handle import count_function_modes, pop_function_modes
from hintaug_transforms.models.inputs import BoundForward, ModelInputs
from hintaug_transforms.models.layout import ScoreMode, TokenLayout
from hintaug_transforms.models.logits import get_logits
from hintaug_transforms.models.tracing import ModelSpec


@dataclass(frozen=True)
class ForwardResult:
    inputs: ModelInputs
    scores: Tensor  # (B, N)
    logits: Tensor  # (B, logits)


@dataclass
class ModelRunner:
    """Runs one frozen model at one image size. Without a `layout`, it reads no attention and its scores are zero."""

    call: BoundForward
    spec: ModelSpec
    layout: TokenLayout | None
    placeholder: Tensor  # one synthetic image
    logits_key: Any = None
    has_reentrant_checkpoint: bool = False

    def compute_scores(self, inputs: ModelInputs, dtype: torch.dtype | None) -> Tensor:
        """Eq. 2's scores, from a pass that stops at the block that is read. FSDP requires complete passes."""
        return self._run(self._pad_empty(inputs), dtype, stop_early=not self.call.handle.shards)[0][: len(inputs)]

    def run_forward(self, inputs: ModelInputs, dtype: torch.dtype | None, *, requires_grad: bool) -> ForwardResult:
        count, inputs = len(inputs), self._pad_empty(inputs)
        inputs = ModelInputs(inputs.images.detach().requires_grad_(requires_grad), inputs.kwargs, inputs.per_image)
        with torch.set_grad_enabled(requires_grad):
            scores, output = self._run(inputs, dtype, stop_early=False)
            return ForwardResult(inputs, scores[:count], get_logits(output, self.logits_key, len(inputs))[:count])

    def run_backward(self, result: ForwardResult, logit_gradient: Tensor, dtype: torch.dtype | None) -> Tensor:
        """The pixel gradient for a `result` that was computed with `requires_grad`."""
        images, logits, gradient = result.inputs.images, result.logits, None
        if logits.requires_grad and self.has_reentrant_checkpoint:
            gradient = _backward_through_reentrant(logits, logit_gradient.to(logits.dtype), images)
        elif logits.requires_grad:
            try:
                logits.backward(logit_gradient.to(logits.dtype), inputs=[images])
                gradient = images.grad
            except RuntimeError as error:
                if "use_reentrant" not in str(error):
                    raise
                if self.call.handle.shards:
                    message = "A reentrant checkpoint would write to a sharded model's .grad. Use use_reentrant=False."
                    raise ValueError(message) from error
                self.has_reentrant_checkpoint = True
                result = self.run_forward(result.inputs, dtype, requires_grad=True)
                return self.run_backward(result, logit_gradient, dtype)
        if gradient is None:
            raise ValueError(
                "No gradient flows from the model's logits to its input. Remove torch.no_grad() or detach() from "
                "around its backbone, and freeze the backbone with requires_grad_(False) instead."
            )
        return gradient[: logits.shape[0]]

    def _pad_empty(self, inputs: ModelInputs) -> ModelInputs:
        """Models cannot reshape an empty batch, and a sharded model must run on every rank."""
        return inputs if len(inputs) else inputs.replace_images(self.placeholder)

    def _run(self, inputs: ModelInputs, dtype: torch.dtype | None, *, stop_early: bool) -> tuple[Tensor, Any]:
        spec, layout, output = self.spec, self.layout, None
        call = BoundForward(self.call.handle, self.call.forward, dtype)
        if layout is None:
            return inputs.images.new_zeros(len(inputs), spec.num_patches, dtype=torch.float32), call(inputs)
        module, mode_count = spec.attention_modules[layout.layer], count_function_modes()
        hooks: list[RemovableHandle] = []
        mode: ScoreMode
        if inputs.images.is_cpu and len(inputs) * spec.num_patches * spec.width**2 >= cpu.MIN_PASS_SIZE:
            module, mode = None, cpu.FastCpuMode(spec, layout, stop_early=stop_early)
        else:
            mode = ScoreMode(spec, layout, stop_early=stop_early, block=0 if module is None else layout.layer)

        def enter_mode(*_: Any) -> None:
            mode.__enter__()  # type: ignore[no-untyped-call]

        def remove_hooks() -> None:
            pop_function_modes(mode_count)
            for hook in hooks:
                hook.remove()

        call.handle.cleanups.append(remove_hooks)
        if module is None:
            enter_mode()
        else:
            # A function mode slows every torch call, so it is active only inside the module that is read.
            hooks.append(module.register_forward_pre_hook(enter_mode))
            hooks.append(module.register_forward_hook(lambda *_: pop_function_modes(mode_count)))
        try:
            with suppress(StopForward):
                output = call(inputs)
        finally:
            remove_hooks()
        if mode.scores is None:
            raise ValueError(
                f"Block {layout.layer} of the {call.handle.role} no longer has the attention shape of the first call. "
                "After changing a model's tokens, build a new HintAugment."
            )
        return mode.scores, output


def _backward_through_reentrant(logits: Tensor, logit_gradient: Tensor, images: Tensor) -> Tensor | None:
    """A reentrant checkpoint allows only a full backward pass, so every leaf's `.grad` is restored afterwards."""
    nodes, queue = set(), [logits.grad_fn]
    for node in queue:
        if node is not None and node not in nodes:
            nodes.add(node)
            queue += [child for child, _ in node.next_functions]
    leaves = [(node.variable, node.variable.grad) for node in nodes if hasattr(node, "variable")]
    try:
        for leaf, _ in leaves:
            leaf.grad = None
        logits.backward(logit_gradient, retain_graph=True)  # part of the graph may belong to the training step
        return images.grad
    finally:
        for leaf, previous in leaves:
            leaf.grad = previous
