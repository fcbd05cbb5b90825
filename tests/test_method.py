"""The augmenter computes the paper's equations."""

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close
from torchvision.transforms import v2

from hintaug_transforms import HintAugment, functional
from tests import oracle
from tests.helpers import (
    NUM_CLASSES,
    assert_equal,
    assert_perturbations_match,
    find_changed_images,
    make_model_pair,
    make_patch_mask,
    make_random_batch,
    set_bf16_support,
)


def compare_with_oracle(reference, model, batches, **options):
    hint_aug = HintAugment.paper(reference, model, **options)
    confusion, overfit_flags = torch.zeros(NUM_CLASSES, NUM_CLASSES, device=batches[0][0].device), []
    for batch, labels in batches:
        hints, result = hint_aug.inspect(batch, labels), hint_aug(batch, labels)
        expected = oracle.compute_paper_outputs(reference, model, batch, labels, confusion, **options)
        assert_close(hints.reference_scores.flatten(1), torch.stack(expected.reference_scores))
        assert_close(hints.tuned_scores.flatten(1), torch.stack(expected.tuned_scores))
        assert hints.overfit.tolist() == expected.overfit
        assert hints.patches.tolist() == expected.patches
        assert_close(hints.target, torch.stack(expected.target))
        assert_close(hint_aug.confusion, confusion, rtol=1e-4, atol=1e-4)
        assert_perturbations_match(result, expected.images, batch)
        overfit_flags += expected.overfit
    return overfit_flags


@pytest.mark.usefixtures("any_cpu_kernels")
def test_paper_matches_the_equations_in_both_branches(device):
    reference, model = (vit.to(device) for vit in make_model_pair(noise_std=0.012, depth=12))
    batches = [[tensor.to(device) for tensor in make_random_batch(8)] for _ in range(3)]
    assert set(compare_with_oracle(reference, model, batches)) == {True, False}


@pytest.mark.parametrize(
    "options",
    [
        {"query": "cls"},
        {"query": "mean", "threshold": 0.02},
        {"query": 3, "layer": 0},
        {"layer": -1},
        {"num_patches": 5, "eps": 0.2},
        {"objective": "confusion"},
        {"objective": "untargeted"},
        {"strength": "confidence", "eps": 0.05},
        {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25), "eps": 0.05},
    ],
    ids=str,
)
def test_options_match_the_equations(options):
    compare_with_oracle(*make_model_pair(), [make_random_batch(4)], **options)


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ({"global_pool": "avg"}, (3, 32, 32)),
        ({"reg_tokens": 4}, (3, 32, 32)),
        ({"name": "deit_tiny_distilled_patch16_224"}, (3, 32, 32)),
        ({"class_token": False, "global_pool": "map"}, (3, 32, 32)),
        ({"dynamic_img_size": True}, (3, 24, 48)),
        ({"dynamic_img_size": True, "dynamic_img_pad": True}, (3, 27, 35)),
        ({"patch_size": 14, "img_size": 45}, (3, 45, 45)),
        ({"patch_size": 32, "img_size": 96}, (3, 96, 96)),
        ({"patch_size": (4, 8)}, (3, 32, 32)),
        ({"in_chans": 1}, (1, 32, 32)),
        ({"patch_drop_rate": 0.5, "drop_path_rate": 0.5, "attn_drop_rate": 0.5}, (3, 32, 32)),
        ({"qk_norm": True, "init_values": 1.0}, (3, 32, 32)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("any_cpu_kernels")
def test_model_shapes_match_the_equations(overrides, shape):
    reference, model = make_model_pair(**overrides)
    statistics = {"mean": (0.5,) * shape[0], "std": (0.5,) * shape[0]}
    compare_with_oracle(reference, model, [make_random_batch(4, shape)], num_patches=6, **statistics)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.usefixtures("fast_cpu_kernels")
def test_onednn_matmuls_match_the_equations(monkeypatch):
    monkeypatch.setattr("hintaug_transforms.models.cpu.has_slow_mkl", lambda: True)
    monkeypatch.setattr("hintaug_transforms.models.cpu._MIN_ONEDNN_SIZE", 0)
    compare_with_oracle(*make_model_pair(), [make_random_batch(4)])


def test_migration_options_reproduce_version_0_1():
    (reference, model), (batch, _) = make_model_pair(depth=6), make_random_batch()
    labels = model(batch).argmax(dim=1)
    hint_aug = HintAugment(
        reference, model, p=0.5, num_patches=0.75, strength="confidence", cell_sizes=(1,), layer=None, threshold=0.1
    )
    version_0_1_options = {"eps": 0.003, "num_patches": 12, "objective": "untargeted", "strength": "confidence"}
    expected = oracle.compute_paper_outputs(
        reference, model, batch, labels, torch.zeros(NUM_CLASSES, NUM_CLASSES), **version_0_1_options
    )
    result = hint_aug(batch, labels)
    is_selected = find_changed_images(result, batch)
    assert is_selected.sum() == 3
    assert_perturbations_match(result[is_selected], expected.images[is_selected], batch[is_selected])


@pytest.mark.parametrize(("num_patches", "patch_count"), [(1, 1), (1.0, 16), (0.5, 8), (0.001, 1)])
def test_float_num_patches_is_a_fraction(num_patches, patch_count):
    assert HintAugment(*make_model_pair(), num_patches=num_patches).inspect(*make_random_batch()).patches.shape == (
        6,
        patch_count,
    )


def test_confidence_strength_is_the_squared_label_probability():
    logits = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6]]).log()
    assert_close(functional.confidence_strength(logits, torch.tensor([0, 1, 1])), torch.tensor([0.81, 0.01, 0.36]))
    mixed = torch.tensor([[0.4, 0.6]] * 3)
    assert_close(functional.confidence_strength(logits, mixed), torch.tensor([0.25, 0.25, 1.0]))


