"""The documented contract of a call: output format, bounds, and no side effects."""

import copy
import math
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torchvision import tv_tensors

from hintaug_transforms import HintAugment
from tests.helpers import (
    NUM_CLASSES,
    assert_equal,
    assert_perturbations_close,
    assert_perturbations_match,
    assert_unchanged,
    find_changed_images,
    make_correct_batch,
    make_model_pair,
    make_patch_mask,
    make_random_batch,
)

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
    "image": tv_tensors.Image,
    "requires_grad": lambda x: x.requires_grad_(),
}

PRESETS = pytest.mark.parametrize("constructor", [HintAugment, HintAugment.paper], ids=["default", "paper"])


@cache
def get_dynamic_size_pair(patch_size, channels):
    return make_model_pair(patch_size=patch_size, in_chans=channels, dynamic_img_size=True, dynamic_img_pad=True)


@given(
    batch_size=st.integers(0, 7),
    size=st.tuples(st.integers(17, 40), st.integers(17, 40)),
    patch_size=st.sampled_from([5, 8, 14]),
    channels=st.sampled_from([1, 3]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    layout=st.sampled_from(sorted(LAYOUTS)),
    soft=st.booleans(),
    value_scale=st.sampled_from([1.0, 1.2, 30.0]),
    eps=st.sampled_from([0.0, 0.001, 0.3]),
    num_patches=st.integers(1, 4),
    chunk_size=st.sampled_from([None, 1, 3]),
    use_paper=st.booleans(),
)
def test_contract(
    batch_size, size, patch_size, channels, dtype, layout, soft, value_scale, eps, num_patches, chunk_size, use_paper
):
    torch.manual_seed(batch_size)
    pair = get_dynamic_size_pair(patch_size, channels)
    batch, labels = make_random_batch(batch_size, (channels, *size))
    batch = (batch * value_scale).to(dtype)
    soft_labels, is_confident = (
        torch.rand(batch_size, NUM_CLASSES).softmax(dim=1),
        torch.zeros(batch_size, dtype=torch.bool),
    )
    if batch_size and not use_paper:  # The defaults perturb only correctly classified images.
        top = pair[1](batch.float()).topk(2)
        labels, is_confident = top.indices[:, 0], top.values[:, 0] - top.values[:, 1] > 0.1
        soft_labels = 0.9 * one_hot(labels, NUM_CLASSES) + 0.1 / NUM_CLASSES
    batch, labels = LAYOUTS[layout](batch), soft_labels if soft else labels.to(torch.int32)
    constructor = HintAugment.paper if use_paper else HintAugment
    hint_aug = constructor(*pair, p=1, eps=eps, num_patches=num_patches, chunk_size=chunk_size)
    original, rng_state = batch.detach().clone(), torch.get_rng_state()

    with assert_unchanged(*pair):
        with assert_unchanged(hint_aug):
            hints = hint_aug.inspect(batch, labels)
        result = hint_aug(batch, labels)

    assert_equal(torch.get_rng_state(), rng_state)
    assert_equal(batch.detach(), original)
    assert (type(result), result.shape, result.dtype) == (type(batch), batch.shape, dtype)
    assert result.stride() == original.stride()
    assert not result.requires_grad
    changed = result != original
    assert not (changed & ~make_patch_mask(hints, batch)).any()
    # In a 16-bit dtype, the perturbation of a whole patch can round to zero if it is small or the values are large.
    if use_paper and (value_scale < 2 or dtype.itemsize > 2):
        assert changed.flatten(1).any(dim=1).tolist() == [eps > 0] * batch_size
    if not use_paper and dtype.itemsize > 2:
        assert (find_changed_images(result, original) == (eps > 0))[is_confident].all()
    rounding_error = torch.finfo(dtype).eps * (original.abs().double() + 2 * eps + 1e-4)
    assert ((result.double() - original.double()).abs() <= 2 * eps + rounding_error).all()
    assert (result.abs() <= original.abs().clamp(min=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mean_perturbation_of_a_16_bit_batch_is_eps(dtype):
    pair, (batch, labels) = make_model_pair(), make_random_batch(32)
    batch = batch.to(dtype)
    exact = HintAugment.paper(*pair, num_patches=8)(batch.float(), labels) - batch.float()
    rounded = HintAugment.paper(*pair, num_patches=8)(batch, labels).float() - batch.float()
    for region in (batch.abs() >= 0.5, batch.abs() < 0.5):
        assert (rounded * exact.sign())[region & (exact != 0)].mean().item() == pytest.approx(0.002, rel=0.03)


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [{}, {"strength": "confidence"}, {"objective": "noise"}, {"patch_transform": torch.sqrt}, {"momentum": 0.5}],
)
def test_non_finite_image_is_unchanged_and_excluded_from_the_state(invalid_value, options):
    pair, (batch, labels) = make_model_pair(), make_random_batch()
    batch[-1, 0, 3, 3], labels[-1] = invalid_value, labels[0]
    with_invalid, without_invalid = (HintAugment.paper(*pair, **options) for _ in range(2))
    for _ in range(2):
        with_invalid.generator.manual_seed(0), without_invalid.generator.manual_seed(0)
        result = with_invalid(batch, labels)
        assert_equal(result[-1], batch[-1])
        assert_perturbations_match(result[:-1], without_invalid(batch[:-1], labels[:-1]), batch[:-1])
    assert_close(with_invalid.state_dict()["totals"], without_invalid.state_dict()["totals"])
    assert_close(with_invalid.confusion, without_invalid.confusion)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("soft", [False, True])
def test_result_is_independent_of_the_default_dtype(dtype, soft):
    """Lightning's "bf16-true" precision changes the default dtype during the training step."""
    pair = make_model_pair()
    batch, labels = make_correct_batch(pair[1])
    batch, labels = batch.bfloat16(), 0.9 * one_hot(labels, NUM_CLASSES) + 0.1 / NUM_CLASSES if soft else labels
    expected = HintAugment(*pair, p=0.5, selection="random")(batch, labels)
    assert (expected != batch).any()
    torch.set_default_dtype(dtype)
    try:
        assert_equal(HintAugment(*pair, p=0.5, selection="random")(batch, labels), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_eval_is_the_identity():
    pair = make_model_pair()
    hint_aug, (batch, labels) = HintAugment(*pair).eval(), make_correct_batch(pair[1])
    with assert_unchanged(hint_aug):
        assert hint_aug(batch, labels) is batch


def test_models_are_not_submodules_of_the_augmenter():
    reference, model = make_model_pair()
    reference.eval()
    parent = nn.ModuleDict({"hint_aug": HintAugment.paper(reference, model)})
    parent["hint_aug"](*make_random_batch())
    with assert_unchanged(reference, model, parent):
        parent.eval().train().half()
    assert not list(parent.parameters())
    assert sum(value.numel() for value in parent.state_dict().values()) < 6000


@PRESETS
def test_training_flags_and_gradients_are_preserved(constructor):
    reference, model = make_model_pair(drop_rate=0.5, proj_drop_rate=0.5)
    batch, labels = make_correct_batch(model.eval())
    expected = constructor(reference.eval(), model)(batch, labels)
    reference.train(), model.train().blocks[1].eval(), model.blocks[0].requires_grad_(False)
    model(batch).sum().backward()
    with assert_unchanged(reference, model):
        assert_perturbations_close(constructor(reference, model)(batch, labels), expected, batch, tolerance=0)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failure_site", ["reference", "forward", "backward"])
def test_exception_during_a_call_restores_all_state(error, failure_site):
    reference, model = make_model_pair()
    hint_aug, (batch, labels) = HintAugment(reference, model, p=0.5), make_correct_batch(model)
    hint_aug(batch, labels)
    control = copy.deepcopy(hint_aug)

    def raise_error(*_):
        raise error

    block = (reference if failure_site == "reference" else model).blocks[0]
    hook = (
        block.register_full_backward_hook(raise_error)
        if failure_site == "backward"
        else block.register_forward_hook(raise_error)
    )
    with assert_unchanged(reference, model, hint_aug), pytest.raises(error):
        hint_aug(batch, labels)
    hook.remove()
    assert torch.is_grad_enabled()
    assert_perturbations_close(hint_aug(batch, labels), control(batch, labels), batch, tolerance=0)


@PRESETS
@pytest.mark.parametrize("batch_size", [1, 6])
def test_p_is_the_per_image_probability(constructor, batch_size):
    pair = make_model_pair(depth=1)
    hint_aug, (batch, labels) = constructor(*pair, p=0.25, low_precision=False), make_correct_batch(pair[1], batch_size)
    rng_state = torch.get_rng_state()
    changed = torch.stack([find_changed_images(hint_aug(batch, labels), batch) for _ in range(200)])
    assert_close(changed.float().mean(dim=0), torch.full((batch_size,), 0.25), atol=0.1, rtol=0)
    assert hint_aug.stats.images == changed.sum()
    assert_equal(torch.get_rng_state(), rng_state)


def test_selected_images_are_perturbed_as_a_separate_batch():
    pair, (batch, labels) = make_model_pair(), make_random_batch(8)
    result = HintAugment.paper(*pair, p=0.5)(batch, labels)
    is_selected = find_changed_images(result, batch)
    assert is_selected.sum() == 4
    assert_equal(result[is_selected], HintAugment.paper(*pair)(batch[is_selected], labels[is_selected]))


@pytest.mark.parametrize("options", [{}, {"objective": "random", "selection": "random"}, {"p": 0.6, "momentum": 0.5}])
def test_chunk_size_does_not_change_the_result(options):
    pair, (batch, labels) = make_model_pair(), make_random_batch(11)
    unchunked, chunked = (HintAugment.paper(*pair, chunk_size=size, **options) for size in (None, 3))
    assert_perturbations_match(chunked(batch, labels), unchunked(batch, labels), batch, min_fraction=0.999)
    assert_close(chunked.confusion, unchunked.confusion)
