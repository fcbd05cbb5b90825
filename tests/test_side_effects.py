"""A call has no side effects on the model or the thread, and reflects later changes to the model."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hintaug_transforms
from benchmarks.measure import measure_peak_bytes
from hintaug_transforms import HintAugment, frozen_reference
from tests.helpers import (
    LambdaModule,
    assert_perturbations_close,
    assert_perturbations_match,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_pattern,
    make_random_batch,
    make_vit,
)
from tests.test_models import from_transformers

PACKAGE_DIRECTORY = str(Path(hintaug_transforms.__file__).parent)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_call_is_rejected_but_inspect_and_preview_are_allowed(mode):
    reference, model = make_model_pair()
    hint_aug, (batch, labels) = HintAugment(reference, model.eval(), p=1), make_correct_batch(model)
    with mode(), assert_unchanged(hint_aug):
        for call in (hint_aug, hint_aug.as_transform()):
            with pytest.raises(RuntimeError, match=r"hint_aug\.eval\(\)"):
                call(batch, labels)
        hint_aug.inspect(batch, labels)
        previewed = hint_aug.preview(batch, labels)[1]
        assert hint_aug.eval()(batch, labels) is batch
        hint_aug.train()
    # Eval mode with gradients enabled counts as training.
    assert_perturbations_close(hint_aug(batch, labels), previewed, batch, tolerance=0)


@pytest.mark.usefixtures("fast_cpu_kernels")
@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize("name", ["blocks.2.attn.proj", "blocks.2.mlp", "blocks.2"])
def test_user_hooks_receive_correct_outputs(name, added_later):
    (reference, model), (batch, labels), hook_outputs = make_model_pair(), make_random_batch(), []
    hint_aug = HintAugment.paper(reference, model)
    if added_later:
        hint_aug(batch, labels)
    model.get_submodule(name).register_forward_hook(lambda _, args, output: hook_outputs.append(output.detach()))
    hint_aug(batch, labels)
    model(batch)
    torch.testing.assert_close(hook_outputs[-2], hook_outputs[-1])


def forward_with_pooling(module, images):
    tokens = module.vit.forward_features(images)
    return module.vit.head(module.pool(tokens))


@pytest.mark.usefixtures("any_cpu_kernels")
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "pool", lambda tokens: tokens[:, 1:].mean(dim=1)),
        lambda model: setattr(model, "pool", lambda tokens: tokens[:, 3]),
        lambda model: setattr(model, "pool", lambda tokens: tokens[:, 0] + tokens.amax(dim=1)),
    ],
    ids=["mean", "another token", "both"],
)
def test_pooling_change_after_the_first_call_takes_effect(change):
    reference, (batch, labels) = make_vit(), make_random_batch()
    model = LambdaModule(forward_with_pooling, vit=copy.deepcopy(reference), pool=lambda tokens: tokens[:, 0])
    hint_aug = HintAugment.paper(reference, model, objective="untargeted", selection="all")
    hint_aug(batch, labels)
    change(model)
    pixels = batch.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(pixels), labels), pixels)
    assert_perturbations_match(hint_aug(batch, labels), batch + 0.002 * gradient.sign(), batch)


@pytest.mark.usefixtures("any_cpu_kernels")
@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing_stays_enabled_with_dropout_disabled(reentrant):
    baseline = from_transformers("ViTForImageClassification", "ViTConfig", hidden_dropout_prob=0.5).train()
    reference, checkpointed, (batch, labels) = (
        frozen_reference(baseline),
        copy.deepcopy(baseline),
        make_random_batch(32),
    )
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results, peak_sizes = [], []
    for model in (baseline, checkpointed):
        hint_aug = HintAugment.paper(reference, model, mean=0.5, std=0.5)
        with assert_unchanged(model):
            results.append(hint_aug(batch, labels))
        peak_sizes.append(measure_peak_bytes(lambda call=hint_aug: call(batch, labels), torch.device("cpu")))
    assert_perturbations_match(*results, batch)
    assert peak_sizes[1] < 0.85 * peak_sizes[0]


def test_call_from_another_thread_is_rejected_before_the_model_runs():
    reference, model = make_model_pair()
    hint_aug, batch = HintAugment(reference, model), make_correct_batch(model)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with (
        ThreadPoolExecutor(1, "prefetch") as executor,
        pytest.raises(RuntimeError, match=make_pattern("thread", "prefetch_0")),
    ):
        executor.submit(hint_aug, *batch).result()


def test_call_from_the_constructing_thread_is_accepted():
    pair = make_model_pair()
    batch = make_correct_batch(pair[1])
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(lambda: HintAugment(*pair)(*batch)).result()
    assert_perturbations_close(result, HintAugment(*pair)(*batch), batch[0], tolerance=0)


def run_and_interrupt(function, interrupt_index=None):
    """Return the package lines that `function` executes. Raise KeyboardInterrupt at line event `interrupt_index`."""
    lines = []

    def trace(frame, event, _):
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) - 1 == interrupt_index:
                raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY) else None

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return lines


@pytest.mark.usefixtures("any_cpu_kernels")
def test_interrupt_at_any_line_restores_model_and_thread_state():
    reference, model = make_model_pair(depth=2)
    model.blocks[0].eval().requires_grad_(False)
    hint_aug, batch = HintAugment(reference, model, p=1, cell_sizes=(2,)), make_correct_batch(model, 2)

    def get_thread_state():
        modes = torch._C._len_torch_function_stack(), torch._dynamo.eval_frame._stance.stance
        torch.autocast_increment_nesting()  # a wrong nesting count keeps stale weights in the autocast cache
        autocast = torch.autocast_decrement_nesting(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), autocast, modes

    with torch.autocast("cpu", torch.bfloat16):
        expected, initial_state = hint_aug(*batch), get_thread_state()
        lines = run_and_interrupt(lambda: hint_aug(*batch))
        event_indices = {*(lines.index(line) for line in lines), *{line: i for i, line in enumerate(lines)}.values()}
        assert len(event_indices) > 100
        for index in sorted(event_indices):
            with assert_unchanged(model), pytest.raises(KeyboardInterrupt):
                run_and_interrupt(lambda: hint_aug(*batch), interrupt_index=index)
            assert get_thread_state() == initial_state, lines[index]
        assert_perturbations_close(hint_aug(*batch), expected, batch[0], tolerance=0)
