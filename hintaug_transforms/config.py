"""The options' types and validation. `HintAugment` holds their defaults and descriptions."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor

Query = Literal["center", "cls", "mean"]
Selection = Literal["detector", "random", "all"]
Objective = Literal["softmax", "confusion", "random", "untargeted", "noise"]
Strength = Literal["margin", "confidence", "constant"]
Statistic = float | Sequence[float] | Tensor
Constraint = tuple[str, Callable[[Any], bool]]  # a description and a predicate

PAPER: dict[str, Any] = {
    "p": 1.0,
    "strength": "constant",
    "eps": 0.001,
    "objective": "softmax",
    "cell_sizes": (1,),
    "num_patches": 1,
    "layer": None,
    "threshold": 0.1,
    "low_precision": False,
}


def _allow_range(description: str, minimum: float, maximum: float = math.inf, kind: Any = Real) -> Constraint:
    return description, lambda x: isinstance(x, kind) and not isinstance(x, bool) and minimum <= x <= maximum


def _allow_tuple(description: str, item: Constraint, length: int | None = None) -> Constraint:
    return description, lambda x: isinstance(x, tuple) and 0 < len(x) == (length or len(x)) and all(map(item[1], x))


def _allow_literal(literal: Any) -> Constraint:
    return ", ".join(map(repr, get_args(literal))), lambda x: isinstance(x, str) and x in get_args(literal)


def _allow_statistic(description: str, predicate: Callable[[Tensor], Tensor]) -> Constraint:
    return description, lambda x: x is not None and bool(predicate(torch.as_tensor(x)).all())


_NONE: Constraint = ("None", lambda value: value is None)
_BOOL: Constraint = ("a bool", lambda value: isinstance(value, bool))
_UNIT = _allow_range("a number from 0 to 1", 0, 1)
_INDEX = _allow_range("a non-negative int", 0, kind=Integral)
_COUNT = _allow_range("a positive int", 1, kind=Integral)
_MEAN = _allow_statistic("finite and for pixels from 0 to 1, not to 255", lambda mean: mean.isfinite() & (mean <= 1))
_STD = _allow_statistic("finite and positive", lambda std: std.isfinite() & (std > 0))


def _require(*alternatives: Constraint, affects_graph: bool = True) -> Any:
    """`affects_graph` is False for an option that reaches `compute` only through a tensor, or not at all."""
    return dataclasses.field(metadata={"alternatives": alternatives, "affects_graph": affects_graph})


@dataclass(frozen=True, kw_only=True)
class Options:
    p: float = _require(_UNIT, affects_graph=False)
    strength: Strength = _require(_allow_literal(Strength))
    margin_share: float = _require(_allow_range("a number from 0 to 10", 0, 10), affects_graph=False)
    eps: float | None = _require(_UNIT, _NONE, affects_graph=False)
    objective: Objective = _require(_allow_literal(Objective))
    cell_sizes: tuple[int, ...] = _require(_allow_tuple("a non-empty tuple of positive ints", _COUNT))
    num_patches: int | float = _require(_COUNT, _allow_range("a float above 0 and up to 1.0", math.ulp(0), 1))
    selection: Selection = _require(_allow_literal(Selection))
    layer: int | Literal["early"] | None = _require(
        _allow_range("an int", -math.inf, kind=Integral), _allow_literal(Literal["early"]), _NONE
    )
    query: Query | int = _require(_allow_literal(Query), _INDEX)
    threshold: float = _require(_allow_range("a non-negative number", 0), affects_graph=False)
    momentum: float | None = _require(_UNIT, _NONE, affects_graph=False)
    multilabel: bool = _require(_BOOL)
    mean: Statistic | None = _require(_MEAN, _NONE, affects_graph=False)
    std: Statistic | None = _require(_STD, _NONE, affects_graph=False)
    low_precision: bool = _require(_BOOL)
    patch_transform: Callable[[Tensor], Tensor] | None = _require(("callable", callable), _NONE)
    chunk_size: int | None = _require(_COUNT, _NONE)
    sync_ranks: bool = _require(_BOOL)
    num_classes: int | None = _require(_COUNT, _NONE)
    patch_size: int | tuple[int, int] | None = _require(_COUNT, _allow_tuple("a pair of them", _COUNT, 2), _NONE)
    num_prefix_tokens: int | tuple[int, int] | None = _require(_INDEX, _allow_tuple("a pair of them", _INDEX, 2), _NONE)
    cuda_graph: bool | None = _require(_BOOL, _NONE, affects_graph=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            alternatives, value = field.metadata["alternatives"], getattr(self, field.name)
            if not any(predicate(value) for _, predicate in alternatives):
                raise ValueError(
                    f"{field.name} must be {' or '.join(text for text, _ in alternatives)}, got {value!r}."
                )
        if self.multilabel and (self.objective not in ("untargeted", "noise") or self.strength == "confidence"):
            raise ValueError(
                f"objective={self.objective!r} with strength={self.strength!r} needs one true class an image. With "
                "multilabel=True, pass objective='untargeted', and strength='margin' or 'constant'."
            )

    def check_effective(self, preset: "Options", has_reference: bool) -> None:
        """Raise ValueError if an option that differs from `preset` has no effect because of another."""
        perturbation = ("strength", "margin_share", "eps", "objective", "cell_sizes")
        ineffective_options = {
            "patch_transform": perturbation if self.patch_transform is not None else (),
            "selection='all'": ("num_patches",) if self.selection == "all" else (),
            f"strength={self.strength!r}": ("margin_share",) if self.strength != "margin" else (),
            "reference=None": () if has_reference else ("layer", "query", "threshold", "num_prefix_tokens"),
        }
        for cause, names in ineffective_options.items():
            if conflicts := [name for name in names if getattr(self, name) != getattr(preset, name)]:
                raise ValueError(f"With {cause}, {' and '.join(conflicts)} would have no effect. Omit one of them.")

    @property
    def graph_key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in _GRAPH_OPTIONS)

    @property
    def needs_statistics(self) -> bool:
        """True if a quantity is in units of pixels from 0 to 1, and not relative to the batch's own range."""
        values = (self.eps, self.mean, self.std, self.patch_transform)
        return self.strength != "margin" or any(value is not None for value in values)

    @property
    def effective_eps(self) -> float:
        if self.eps is not None:
            return self.eps
        return 32 / 255 if self.strength == "margin" else 0.003

    @property
    def uses_confusion(self) -> bool:
        return self.objective in ("softmax", "confusion") and self.patch_transform is None

    @property
    def needs_gradient(self) -> bool:
        return self.patch_transform is None and (self.objective != "noise" or self.strength == "margin")

    def count_patches(self, available: int) -> int:
        if self.selection == "all":
            return available
        if not isinstance(self.num_patches, Integral):
            return max(1, round(self.num_patches * available))
        if int(self.num_patches) > available:
            raise ValueError(f"num_patches is {self.num_patches}, but an image has {available} patches.")
        return int(self.num_patches)


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
_GRAPH_OPTIONS = tuple(field.name for field in dataclasses.fields(Options) if field.metadata["affects_graph"])


def check_names(names: Collection[str], error_type: type[Exception]) -> None:
    for name in sorted(set(names) - set(OPTION_NAMES)):
        suggestions = difflib.get_close_matches(name, OPTION_NAMES, n=1)
        advice = f"Did you mean {suggestions[0]!r}?" if suggestions else f"The options are {', '.join(OPTION_NAMES)}."
        raise error_type(f"HintAugment has no option {name!r}. {advice}")
