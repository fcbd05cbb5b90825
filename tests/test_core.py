"""`compute` has static shapes, reads no value, draws no random number and has no state."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, one_hot

from hintaug_transforms import HintAugment, augment, frozen_reference
from hintaug_transforms.core import compute
from tests.helpers import NUM_CLASSES, assert_equal, make_correct_batch, make_vit
from tests.recording import Recording

BUILDERS = {
    "defaults": lambda reference, model: HintAugment(reference, model),
    "paper": lambda reference, model: HintAugment.paper(reference, model, momentum=0.9),
    "no reference": lambda _, model: HintAugment(None, model, patch_size=8),
    "noise": lambda reference, model: HintAugment(reference, model, objective="noise", selection="random"),
    "chunks": lambda reference, model: HintAugment(reference, model, objective="random", chunk_size=2),
}


def make_lora_model():
    config = LoraConfig(target_modules=["qkv"], modules_to_save=["head"], init_lora_weights=False)
    return get_peft_model(make_vit(), config)


@pytest.fixture
def recorded_calls(monkeypatch):
    """For each call of `compute`: its recording, its tensor arguments and its outputs."""
    calls = []

    def record_compute(plan, inputs, draws, model_kwargs, **options):
        with Recording() as recording:
            outputs = compute(plan, inputs, draws, model_kwargs, **options)
        calls.append((recording, [value for value in (*inputs, *draws) if value is not None], outputs[:-1]))
        return outputs

    monkeypatch.setattr(augment, "compute", record_compute)
    return calls


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_operators_and_shapes_do_not_depend_on_data_draws_or_scalar_options(name, soft, recorded_calls):
    model = make_lora_model()
    hint_aug = BUILDERS[name](frozen_reference(model), model)
    for index in range(6):
        batch, labels = make_correct_batch(model, 5)
        batch[0, 0, 0, 0], labels[1] = (torch.nan, 0.0)[index % 2], index % NUM_CLASSES
        if soft:
            labels = 0.8 * one_hot(labels, NUM_CLASSES) + 0.2 / NUM_CLASSES
        labels[index % 5] = -100
        hint_aug.momentum = index / 10
        hint_aug(batch, labels)
    first, *others = (recording.describe_calls() for recording, _, _ in recorded_calls)
    assert len(first) > 200
    assert [repr(other) == repr(first) for other in others] == [True] * 5
    assert not [
        func for func, *_ in first if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
    ]
    assert hint_aug.stats.step > 0


@pytest.mark.parametrize("name", BUILDERS)
def test_trace_replayed_on_new_inputs_after_an_optimiser_step_equals_eager(name, recorded_calls):
    model = make_lora_model()
    hint_aug = BUILDERS[name](frozen_reference(model), model)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for _ in range(4):
        batch, labels = make_correct_batch(model, 5)
        result = hint_aug(batch.clone(), labels)
        assert (result != batch).any()
        recording, static_inputs, static_outputs = recorded_calls[0]
        _, inputs, expected = recorded_calls[-1]
        expected = [output.clone() for output in expected]
        for target, value in zip(static_inputs, inputs, strict=True):
            target.copy_(value)
        with torch.no_grad():
            recording.replay()
        assert_equal(list(static_outputs), expected)
        cross_entropy(model(result.clone()), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_padding_row_is_unchanged_and_not_counted():
    model = make_lora_model()
    hint_aug, (batch, labels) = HintAugment.paper(frozen_reference(model), model, p=0.5), make_correct_batch(model, 5)
    counts = [int((hint_aug(batch, labels) != batch).flatten(1).any(dim=1).sum()) for _ in range(12)]
    assert set(counts) == {2, 3}
    assert hint_aug.stats.images == sum(counts)
