"""Serialisation of the augmenter: checkpoints, copies and spawned processes."""

import copy
import io
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from timm.utils import ModelEmaV3
from torch import nn

from hintaug_transforms import HintAugment
from tests.helpers import (
    assert_equal,
    assert_perturbations_close,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_pattern,
    make_random_batch,
    make_vit,
)

# Saved by release 0.1.0, after two calls of `HintAugment.paper(..., p=0.5)` on six images of five classes.
FORMAT_1_PATH = Path(__file__).parent / "stored/format_1.pt"
# Saved by release 0.2.0, after two calls of `HintAugment(..., p=1)` on the batch of `make_format_2_run`.
FORMAT_2_PATH = Path(__file__).parent / "stored/format_2.pt"


def resume_from_file(hint_aug, resumed, _):
    torch.save(hint_aug.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return resumed


def resume_from_distributed_checkpoint(hint_aug, resumed, checkpoint_directory):
    dcp.save({"hint_aug": hint_aug}, checkpoint_id=checkpoint_directory)
    dcp.load({"hint_aug": resumed}, checkpoint_id=checkpoint_directory)
    return resumed


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "objective": "confusion"}], ids=str)
@pytest.mark.parametrize(
    "resume",
    [
        resume_from_file,
        resume_from_distributed_checkpoint,
        lambda x, *_: copy.deepcopy(x),
        lambda x, *_: pickle.loads(pickle.dumps(x)),
    ],
    ids=["state_dict", "dcp", "deepcopy", "pickle"],
)
def test_resumed_run_matches_an_uninterrupted_run(resume, options, calls_before, tmp_path):
    pair = make_model_pair()
    uninterrupted = HintAugment(*pair, **options)
    for _ in range(calls_before):
        uninterrupted(*make_correct_batch(pair[1]))
    torch.manual_seed(99)
    resumed = resume(uninterrupted, HintAugment(*pair, **options), tmp_path)
    for batch in [make_correct_batch(pair[1]) for _ in range(3)]:
        assert_perturbations_close(resumed(*batch), uninterrupted(*batch), batch[0], tolerance=0)
    assert_equal(resumed.state_dict(), uninterrupted.state_dict())


def test_format_1_file_loads_completely():
    stored, hint_aug = torch.load(FORMAT_1_PATH, weights_only=True), HintAugment(*make_model_pair(), p=0.5)
    hint_aug.load_state_dict(stored)
    assert_equal(hint_aug.confusion, stored["confusion"])
    assert (hint_aug.stats.images, hint_aug.stats.flagged, hint_aug.stats.step) == (6, pytest.approx(1 / 3), 0)
    saved = hint_aug.state_dict()
    assert (stored["version"], saved["version"]) == (1, 2)
    assert all(torch.equal(saved[key], stored[key]) for key in ("confusion", "totals", "generator"))
    hint_aug(*make_random_batch())
    assert hint_aug.stats.images == 9
    assert hint_aug.state_dict()["reference"].all()


def make_format_2_run():
    reference, model = make_model_pair()
    for parameter in (*reference.parameters(), *model.parameters()):  # exact values, for a portable fingerprint
        parameter.data = (torch.arange(parameter.numel()).view_as(parameter) * 7919 % 61 - 30) / 128
    return HintAugment(reference, model, p=1), make_correct_batch(model)


def test_format_2_file_loads_completely_and_accepts_its_reference():
    stored, (hint_aug, batch) = torch.load(FORMAT_2_PATH, weights_only=True), make_format_2_run()
    hint_aug.load_state_dict(stored)
    assert all(value.any() for value in stored.values())
    assert_equal(hint_aug.state_dict(), stored)
    hint_aug(*batch)
    assert hint_aug.stats.images == 24


