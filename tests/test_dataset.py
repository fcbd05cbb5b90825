"""`HintedDataset`: its items, its warnings and its side effects."""

import copy
import gc
import pickle
import re
import warnings
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

from hintaug_transforms import HintedDataset
from hintaug_transforms.pseudolabel import dataset as dataset_module
from hintaug_transforms.pseudolabel.mixing import create_item_indices
from tests.pool_helpers import (
    POOL_LABELS,
    create_dataset,
    create_images,
    create_pixel_network,
    create_shots,
    create_vit,
    get_state,
    write_directories,
)


@pytest.mark.parametrize("shot_labels", [(0, 1, 2), (7, 3), (0, 0, 1, 1, 2, 2)])
def test_pool_gets_its_classes(shot_labels, device):
    expected = torch.tensor(shot_labels * 12)
    with warnings.catch_warnings(action="error", category=UserWarning):
        train = create_dataset(
            create_shots(shot_labels), create_images(expected.tolist()), create_pixel_network().to(device)
        )
    is_added = train.labels != -100
    assert is_added.float().mean() > 0.8
    assert_close(train.labels[is_added], expected[is_added])
    assert_close(train.predictions, expected)
    assert f"{len(shot_labels)} labelled, {int(is_added.sum())} of {len(expected)} unlabelled added" in repr(train)


def test_labeller_gets_the_reference_device_and_the_override(device, monkeypatch):
    calls, label_pool = [], dataset_module.label_pool

    def record_call(*tensors, check_pool):
        calls.append(({tensor.device.type for tensor in tensors}, check_pool))
        return label_pool(*tensors, check_pool=check_pool)

    monkeypatch.setattr(dataset_module, "label_pool", record_call)
    create_dataset(reference=create_pixel_network().to(device), check_pool=False).relabel({0: 0})
    assert calls == [({device.type}, False)] * 2


def test_items_are_transformed_images_with_their_labels():
    shots, pool = create_shots(), create_images(POOL_LABELS)
    train = create_dataset(shots, pool, transform=lambda image: image.tobytes())
    expected = {image.tobytes(): label for image, label in [*shots, *zip(pool, train.labels.tolist(), strict=True)]}
    assert dict(iter(train)) == {image: label for image, label in expected.items() if label != -100}
    assert {type(label) for _, label in train} == {int}


@given(counts=st.lists(st.tuples(st.integers(1, 200), st.integers(0, 5), st.integers(0, 300)), min_size=2, max_size=6))
def test_items_cover_all_images_and_are_proportional_to_their_count(counts):
    shots, corrected, added = (torch.repeat_interleave(torch.tensor(column)) for column in zip(*counts, strict=True))
    labels = torch.cat([shots, corrected, added, torch.tensor([-100])])
    is_given = torch.arange(len(labels)) < len(shots) + len(corrected)
    items = create_item_indices(labels, is_given, shots)
    assert items.unique().tolist() == list(range(len(labels) - 1))
    assert len(items) <= 4 * (len(labels) - 1)
    assert (2 * labels[items[is_given[items]]].bincount() >= labels[items].bincount()).all()


def test_classes_keep_the_proportions_of_the_shots():
    shots = torch.tensor([0, 1, 1, 2])
    labels = torch.cat([shots, torch.tensor([0] * 10 + [1] * 25 + [2] * 7)])
    items = create_item_indices(labels, torch.arange(len(labels)) < 4, shots)
    assert labels[items].bincount().tolist() == [25, 50, 25]


def test_one_shot_against_many_does_not_multiply_the_length():
    shots = torch.tensor([0] + [1] * 200)
    labels = torch.cat([shots, torch.tensor([0] * 50 + [1] * 75)])
    assert len(create_item_indices(labels, torch.arange(326) < 201, shots)) <= 4 * 326


def test_empty_pool_warns_and_gives_the_labelled_set(tmp_path):
    (tmp_path / "notes.txt").write_text("no image")
    shots = create_shots([1, 0, 1])
    for pool in ([], tmp_path):
        with pytest.warns(UserWarning, match="any class: unlabelled has no readable image") as caught:
            train = create_dataset(shots, pool)
        assert caught[0].filename.endswith("pool_helpers.py")
        assert "no readable image" in repr(train)
        assert (list(train), train.predictions.shape, train.suggest(3).tolist()) == (shots, (0,), [])


def test_class_without_additions_is_named_with_its_reason(monkeypatch):
    label_pool = dataset_module.label_pool

    def reject_last_class(*tensors, check_pool):
        result = label_pool(*tensors, check_pool=check_pool)
        is_added = result.is_added & (result.predictions != 2)
        return type(result)(result.predictions, result.confidence, is_added, {2: "it is rejected"})

    monkeypatch.setattr(dataset_module, "label_pool", reject_last_class)
    shots = [(image, 3 * label) for image, label in create_shots()]
    with pytest.warns(UserWarning, match="to class 6: it is rejected"):
        train = create_dataset(shots)
    assert train.reasons == {6: "it is rejected"}
    assert "to class 6: it is rejected" in repr(train)
    assert train.predictions[-1] == 6


@pytest.mark.parametrize("method", ["in place", "numpy", "assignment"])
def test_edits_of_labels_are_applied_and_survive_relabel(method):
    with torch.inference_mode():
        train = create_dataset(transform=lambda image: image.tobytes())
    train.relabel({2: -100})
    labels = {"in place": train.labels, "numpy": train.labels.numpy(), "assignment": train.labels.tolist()}[method]
    labels[0], labels[1], labels[2] = -100, 2, 1
    if method == "assignment":
        train.labels = labels
    for _ in range(2):
        items = dict(iter(train))
        assert [items.get(train.unlabelled[index].tobytes()) for index in range(3)] == [None, 2, 1]
        assert train.statuses[:3] == ["excluded", "corrected", "corrected"]
        train.relabel({20: 1})


def test_invalid_edit_of_labels_is_refused():
    train = create_dataset()
    train.labels[5] = 9
    with pytest.raises(ValueError, match=r"Pool image 5 .* got 9"):
        len(train)
    train.labels = train.labels[:3]
    with pytest.raises(ValueError, match=r"labels must have the shape \(36,\)"):
        train[0]


def test_pickled_copy_gives_the_same_items_in_a_worker(tmp_path):
    train = create_dataset(*write_directories(tmp_path), transform=to_tensor)
    loader = DataLoader(pickle.loads(pickle.dumps(train)), batch_size=8, num_workers=1)
    assert Counter(label for _, labels in loader for label in labels.tolist()) == Counter(label for _, label in train)


@pytest.mark.filterwarnings("ignore:No image was added")
def test_reference_and_random_state_are_unchanged_and_not_retained(device):
    model = create_vit(drop_rate=0.5).to(device)
    expected, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    train = HintedDataset(model, create_shots(), create_images(POOL_LABELS))
    assert_close((model.state_dict(), torch.get_rng_state()), (expected, random_state), rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None
    assert len(train.predictions) == len(POOL_LABELS)


def test_result_does_not_depend_on_the_global_seed():
    def add_noise(image):
        return to_tensor(image) + 0.1 * torch.randn(3, 4, 4)

    first = get_state(create_dataset(preprocess=add_noise))
    torch.manual_seed(1)
    assert get_state(create_dataset(preprocess=add_noise)) == first


@pytest.mark.filterwarnings("ignore")
def test_trainer_recipe_of_the_manual_trains(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/unlabelled.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), variables := {})
    assert variables["trainer"].state.global_step == 4
    assert variables["model"].classifier.bias.any()
