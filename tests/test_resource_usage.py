"""Memory usage and compute cost. Cost is measured in FLOPs, because timing tests are flaky."""

import gc
from unittest.mock import MagicMock

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import measure_peak_bytes
from benchmarks.tuning import TUNINGS
from hintaug_transforms import HintAugment, frozen_reference
from tests.helpers import (
    assert_equal,
    find_changed_images,
    make_correct_batch,
    make_model_pair,
    make_pattern,
    make_random_batch,
    make_vit,
    set_bf16_support,
)

CPU = torch.device("cpu")


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def measure_live_objects():
    objects = gc.get_objects()
    return len(objects), sum(item.nbytes for item in objects if type(item) is torch.Tensor)


def test_memory_is_constant_over_2000_calls():
    hint_aug, batch = HintAugment.paper(*make_model_pair(depth=1)), make_random_batch(2)
    hint_aug(*batch)
    gc.collect()
    gc.disable()  # tensors in a reference cycle count as a leak
    try:
        objects, tensor_bytes = measure_live_objects()
        for _ in range(2000):
            hint_aug(*batch)
        assert measure_live_objects()[1] == tensor_bytes
    finally:
        gc.enable()
    gc.collect()
    assert measure_live_objects()[0] < objects + 500


@pytest.fixture
def countable_matmuls(monkeypatch):
    """FlopCounterMode has no formula for oneDNN's matmul, and its module hooks do not support autograd.grad."""
    monkeypatch.setattr("torch.utils.flop_counter.ModuleTracker", lambda: MagicMock(parents={"Global"}))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.mark.usefixtures("countable_matmuls", "any_cpu_kernels")
def test_flops_are_linear_in_batch_size():
    hint_aug = HintAugment.paper(*make_model_pair())
    hint_aug(*make_random_batch())
    small, large = (
        count_flops(lambda batch_size=batch_size: hint_aug(*make_random_batch(batch_size))) for batch_size in (16, 160)
    )
    assert large / small == pytest.approx(10, rel=0.01)


@pytest.mark.usefixtures("countable_matmuls", "fast_cpu_kernels")
@pytest.mark.parametrize(("p", "max_forward_passes"), [(1.0, 2.4), (0.25, 0.6)])
def test_flops_are_within_the_forward_pass_budget(p, max_forward_passes):
    (reference, model), (batch, labels) = make_model_pair(depth=12, embed_dim=64), make_random_batch(8)
    hint_aug = HintAugment.paper(reference, model, p=p)
    hint_aug(batch, labels)
    assert count_flops(lambda: hint_aug(batch, labels)) <= max_forward_passes * count_flops(lambda: model(batch))


def apply_linear_probing(vit):
    vit.requires_grad_(False).head.requires_grad_(True)
    return vit


def unfreeze_last_blocks(vit):
    apply_linear_probing(vit).blocks[-3:].requires_grad_(True)
    return vit


def enable_checkpointing(vit):
    vit.set_grad_checkpointing()
    return vit


@pytest.mark.parametrize(
    "tune", [*TUNINGS.values(), apply_linear_probing, unfreeze_last_blocks, enable_checkpointing, lambda vit: vit]
)
def test_peak_memory_is_at_most_that_of_a_training_step(tune):
    vit, (batch, labels) = (
        make_vit(depth=12, embed_dim=192, img_size=64, patch_size=16),
        make_random_batch(32, (3, 64, 64)),
    )
    reference = frozen_reference(vit)
    model = tune(vit)
    hint_aug = HintAugment.paper(reference, model)
    hint_aug(batch, labels)
    training_step_bytes = measure_peak_bytes(lambda: cross_entropy(model(batch), labels).backward(), CPU)
    assert measure_peak_bytes(lambda: hint_aug(batch, labels), CPU) <= 1.001 * training_step_bytes


@pytest.mark.parametrize("tune", [TUNINGS["lora"], apply_linear_probing])
def test_bfloat16_peak_memory_is_at_most_that_of_a_training_step(tune, monkeypatch):
    set_bf16_support(monkeypatch, True)
    vit, (batch, labels) = make_vit(depth=12, embed_dim=384, img_size=64), make_random_batch(32, (3, 64, 64))
    hint_aug = HintAugment(frozen_reference(vit), model := tune(vit))
    hint_aug(batch, labels)
    training_step_bytes = measure_peak_bytes(lambda: cross_entropy(model(batch), labels).backward(), CPU)
    assert measure_peak_bytes(lambda: hint_aug(batch, labels), CPU) <= training_step_bytes


def test_chunk_size_bounds_peak_memory():
    pair, batch = make_model_pair(depth=6), make_random_batch(64)
    unchunked, chunked = (HintAugment.paper(*pair, chunk_size=size) for size in (None, 8))
    unchunked(*batch), chunked(*batch)
    assert measure_peak_bytes(lambda: chunked(*batch), CPU) < measure_peak_bytes(lambda: unchunked(*batch), CPU) / 4


def test_call_memory_is_not_quadratic_in_num_classes():
    num_classes = 21_843
    hint_aug, (batch, labels) = (
        HintAugment.paper(*make_model_pair(num_classes=num_classes)),
        make_random_batch(4, num_classes=num_classes),
    )
    hint_aug(batch, labels), hint_aug(batch, labels)
    soft = torch.nn.functional.one_hot(labels, num_classes).float()
    for label_format in (labels, (soft + soft.roll(1, 0)) / 2):
        assert measure_peak_bytes(lambda label_format=label_format: hint_aug(batch, label_format), CPU) < 20e6
    assert hint_aug.confusion[:, labels[0]].sum() > 0


def test_defaults_support_100_000_classes():
    reference, model = make_model_pair(num_classes=100_000)
    hint_aug, (batch, labels) = HintAugment(reference, model, p=1), make_correct_batch(model, 4)
    assert measure_peak_bytes(lambda: [hint_aug(batch, labels) for _ in range(3)], CPU) < 60e6
    assert find_changed_images(hint_aug(batch, labels), batch).all()
    assert sum(value.nbytes for value in hint_aug.state_dict().values()) < 10_000
    with pytest.raises(ValueError, match=make_pattern("confusion", "32,?768")):
        hint_aug.confusion  # noqa: B018


def test_large_unused_confusion_is_allocated_lazily():
    pair, batches = make_model_pair(num_classes=3000), [make_random_batch(4, num_classes=9) for _ in range(3)]
    lazy, eager = (HintAugment(*pair, p=1, momentum=0.5, objective=name) for name in ("untargeted", "confusion"))
    assert measure_peak_bytes(lambda: [lazy(*batch) for batch in batches], CPU) < 3000**2
    for batch in batches:
        eager(*batch)
    assert eager.confusion.any()
    assert_equal(lazy.confusion, eager.confusion)