def test_saturated_softmax_gives_the_correct_perturbation():
    (reference, model), (batch, _) = make_model_pair(), make_random_batch(16)
    model.head.weight.data *= 40
    pixels = batch.clone().requires_grad_()
    logits = model(pixels)
    top = logits.topk(2)
    margin, labels = top.values[:, 0] - top.values[:, 1], top.indices[:, 0]
    is_saturated = (margin > 18) & (margin < 80)
    other_logits = logits.masked_fill(one_hot(labels, NUM_CLASSES).bool(), -torch.inf).logsumexp(dim=1)
    (gradient,) = torch.autograd.grad((other_logits - top.values[:, 0]).sum(), pixels)
    result = HintAugment.paper(reference, model, objective="untargeted", selection="all")(batch, labels)
    assert_perturbations_match(
        result[is_saturated], (batch + 0.002 * gradient.sign())[is_saturated], batch[is_saturated]
    )


@pytest.mark.parametrize("fast_bf16", [False, True])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_low_precision_requires_native_bf16_and_preserves_the_perturbation(fast_bf16, monkeypatch):
    set_bf16_support(monkeypatch, fast_bf16)
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch(64)
    exact, rounded = (
        HintAugment.paper(reference, model, selection="all", low_precision=flag)(batch, labels)
        for flag in (False, True)
    )
    assert torch.equal(exact, rounded) != fast_bf16
    assert_perturbations_match(rounded, exact, batch, min_fraction=0.97)


def test_perturbation_lowers_the_loss_of_eq_7():
    reference, model = make_model_pair()
    batch, labels = make_random_batch(16)
    hint_aug = HintAugment.paper(reference, model)
    target = hint_aug.inspect(batch, labels).target.softmax(dim=1)
    before, after = (cross_entropy(model(x), target, reduction="none") for x in (batch, hint_aug(batch, labels)))
    assert (after < before).all()


def test_random_objective_targets_one_other_class():
    reference, model = make_model_pair()
    batch, labels = make_random_batch(16)
    result = HintAugment.paper(reference, model, objective="random", selection="all")(batch, labels)
    pixels = batch.clone().requires_grad_()
    agreement = []
    for other_class in range(NUM_CLASSES):
        (gradient,) = torch.autograd.grad(cross_entropy(model(pixels), torch.full_like(labels, other_class)), pixels)
        agreement.append(((batch - result).sign() == gradient.sign()).float().mean(dim=(1, 2, 3)))
    best = torch.stack(agreement).max(dim=0)
    assert (best.values > 0.995).all()
    assert (best.indices != labels).all()
    assert len(((best.indices - labels) % NUM_CLASSES).unique()) > 1


