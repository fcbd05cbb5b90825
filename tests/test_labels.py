"""Label formats: class indices, soft labels, ignored labels, binary and multilabel targets."""

import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch import nn
from torch.nn.functional import cross_entropy, one_hot, pad
from torchvision.transforms import v2

from hintaug_transforms import HintAugment
from tests.helpers import (
    NUM_CLASSES,
    assert_equal,
    assert_perturbations_close,
    find_changed_images,
    make_correct_batch,
    make_model_pair,
    make_random_batch,
)

PRESETS = pytest.mark.parametrize("constructor", [HintAugment, HintAugment.paper], ids=["default", "paper"])


@PRESETS
@pytest.mark.parametrize(
    "convert", [lambda y: y[:, None], torch.Tensor.byte, torch.Tensor.int], ids=["column", "uint8", "int32"]
)
def test_class_index_formats_are_equivalent(constructor, convert):
    pair = make_model_pair()
    batch, labels = make_correct_batch(pair[1])
    assert_perturbations_close(
        constructor(*pair)(batch, convert(labels)), constructor(*pair)(batch, labels), batch, tolerance=0
    )


@pytest.mark.parametrize("smoothing", [0, 0.1, 0.7])
def test_label_smoothing_does_not_change_the_perturbation(smoothing):
    pair = make_model_pair()
    batch, labels = make_correct_batch(pair[1])
    smoothed = one_hot(labels, NUM_CLASSES) * (1 - smoothing) + smoothing / NUM_CLASSES
    assert_perturbations_close(HintAugment(*pair)(batch, smoothed), HintAugment(*pair)(batch, labels), batch)


@PRESETS
@pytest.mark.parametrize("soft", [False, True])
def test_ignored_label_changes_neither_its_image_nor_the_state(constructor, soft):
    pair = make_model_pair()
    batch, labels = make_correct_batch(pair[1])
    batch[0], labels = batch[0] / 2, one_hot(labels, NUM_CLASSES).float() if soft else labels
    labels[0] = -100
    with_ignored, without_ignored = constructor(*pair, p=1), constructor(*pair, p=1)
    result = with_ignored(batch, labels)
    assert_equal(result[0], batch[0])
    assert_perturbations_close(result[1:], without_ignored(batch[1:], labels[1:]), batch[1:])
    torch.testing.assert_close(with_ignored.confusion, without_ignored.confusion)
    assert with_ignored.stats.images == 7


@PRESETS
@pytest.mark.parametrize("squeezed", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
@pytest.mark.parametrize("column", [False, True])
def test_single_logit_is_binary_classification(constructor, squeezed, dtype, column):
    (reference, model), batch = make_model_pair(num_classes=1), make_random_batch(8)[0]
    model.head.bias.data -= model(batch).mean().item()
    labels = (model(batch)[:, 0] > 0).long()
    expected = constructor(reference, model, forward=lambda vit, images: pad(vit(images), (1, 0)))(batch, labels)
    model = nn.Sequential(model, nn.Flatten(0)) if squeezed else model
    converted_labels = (labels[:, None] if column else labels).to(dtype)
    assert_perturbations_close(constructor(reference, model)(batch, converted_labels), expected, batch)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_multilabel_reduces_the_smallest_margin_by_margin_share(dtype):
    (reference, model), batch = make_model_pair(), make_random_batch(16)[0]
    labels = model(batch) > 0
    labels[0, 2] = ~labels[0, 2]
    result = HintAugment(reference, model, multilabel=True, p=1, margin_share=0.2)(batch, labels.to(dtype))
    before, after = ((model(images) * (2 * labels - 1)).amin(dim=1)[1:] for images in (batch, result))
    assert find_changed_images(result, batch).tolist() == [False] + [True] * 15
    assert (after < before).all()
    assert (after / before).median().item() == pytest.approx(0.8, abs=0.04)


def test_ignored_multilabel_entry_has_no_effect():
    (reference, model), batch = make_model_pair(), make_random_batch()[0]
    labels = (model(batch) > 0).long()
    without_first_label = HintAugment(reference, model, multilabel=True, forward=lambda vit, images: vit(images)[:, 1:])
    expected = without_first_label(batch, labels[:, 1:])
    labels[:, 0] = -100
    assert_perturbations_close(HintAugment(reference, model, multilabel=True)(batch, labels), expected, batch)


@pytest.mark.parametrize("row", [[1, 1, 0, 0, 0], [0, 0, 0, 0, 0]])
def test_multi_hot_labels_require_the_multilabel_option(row):
    hint_aug, (batch, labels) = HintAugment(*make_model_pair()), make_random_batch(2)
    hint_aug(batch, labels)
    with pytest.raises(ValueError, match="multilabel=True"):
        hint_aug(batch, torch.tensor([[0, 1, 0, 0, 0], row]))


BINARY_MIXES = {
    "MixUp": v2.MixUp(num_classes=2),
    "CutMix": v2.CutMix(num_classes=2),
    "smoothed MixUp": Mixup(mixup_alpha=1, label_smoothing=0.1, num_classes=2, mode="elem"),
    "smoothed CutMix": Mixup(mixup_alpha=0, cutmix_alpha=1, label_smoothing=0.2, num_classes=2, mode="elem"),
}


@pytest.mark.parametrize("mix_name", BINARY_MIXES)
@pytest.mark.parametrize("num_logits", [1, 2])
def test_mixed_labels_of_two_classes_never_lower_the_loss(mix_name, num_logits):
    np.random.seed(0)
    reference, model = (vit.double() for vit in make_model_pair(num_classes=num_logits))

    def compute_logits(images):
        return pad(model(images), (2 - num_logits, 0)).detach()

    images = make_random_batch(24)[0].double()
    model.head.weight.data *= 8
    model.head.bias.data -= model(images).mean(dim=0).detach()  # balances the two classes
    hint_aug = HintAugment(reference, model, p=1, margin_share=0.05)
    for _ in range(3):
        batch, weights = BINARY_MIXES[mix_name](images.clone(), compute_logits(images).argmax(dim=1))
        result = hint_aug(batch, weights[:, 1] if num_logits == 1 else weights)
        before, after = (cross_entropy(compute_logits(x), weights.double(), reduction="none") for x in (batch, result))
        assert (after > before).any()
        assert (after >= before - 1e-9).all()
