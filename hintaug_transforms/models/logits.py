"""Distinguishes logits from features and probabilities, by tracing what a forward pass computes from the image."""

import re
from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# These match the names of torch functions, never those of the model's attributes.
_PRODUCT = re.compile(r"linear|matmul|mm$|gemm|gemv|einsum|conv\d|cosine|cdist")
_NORM_OR_ACTIVATION = re.compile(r"(?<!batch_)norm|tanh|relu|gelu|silu|swish")
_PROBABILITY = re.compile(r"^(softmax|sigmoid)")
_DEPENDS_ON_FIRST_ARGUMENT = re.compile(r"^to$|_as$|^new_")
# Embedding widths are nearly always a multiple of this, and class counts rarely are.
_EMBEDDING_MULTIPLE = 128


class Kind(IntEnum):
    """The kind of a tensor that depends on the image. A combination of kinds has the largest of them."""

    LINEAR_OUTPUT = 0
    PROBABILITIES = 1
    FEATURES = 2


class Provenance:
    """The kind of every tensor that depends on `images`."""

    def __init__(self, images: Tensor) -> None:
        self.kinds = WeakIdKeyDictionary({images: Kind.FEATURES})
        self.width = 0  # of the tokens, which the first product creates

    def record_call(self, name: str, arguments: list[Tensor], output: Any) -> None:
        sources = arguments[:1] if _DEPENDS_ON_FIRST_ARGUMENT.search(name) else arguments
        kinds = [self.kinds[source] for source in sources if source in self.kinds]
        outputs = arguments[:1] if name == "__setitem__" else output if isinstance(output, (tuple, list)) else [output]
        for tensor in outputs if kinds else ():
            if isinstance(tensor, Tensor):
                self.kinds[tensor] = self._classify_output(name, max(kinds), tensor)

    def _classify_output(self, name: str, inherited: Kind, output: Tensor) -> Kind:
        if _PRODUCT.search(name) and output.ndim:
            self.width = self.width or output.shape[1 if "conv" in name else -1]
            return Kind.LINEAR_OUTPUT
        if _NORM_OR_ACTIVATION.search(name):
            return Kind.FEATURES
        if _PROBABILITY.search(name):
            return Kind.PROBABILITIES
        return Kind.LINEAR_OUTPUT if name == "log" and inherited is Kind.PROBABILITIES else inherited

    def find_logits(self, output: Any, count: int, class_counts: Collection[Any], has_forward: bool) -> tuple[Any, int]:
        """The key of the logits in the output for `count` images, and their number.

        `class_counts` holds the numbers of classes that the model or the user declares. The result of the user's own
        `forward` is accepted unless it is clearly features or probabilities.
        """
        candidates = {
            key: item
            for key, item in _get_items(output).items()
            if isinstance(item, Tensor) and item.ndim in (1, 2) and len(item) == count and item.is_floating_point()
        }
        candidates = {"logits": candidates["logits"]} if "logits" in candidates else candidates
        is_trusted = (has_forward or "logits" in candidates) and len(candidates) == 1
        problems = {key: self._find_problem(item, class_counts, is_trusted) for key, item in candidates.items()}
        keys = [key for key, problem in problems.items() if problem is None]
        if len(keys) == 1:
            return keys[0], candidates[keys[0]].numel() // count
        problem = "no logits of shape (images, classes)"
        if keys:
            problem = f"several tensors that could be its logits, at {keys}"
        elif len(problems) == 1:
            problem = f"no logits: its output looks like {next(iter(problems.values()))}"
        if has_forward:
            raise ValueError(f"forward returns {problem}. It must return the scores that your loss takes.")
        raise ValueError(f"The model returns {problem}. Pass forward=lambda model, images: logits.")

    def _find_problem(self, values: Tensor, class_counts: Collection[Any], is_trusted: bool) -> str | None:
        # A tensor that does not depend on the image has no gradient either, and that error is more specific.
        kind, width = self.kinds.get(values, Kind.LINEAR_OUTPUT), values[0].numel()
        sums_to_one = values.ndim == 2 and bool(((values.sum(dim=1) - 1).abs() < 0.01).all())
        if (kind is Kind.PROBABILITIES or sums_to_one) and bool(((values >= 0) & (values <= 1)).all()):
            return "probabilities"
        if is_trusted and width != self.width:
            return None
        if kind is not Kind.LINEAR_OUTPUT:
            return "features"
        is_embedding = width == self.width or width % min(_EMBEDDING_MULTIPLE, max(self.width // 2, 16)) == 0
        if is_embedding and width not in class_counts:
            return f"features of width {width} (if these are logits, pass num_classes={width})"
        return None


def get_logits(output: Any, key: Any, count: int) -> Tensor:
    """The (count, logits) tensor at `key`, even if the model has squeezed it."""
    return _get_items(output)[key].reshape(count, -1)


def _get_items(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    return dict(enumerate(output)) if isinstance(output, (tuple, list)) else {None: output}


def guess_num_logits(model: nn.Module) -> int:
    """The width of the last linear layer, for use before the model can be run. 0 if it has none."""
    return next((m.out_features for m in reversed(list(model.modules())) if isinstance(m, nn.Linear)), 0)
