"""`suggest_images` on Gaussian classes."""

import pytest
import torch

from hintaug_transforms.pseudolabel.embedding import Embedding
from hintaug_transforms.pseudolabel.suggestion import suggest_images
from tests.test_labelling import CLASSES, create_inputs


def test_unlabelled_clusters_come_first_and_largest_first(device):
    pool_labels = torch.arange(11).repeat_interleave(torch.tensor([15] * 8 + [10, 30, 20]))
    indices = suggest_images(*create_inputs(pool_labels, noise=0.3, device=device), 3)
    assert indices.device.type == device.type
    assert pool_labels[indices.cpu()].tolist() == [9, 10, 8]


def test_each_suggestion_maximises_the_coverage():
    shots, labels, pool = create_inputs(CLASSES.repeat(10), noise=1.5)
    points = Embedding(shots, pool, len(CLASSES)).anchors.smoothed
    similarities, labelled = (points[len(shots) :] @ points.T).clamp(min=0), list(range(len(shots)))
    for index in suggest_images(shots, labels, pool, 12) + len(shots):
        totals = similarities.maximum(similarities[:, labelled].amax(dim=1, keepdim=True)).sum(dim=0)
        torch.testing.assert_close(totals[index], totals.max())
        labelled.append(int(index))


def test_copies_come_last():
    shots, labels, pool = create_inputs(CLASSES.repeat(4))
    indices = suggest_images(shots, labels, torch.cat([shots, pool, pool]), 1000)
    assert sorted(indices.tolist()) == list(range(72))
    assert sorted(indices[:32].tolist()) == list(range(8, 40))
    assert suggest_images(shots, labels, shots, 2).tolist() == [0, 1]


@pytest.mark.parametrize(("pool_size", "count"), [(0, 3), (1, 3), (5, 0), (5, 5)])
def test_the_count_is_limited_by_the_pool(pool_size, count, device):
    indices = suggest_images(*create_inputs(CLASSES[:pool_size], device=device), count)
    assert indices.dtype == torch.int64
    assert len(indices) == len(indices.unique()) == min(pool_size, count)


def test_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="count must be 0 or more, got -1"):
        suggest_images(*create_inputs(CLASSES), -1)


def test_suggestions_are_independent_of_global_state(device):
    inputs = create_inputs(CLASSES.repeat(15), device=device)
    expected, rng_state = suggest_images(*inputs, 20), torch.get_rng_state()
    with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        actual = suggest_images(*inputs, 20)
    assert torch.equal(actual, expected)
    assert torch.equal(torch.get_rng_state(), rng_state)