def test_format_1_loads_inside_a_parent_and_before_its_first_call():
    stored = torch.load(FORMAT_1_PATH, weights_only=True) | {"confusion": torch.zeros(0, 0), "totals": torch.zeros(3)}
    parent = nn.ModuleDict({"hint_aug": HintAugment.paper(*make_model_pair())})
    parent.load_state_dict({f"hint_aug.{key}": value for key, value in stored.items()})
    assert parent.hint_aug.confusion.shape == (0, 0)
    assert_equal(parent.hint_aug.generator.get_state(), stored["generator"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_format_1_in_a_distributed_checkpoint(tmp_path):
    stored, hint_aug = torch.load(FORMAT_1_PATH, weights_only=True), HintAugment(*make_model_pair())
    dcp.save({"hint_aug": stored}, checkpoint_id=tmp_path)
    dcp.load({"hint_aug": hint_aug}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_equal(hint_aug.confusion, stored["confusion"])
    assert_equal(hint_aug.generator.get_state(), stored["generator"])


@pytest.mark.parametrize("has_external_head", [False, True], ids=["internal head", "external head"])
def test_timm_ema_of_a_module_that_contains_the_augmenter(has_external_head):
    (reference, model), prototypes = make_model_pair(num_classes=0 if has_external_head else 5), torch.randn(32, 5)
    options = {"forward": lambda vit, images: vit(images) @ prototypes, "num_classes": 5} if has_external_head else {}
    parent = nn.ModuleDict({"model": model, "hint_aug": HintAugment(reference, model, **options)})
    ema = ModelEmaV3(parent)
    parent.hint_aug(*make_random_batch())
    model.norm.bias.data += 1
    with assert_unchanged(parent):
        ema.update(parent, step=0)
    assert_equal(ema.module.model.norm.bias, model.norm.bias)


def test_spawned_process_receives_the_state_as_an_argument_and_through_a_queue(tmp_path):
    pair, path = make_model_pair(), tmp_path / "augmenter.pt"
    hint_aug, batch = HintAugment(*pair), make_correct_batch(pair[1])
    hint_aug(*batch)
    # `initargs` are process arguments, which are pickled before the child starts. `submit` uses a queue.
    context = torch.multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=torch.save, initargs=(hint_aug, path)) as executor:
        result = executor.submit(hint_aug, *batch).result(timeout=300)
    expected = hint_aug(*batch)
    assert_perturbations_close(result, expected, batch[0], tolerance=1e-3)
    assert_perturbations_close(torch.load(path, weights_only=False)(*batch), expected, batch[0], tolerance=1e-3)


class LightningClassifier(lightning.LightningModule):
    def __init__(self, model, reference=None):
        super().__init__()
        self.model = model
        if reference is not None:
            self.hint_aug = HintAugment(reference, model)


def test_lightning_checkpoint_without_augmenter_state_loads_strictly(tmp_path):
    (reference, model), path = make_model_pair(), tmp_path / "last.ckpt"
    state = LightningClassifier(model).state_dict()
    torch.save({"state_dict": state, "pytorch-lightning_version": lightning.__version__}, path)
    loaded = LightningClassifier.load_from_checkpoint(path, strict=True, model=make_vit(), reference=reference)
    batch = make_correct_batch(model)
    assert_perturbations_close(loaded.hint_aug(*batch), HintAugment(reference, model)(*batch), batch[0], tolerance=0)


def test_incomplete_state_fails_strict_loading():
    hint_aug = HintAugment(*make_model_pair())
    state = {key: value for key, value in hint_aug.state_dict().items() if key != "confusion"}
    with pytest.raises(RuntimeError, match=r"Missing.*confusion"):
        hint_aug.load_state_dict(state)


def test_checkpoint_with_another_class_count_is_rejected():
    reference, model = make_model_pair()
    seven_class_model = copy.deepcopy(model)
    seven_class_model.reset_classifier(7)
    saved, called, uncalled = (HintAugment.paper(reference, vit) for vit in (seven_class_model, model, model))
    saved(*make_random_batch()), called(*make_random_batch())
    with assert_unchanged(called), pytest.raises(RuntimeError, match=make_pattern("classes", r"\b7\b", r"\b5\b")):
        called.load_state_dict(saved.state_dict())
    uncalled.load_state_dict(saved.state_dict())
    with assert_unchanged(uncalled), pytest.raises(ValueError, match=make_pattern("classes", r"\b7\b", r"\b5\b")):
        uncalled(*make_random_batch())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": torch.tensor(3)}, "(format|version) 3"), ({"extra": torch.ones(1)}, "Unexpected.*extra")],
)
def test_unknown_version_or_key_is_rejected(change, message):
    hint_aug = HintAugment(*make_model_pair())
    with pytest.raises(RuntimeError, match=message):
        hint_aug.load_state_dict({**hint_aug.state_dict(), **change})