def test_noise_objective_keeps_the_magnitude_and_the_patches():
    pair, (batch, labels) = make_model_pair(), make_random_batch()
    perturbation, noise = (
        HintAugment.paper(*pair, objective=name)(batch, labels) - batch for name in ("softmax", "noise")
    )
    assert perturbation.any()
    assert_close(noise.abs(), perturbation.abs())
    assert 0.4 < (noise.sign() == perturbation.sign())[perturbation != 0].float().mean() < 0.6


@pytest.mark.parametrize(
    ("options", "patch_count"), [({"selection": "random", "num_patches": 2}, 2), ({"selection": "all"}, 16)]
)
def test_random_and_all_selection(options, patch_count):
    pair, (batch, labels) = make_model_pair(), make_random_batch(32)
    hint_aug = HintAugment.paper(*pair, **options)
    hints = hint_aug.inspect(batch, labels)
    assert [len(set(row)) for row in hints.patches.tolist()] == [patch_count] * 32
    assert len(hints.patches.unique()) > 12
    assert_equal(hint_aug(batch, labels) != batch, make_patch_mask(hints, batch).expand_as(batch))


def test_patch_transform_gets_pixels_from_0_to_1():
    pair, (batch, labels) = make_model_pair(), make_random_batch()
    hint_aug = HintAugment.paper(*pair, patch_transform=v2.RandomInvert(p=1), num_patches=2)
    mask = make_patch_mask(hint_aug.inspect(batch, labels), batch)
    assert_close(hint_aug(batch, labels), torch.where(mask, -batch, batch))


@pytest.mark.parametrize("momentum", [None, 0.5])
def test_one_hot_labels_equal_indices(momentum):
    pair = make_model_pair()
    hard, soft = (HintAugment.paper(*pair, momentum=momentum) for _ in range(2))
    for batch_size in (6, 1, 2, 6):
        batch, labels = make_random_batch(batch_size)
        assert_perturbations_match(soft(batch, one_hot(labels, NUM_CLASSES)), hard(batch, labels), batch)
    assert_close(soft.confusion, hard.confusion)


def test_soft_labels_and_momentum_weight_the_confusion():
    reference, model = make_model_pair()
    hint_aug = HintAugment.paper(reference, model, momentum=0.9)
    expected = torch.zeros(NUM_CLASSES, NUM_CLASSES)
    for _ in range(3):
        batch, weights = make_random_batch()[0], torch.randn(6, NUM_CLASSES).softmax(dim=1)
        logits = model(batch).detach()
        update = sum(torch.outer(row - row.min(), weight) for row, weight in zip(logits, weights, strict=True))
        assert_close(functional.confusion_update(logits, weights), update)
        expected = expected * 0.9 ** weights.sum(dim=0) + update
        target = (expected @ weights.T).T * (1 - weights)
        assert_close(hint_aug.inspect(batch, weights).target, target / target.sum(dim=1, keepdim=True))
        hint_aug(batch, weights)
        assert_close(hint_aug.confusion, expected)


def test_zero_head_gives_a_uniform_target_and_no_perturbation():
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    for parameter in model.head.parameters():
        torch.nn.init.zeros_(parameter)
    hint_aug = HintAugment.paper(reference, model)
    assert_close(hint_aug.inspect(batch, labels).target, (1 - one_hot(labels, NUM_CLASSES)) / (NUM_CLASSES - 1))
    assert_equal(hint_aug(batch, labels), batch)


def test_stats_are_running_means():
    hint_aug = HintAugment.paper(*make_model_pair(noise_std=0.01))
    batches = [make_random_batch(batch_size) for batch_size in (9, 2)]
    hints = [hint_aug.inspect(*batch) for batch in batches]
    for batch in batches:
        hint_aug(*batch)
    assert hint_aug.stats.images == 11
    assert_close(hint_aug.stats.flagged, torch.cat([h.overfit for h in hints]).float().mean())
    assert_close(hint_aug.stats.divergence, torch.cat([h.divergence for h in hints]).mean())
    hint_aug.reset_stats()
    assert hint_aug.stats.images == hint_aug.stats.flagged == 0
