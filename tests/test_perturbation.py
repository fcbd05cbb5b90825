"""The default perturbation, whose magnitude is derived from each image's margin."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close
from torchvision.transforms import v2

from hintaug_transforms import HintAugment, functional
from tests import oracle
from tests.helpers import (
    NUM_CLASSES,
    assert_equal,
    assert_perturbations_close,
    find_changed_images,
    make_correct_batch,
    make_model_pair,
    make_patch_mask,
    make_random_batch,
)


def compute_margins(logits, labels):
    is_label = one_hot(labels, logits.shape[1]).bool()
    return (logits[is_label] - logits.masked_fill(is_label, -torch.inf).amax(dim=1)).detach()


@pytest.mark.parametrize("cell_size", [1, 2, 8])
@pytest.mark.parametrize("margin_share", [0.5, 10])
def test_defaults_match_the_oracle(cell_size, margin_share, device):
    reference, model = make_model_pair(depth=6, noise_std=0.003)  # typical of an early block after tuning
    batch, labels = make_correct_batch(model)
    on_device = [copy.deepcopy(item).to(device) for item in (reference, model, batch, labels)]
    hint_aug = HintAugment(*on_device[:2], p=1, num_patches=12, cell_sizes=(cell_size,), margin_share=margin_share)
    hints, result = hint_aug.inspect(*on_device[2:]), hint_aug(*on_device[2:])
    detector_options = {"layer": 1, "num_patches": 12, "threshold": 0}
    paper = oracle.compute_paper_outputs(
        reference, model, batch, labels, torch.zeros(NUM_CLASSES, NUM_CLASSES), **detector_options
    )
    assert [set(row) for row in hints.patches.tolist()] == [set(row) for row in paper.patches]
    expected = oracle.compute_default_output(
        model, batch, labels, make_patch_mask(hints, batch).cpu(), cell_size, margin_share
    )
    assert_perturbations_close(result.cpu(), expected, batch, tolerance=0.005)


def test_each_call_draws_one_of_the_cell_sizes():
    reference, model = make_model_pair(patch_size=16)
    hint_aug, batch, observed_sizes = HintAugment(reference, model, p=1), make_random_batch(2)[0], set()
    hint_aug.cell_sizes, hint_aug.margin_share, hint_aug.num_patches = (1, 2, 4, 8, 16), 0.5, 0.75
    batch[0] *= 2  # widens the value range, so that no pixel of the other image is clamped
    labels = model(batch).argmax(dim=1)
    for _ in range(30):
        signs = (hint_aug(batch, labels) - batch)[1:].sign()
        cells = {size: signs.unflatten(3, (-1, size)) for size in (1, 2, 4, 8, 16)}
        observed_sizes.add(max(size for size, rows in cells.items() if (rows == rows[..., :1]).all()))
    assert observed_sizes == {1, 2, 4, 8, 16}


def test_cells_are_truncated_at_the_patch_boundary():
    gradient = torch.arange(9.0).view(1, 1, 1, 3, 3)
    expected = torch.tensor([[2, 2, 3.5], [2, 2, 3.5], [6.5, 6.5, 8]])
    assert_close(functional.cell_means(gradient, 2)[0, 0, 0], expected)
    assert_close(functional.cell_means(gradient, 16), torch.full_like(gradient, 4))


def test_margin_reduction_and_stats_match_margin_share():
    reference, model = make_model_pair(num_classes=2)
    batch, labels = make_correct_batch(model, 32)
    labels[0] = 1 - labels[0]
    hint_aug = HintAugment(reference, model, p=1, margin_share=0.1, cell_sizes=(1,))
    result = hint_aug(batch, labels)
    assert find_changed_images(result, batch).tolist() == [False] + [True] * 31
    margin_reduction = 1 - compute_margins(model(result), labels)[1:] / compute_margins(model(batch), labels)[1:]
    assert margin_reduction.median().item() == pytest.approx(0.1, rel=0.1)
    assert hint_aug.stats.margin_share.item() == pytest.approx(0.1)
    magnitudes = (result - batch).abs().amax(dim=(1, 2, 3)) / (batch.max() - batch.min())
    assert_close(hint_aug.stats.step, magnitudes.mean(), rtol=0.01, atol=0)


@given(
    mean=st.tuples(*[st.floats(0, 1)] * 3),
    std=st.tuples(*[st.floats(0.2, 2)] * 3),
    scale=st.sampled_from([1e-3, 0.1, 1, 100]),
    shift=st.sampled_from([0, 5]),
)
def test_perturbation_is_invariant_to_normalisation_and_logit_scale(mean, std, scale, shift):
    torch.manual_seed(1)
    pair, (mean, std) = make_model_pair(), (torch.tensor(values)[:, None, None] for values in (mean, std))
    pixels = torch.rand(4, 3, 32, 32)
    labels = pair[1](pixels).argmax(dim=1)
    expected = HintAugment(*pair, p=1)(pixels, labels)

    def forward(model, images):
        return scale * (model(images * std + mean) + shift)

    result = HintAugment(*pair, p=1, forward=forward)((pixels - mean) / std, labels)
    assert_perturbations_close(result * std + mean, expected, pixels)


@given(
    seed=st.integers(0, 1000),
    smoothing=st.sampled_from([0, 0.1, 0.5]),
    mix=st.sampled_from([1, 0.9, 0.5]),
    confidence=st.sampled_from([1, 10]),
)
def test_loss_increases_for_mixed_and_smoothed_labels(seed, smoothing, mix, confidence):
    torch.manual_seed(seed)
    reference, model = (vit.double() for vit in make_model_pair())
    model.head.weight.data *= confidence
    batch = make_random_batch(8)[0].double()
    labels = model(batch).argmax(dim=1)
    mixed = mix * one_hot(labels, NUM_CLASSES) + (1 - mix) * one_hot(torch.randint(NUM_CLASSES, (8,)), NUM_CLASSES)
    smoothed = mixed * (1 - smoothing) + smoothing / NUM_CLASSES
    result = HintAugment(reference, model, p=1, margin_share=0.02)(batch, smoothed)
    before, after = (cross_entropy(model(images), mixed.double(), reduction="none") for images in (batch, result))
    is_changed = find_changed_images(result, batch)
    assert is_changed.any()
    assert (after > before)[is_changed].all()


def test_zero_head_gives_no_perturbation():
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    for parameter in model.head.parameters():
        torch.nn.init.zeros_(parameter)
    hint_aug = HintAugment(reference, model, p=1)
    assert_equal(hint_aug(batch, labels), batch)
    assert hint_aug.stats.step == hint_aug.stats.margin_share == 0


def test_eps_bounds_the_perturbation_in_pixel_units():
    reference, model = make_model_pair()
    batch, labels = make_correct_batch(model)
    result = HintAugment(reference, model, p=1, eps=1e-4, mean=0.5, std=0.25, margin_share=10)(batch, labels)
    assert (result - batch).abs().max().item() == pytest.approx(4e-4, rel=0.01)


@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
def test_non_finite_image_does_not_affect_the_pixel_range(invalid_value):
    reference, model = make_model_pair()
    batch, labels = make_correct_batch(model)
    expected = HintAugment(reference, model, p=1)(batch[1:], labels[1:])
    batch[0] = batch[0] / 2
    batch[0, 1, 2, 3] = invalid_value
    result = HintAugment(reference, model, p=1)(batch, labels)
    assert_equal(result[0], batch[0])
    assert_perturbations_close(result[1:], expected, batch[1:])


@pytest.mark.parametrize("erased_count", [1, 5, 12])
@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (-1.0, 1.0)])
def test_random_erasing_does_not_widen_the_pixel_range(erased_count, low, high):
    reference, model = make_model_pair()
    batch = torch.empty(12, 3, 32, 32).uniform_(low, high)
    erase = v2.RandomErasing(p=1, scale=(0.05, 0.25), value="random")
    for index in range(erased_count):
        batch[index] = erase(batch[index])
    hint_aug = HintAugment(reference, model, p=1, margin_share=1, low_precision=False)
    result = hint_aug(batch, model(batch).argmax(dim=1))
    assert find_changed_images(result, batch).all()
    # An erased pixel may already be out of range, but must not move further out.
    assert (result >= batch.clamp(max=low) - 1e-6).all()
    assert (result <= batch.clamp(min=high) + 1e-6).all()
    magnitudes = (result - batch).abs().amax(dim=(1, 2, 3)) / (high - low)
    assert hint_aug.stats.step.item() == pytest.approx(magnitudes.mean().item(), rel=0.15)
