"""Option validation, assignment during training, and conflicts between options."""

import inspect
import re

import pytest
import torch
from torchvision.transforms import v2

from hintaug_transforms import HintAugment
from tests.helpers import assert_equal, make_correct_batch, make_model_pair, make_pattern, make_random_batch

INVALID_OPTIONS = [
    ("eps", -1), ("eps", 8), ("eps", float("nan")), ("num_patches", 0), ("num_patches", 1.5), ("query", "middle"),
    ("query", -1), ("threshold", -1), ("momentum", 2), ("p", 2), ("p", "0.5"), ("p", True), ("selection", "best"),
    ("objective", "best"), ("chunk_size", 0), ("strength", 0.5), ("std", 0), ("mean", (124, 116, 104)),
    ("patch_transform", 1), ("margin_share", -1), ("cell_sizes", ()), ("cell_sizes", 4), ("layer", "late"),
    ("multilabel", 1), ("num_classes", 0),
]  # fmt: skip


@pytest.mark.parametrize(("name", "value"), INVALID_OPTIONS, ids=str)
def test_invalid_value_is_rejected_by_constructor_and_assignment(name, value):
    pair, pattern = make_model_pair(), make_pattern(rf"\b{name}\b", re.escape(f"got {value!r}"))
    with pytest.raises(ValueError, match=pattern):
        HintAugment(*pair, **{name: value})
    hint_aug = HintAugment(*pair)
    with pytest.raises(ValueError, match=pattern):
        setattr(hint_aug, name, value)
    assert hint_aug.options == HintAugment(*pair).options


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ({"num_patches": 17}, ["17", "16"]),
        ({"layer": 3}, ["3", "blocks|depth"]),
        ({"query": 16}, ["16", "patch"]),
        ({"mean": (0.1, 0.2)}, ["2", "3", "channel"]),
        ({"patch_transform": v2.CenterCrop(2)}, ["shape", "8, 8", "2, 2"]),
        ({"patch_size": 4}, ["4", "8"]),
        ({"num_classes": 4}, ["4", "5"]),
    ],
)
def test_value_incompatible_with_the_model_is_rejected(option, values):
    with pytest.raises(ValueError, match=make_pattern(*option, *values)):
        HintAugment(*make_model_pair(), **option)(*make_random_batch())


@pytest.mark.parametrize(
    ("name", "value"),
    [("p", 0.125), ("eps", 1e-4), ("margin_share", 0.07), ("num_patches", 2), ("layer", 2), ("query", "cls"),
     ("std", 0.01), ("objective", "confusion"), ("strength", "constant"), ("cell_sizes", (3,)), ("selection", "all")],
)  # fmt: skip
def test_assigned_option_applies_to_the_next_call(name, value):
    pair = make_model_pair()
    batch, assigned, unmodified, constructed = (
        make_correct_batch(pair[1]),
        *(HintAugment(*pair, **o) for o in ({}, {}, {name: value})),
    )
    for hint_aug in (assigned, unmodified, constructed):
        hint_aug.inspect(*batch)
    setattr(assigned, name, value)
    assert getattr(assigned, name) == getattr(assigned.options, name) == value
    assert_equal(result := assigned(*batch), constructed(*batch))
    assert not torch.equal(result, unmodified(*batch))


def test_assignment_preserves_the_other_preset_values():
    pair = make_model_pair()
    hint_aug = HintAugment.paper(*pair, layer=0)
    hint_aug.p = 0.2
    assert hint_aug.options == HintAugment.paper(*pair, layer=0, p=0.2).options


@pytest.mark.parametrize(
    ("overriding_option", "ineffective_option"),
    [
        ({"selection": "all"}, {"num_patches": 3}),
        ({"strength": "constant"}, {"margin_share": 1}),
        ({"patch_transform": torch.sqrt}, {"eps": 0.1}),
        ({"patch_transform": torch.sqrt}, {"objective": "noise"}),
    ],
)
def test_ineffective_option_is_rejected(overriding_option, ineffective_option):
    pair, pattern = make_model_pair(), make_pattern(*overriding_option, *ineffective_option, "effect")
    with pytest.raises(ValueError, match=pattern):
        HintAugment(*pair, **overriding_option, **ineffective_option)
    for first, second in ((overriding_option, ineffective_option), (ineffective_option, overriding_option)):
        with pytest.raises(ValueError, match=pattern):
            setattr(HintAugment(*pair, **first), *next(iter(second.items())))


def test_repr_shows_the_effective_options():
    text = repr(HintAugment.paper(*make_model_pair(), p=0.2))
    assert re.search(make_pattern(r"\bp=0\.2", r"mean=\(0\.5, 0\.5, 0\.5\)", r"std=\(0\.5"), text)


def test_signature_and_docstring_list_every_option():
    parameters, hint_aug = inspect.signature(HintAugment).parameters, HintAugment(*make_model_pair())
    for name in {name for name, _ in INVALID_OPTIONS}:
        assert parameters[name].default == getattr(hint_aug, name)
    assert [name for name in parameters if f"\n{name}: " not in re.sub(r"\n +", "\n", HintAugment.__doc__)] == []


@pytest.mark.parametrize("constructor", [HintAugment, HintAugment.paper], ids=["default", "paper"])
def test_misspelled_keyword_is_rejected_with_a_suggestion(constructor):
    with pytest.raises(TypeError, match=make_pattern("epsilon", r"\beps\b")):
        constructor(*make_model_pair(), epsilon=0.02)


def test_misspelled_attribute_is_rejected_with_a_suggestion():
    hint_aug = HintAugment.paper(*make_model_pair())
    with pytest.raises((AttributeError, TypeError, ValueError), match=make_pattern("epsilon", r"\beps\b")):
        hint_aug.epsilon = 0.01
    assert not hasattr(hint_aug, "epsilon")
    assert hint_aug.eps == 0.001
