"""`label_pool` on Gaussian classes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hintaug_transforms.pseudolabel import embedding
from hintaug_transforms.pseudolabel.labelling import label_pool

WIDTH = 48
CENTRES = torch.randn(400, WIDTH, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(8)


def create_features(labels, noise=0.5):
    return CENTRES[labels] + noise * torch.randn(len(labels), WIDTH)


def create_inputs(pool_labels, labels=CLASSES, noise=0.5, device="cpu"):
    inputs = create_features(labels, noise), labels, create_features(pool_labels, noise)
    return [tensor.to(device) for tensor in inputs]


def compute_shares(result, pool_labels):
    """The shares of the pool that are added with a correct and with a wrong label."""
    is_correct, is_added = result.predictions.cpu() == pool_labels, result.is_added.cpu()
    return float((is_added & is_correct).float().mean()), float((is_added & ~is_correct).float().mean())


def assert_same_result(actual, expected):
    torch.testing.assert_close(vars(actual) | {"reasons": 0}, vars(expected) | {"reasons": 0}, atol=0, rtol=0)
    assert actual.reasons == expected.reasons


@pytest.mark.parametrize("shot_count", [1, 4])
@pytest.mark.parametrize(
    ("pool_labels", "min_correct", "max_wrong"),
    [
        pytest.param(CLASSES.repeat(15), 0.98, 0, id="clean"),
        pytest.param(
            CLASSES.repeat_interleave(torch.tensor([60, 40, 25, 16, 11, 7, 5, 3])), 0.85, 0.02, id="long tail"
        ),
        pytest.param(CLASSES[1:].repeat(15), 0.95, 0, id="one class missing"),
        pytest.param(CLASSES[4:].repeat(15), 0.6, 0, id="half missing"),
        pytest.param(torch.arange(16).repeat(15), 0.45, 0.03, id="half foreign"),
        pytest.param(torch.arange(8, 16).repeat(15), 0, 0, id="all foreign"),
        pytest.param(torch.arange(8, 40).repeat(70), 0, 0, id="large and foreign"),
    ],
)
def test_each_kind_of_pool_adds_correct_labels(pool_labels, min_correct, max_wrong, shot_count, device):
    result = label_pool(*create_inputs(pool_labels, CLASSES.repeat(shot_count), device=device))
    correct_share, wrong_share = compute_shares(result, pool_labels)
    assert correct_share >= min_correct
    assert wrong_share <= max_wrong
    assert set(result.reasons) == set(CLASSES.tolist()) - set(result.predictions[result.is_added].tolist())
    assert {result.predictions.device.type, result.confidence.device.type, result.is_added.device.type} == {device.type}


@pytest.mark.parametrize("labels", [[0, 1], [0] + [1] * 60, [2, 0, 1, 0]], ids=["two", "unequal", "unsorted"])
def test_any_arrangement_of_shots_is_accepted(labels):
    pool_labels = torch.tensor(labels).unique().repeat(20)
    assert compute_shares(label_pool(*create_inputs(pool_labels, torch.tensor(labels))), pool_labels)[0] > 0.9


def test_check_pool_false_overrides_a_rejection():
    inputs = create_inputs(torch.arange(8, 16).repeat(15))
    checked, unchecked = label_pool(*inputs), label_pool(*inputs, check_pool=False)
    assert any("appears to lack" in reason for reason in checked.reasons.values())
    assert unchecked.is_added.float().mean() >= 0.5
    assert set(unchecked.reasons) == set(CLASSES.tolist()) - set(unchecked.predictions.tolist())
    assert torch.equal(unchecked.predictions, checked.predictions)


@pytest.mark.parametrize("kind", ["twice", "nine times", "burst", "shots"])
def test_copies_do_not_change_the_result(kind, device):
    shots, labels, pool = create_inputs(CLASSES.repeat(12), noise=1.0, device=device)
    burst = pool[:1] + 0.05 * torch.randn(40, WIDTH).to(device)
    copies = {"twice": pool, "nine times": pool.repeat(8, 1), "burst": burst, "shots": shots}[kind]
    expected, actual = label_pool(shots, labels, pool), label_pool(shots, labels, torch.cat([pool, copies]))
    assert expected.is_added.float().mean() > 0.8
    assert torch.equal(actual.is_added[: len(pool)], expected.is_added)
    torch.testing.assert_close(actual.confidence[: len(pool)], expected.confidence, atol=1e-3, rtol=0)
    originals = torch.cdist(copies, torch.cat([shots, pool])).argmin(dim=1)
    assert torch.equal(actual.predictions[len(pool) :], torch.cat([labels, expected.predictions])[originals])
    assert actual.is_added[len(pool) :].sum() <= 3 * len(originals[originals >= len(shots)].unique())


def test_accuracy_rises_with_confidence():
    pool_labels = CLASSES.repeat(60)
    result = label_pool(*create_inputs(pool_labels, noise=2.0))
    accuracies = (result.predictions == pool_labels)[result.confidence.argsort()].view(4, -1).float().mean(dim=1)
    assert accuracies[3] > accuracies[1] > accuracies[0]
    assert accuracies[3] - accuracies[0] > 0.2
    assert 0 <= result.confidence.min() < result.confidence.max() <= 1


def test_a_large_pool_is_added_with_no_cap_per_class(device):
    pool_labels = torch.arange(5).repeat_interleave(2000)
    result = label_pool(*create_inputs(pool_labels, torch.arange(5), device=device))
    assert compute_shares(result, pool_labels)[0] > 0.99


def test_more_classes_than_features_are_labelled(device):
    pool_labels = torch.arange(200).repeat(8)
    result = label_pool(*create_inputs(pool_labels, torch.arange(200), noise=0.3, device=device))
    assert compute_shares(result, pool_labels)[0] > 0.9


def test_operation_count_is_linear_in_the_pool_size(monkeypatch):
    monkeypatch.setattr(embedding, "_SAMPLE_SIZE", 200)
    counts = []
    for class_size in (50, 500):
        with FlopCounterMode(display=False) as counter:
            label_pool(*create_inputs(CLASSES.repeat(class_size)))
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1] <= 12 * counts[0]


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_a_tiny_pool_gets_predictions(size, device):
    result = label_pool(*create_inputs(CLASSES[:size], noise=0.3, device=device))
    assert result.predictions.tolist() == CLASSES[:size].tolist()
    assert (result.predictions.dtype, result.confidence.dtype) == (torch.int64, torch.float32)
    assert result.confidence.isfinite().sum() == len(result.is_added) == size
    assert set(result.reasons) >= set(CLASSES[size:].tolist())


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_features_add_nothing(value):
    result = label_pool(torch.full((4, WIDTH), value), torch.arange(4), torch.full((50, WIDTH), value))
    assert not result.is_added.any()
    assert result.confidence.isfinite().all()
    assert len(result.reasons) == 4


def test_the_result_is_independent_of_global_state(device):
    shots, labels, pool = create_inputs(CLASSES.repeat(15), noise=1.2, device=device)
    expected, rng_state = label_pool(shots, labels, pool), torch.get_rng_state()
    for context in (torch.autocast(device.type, torch.bfloat16), torch.device("meta"), torch.inference_mode()):
        with context:
            actual = label_pool(shots, labels, pool)
        assert_same_result(actual, expected)
    torch.set_default_dtype(torch.float64)
    try:
        actual = label_pool(shots.double(), labels.cpu().int(), pool.double().requires_grad_())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_result(actual, expected)
    assert not actual.confidence.requires_grad
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(3, WIDTH), "labelled_features and labels must have shapes"),
        (1, CLASSES + 1, "labels must contain each index"),
        (1, CLASSES * 0, "labels must contain each index"),
        (2, torch.zeros(3, 5), r"pool_features must have shape \(images, 48\)"),
        (2, torch.zeros(3, WIDTH).fill_diagonal_(torch.nan), "pool_features must be finite"),
    ],
)
def test_an_invalid_argument_is_named(index, value, message):
    inputs = create_inputs(CLASSES)
    inputs[index] = value
    with pytest.raises(ValueError, match=message):
        label_pool(*inputs)
