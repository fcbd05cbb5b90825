"""The augmenter inside common training loops."""

import copy
from collections import namedtuple
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
from timm.data import Mixup
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import BatchFeature

from benchmarks.tuning import apply_lora
from hintaug_transforms import HintAugment, frozen_reference
from tests.helpers import (
    NUM_CLASSES,
    assert_equal,
    assert_perturbations_close,
    assert_perturbations_match,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_pattern,
    make_random_batch,
    make_vit,
    perturb_parameters,
)
from tests.test_models import FAMILIES


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["timm ViT", "timm DINOv3", "torchvision"])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_call_with_gradients_disabled(mode, family):
    model, (batch, labels) = FAMILIES[family](), make_random_batch()
    inside, outside = (HintAugment.paper(frozen_reference(model), model, mean=0.5, std=0.5) for _ in range(2))
    with mode():
        result = inside(batch.clone(), labels.clone())
    assert_equal(result, outside(batch, labels))
    cross_entropy(model(result), labels).backward()
    assert_equal(inside(batch, labels), outside(batch, labels))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_autocast_training_step_keeps_all_gradients(dtype, device):
    reference, model = (vit.to(device) for vit in make_model_pair())
    batch, labels = (tensor.to(device) for tensor in make_random_batch())
    control, hint_aug = copy.deepcopy(model), HintAugment.paper(reference, model)
    scaler = torch.amp.GradScaler(device.type, init_scale=128, enabled=dtype == torch.float16)
    with torch.autocast(device.type, dtype):
        hint_aug.inspect(batch, labels)
        result = hint_aug(batch, labels)
        loss = cross_entropy(model(result), labels)
    scaler.scale(loss).backward()
    with torch.autocast(device.type, dtype):
        loss = cross_entropy(control(result), labels)
    scaler.scale(loss).backward()
    assert_close(get_gradients(model), get_gradients(control))
    assert hint_aug.confusion.dtype == result.dtype == torch.float32


@pytest.mark.parametrize(("dtype", "min_fraction"), [(torch.bfloat16, 0.97), (torch.float16, 0.99)])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_autocast_preserves_the_perturbation(dtype, min_fraction):
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch(64)
    model.head.weight.data *= 1e-4  # as at the start of tuning, when input gradients can underflow
    exact = HintAugment.paper(reference, model, selection="all")(batch, labels)
    with torch.autocast("cpu", dtype):
        result = HintAugment.paper(reference, model, selection="all")(batch, labels)
    assert (result == batch).float().mean() <= (exact == batch).float().mean() + 0.001
    assert_perturbations_match(result, exact, batch, min_fraction)


def test_fabric_mixed_precision():
    model = perturb_parameters(apply_lora(make_vit()), 0.05)
    reference, control, (batch, labels) = frozen_reference(model), copy.deepcopy(model), make_correct_batch(model)
    options = {"p": 1, "strength": "constant", "eps": 0.01, "selection": "all", "cell_sizes": (1,)}
    expected = HintAugment(reference, control, **options)(batch, labels)
    fabric = lightning.Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0))
    hint_aug = HintAugment(reference, wrapped, **options)
    for _ in range(2):
        optimizer.zero_grad()
        with assert_unchanged(model):
            result = hint_aug(batch, labels)
        assert_perturbations_match(result, expected, batch, min_fraction=0.95)
        fabric.backward(cross_entropy(wrapped(result), labels))
        assert all(gradient.any() for gradient in get_gradients(model).values())
        optimizer.step()


def test_call_between_forward_and_backward():
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    control, loss = copy.deepcopy(model), cross_entropy(model(batch), labels)
    HintAugment.paper(reference, model)(batch, labels)
    loss.backward(), cross_entropy(control(batch), labels).backward()
    assert_equal(get_gradients(model), get_gradients(control))


def test_external_trainable_tensor_gets_no_gradient():
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    shift = torch.ones(32, requires_grad=True)
    model.blocks[0].register_forward_hook(lambda _, args, output: output + shift)
    assert (HintAugment.paper(reference, model)(batch, labels) != batch).any()
    assert shift.grad is None


class CheckpointedBlock(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, tokens):
        return checkpoint(self.block, tokens, use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["timm ViT", "torchvision"])
@pytest.mark.parametrize("enabled_after_first_call", [False, True])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_gradient_checkpointing(reentrant, family, enabled_after_first_call, monkeypatch):
    model = make_vit(proj_drop_rate=0.5) if family == "timm ViT" else FAMILIES[family]()
    reference, (batch, labels) = frozen_reference(model), make_random_batch()
    expected = HintAugment.paper(reference, model, mean=0.5, std=0.5)(batch, labels)
    hint_aug = HintAugment.paper(reference, model, mean=0.5, std=0.5)
    if enabled_after_first_call:
        hint_aug.inspect(batch, labels)
    if family == "timm ViT":
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()
    else:
        model.encoder.layers = nn.Sequential(*(CheckpointedBlock(block, reentrant) for block in model.encoder.layers))
    with assert_unchanged(model):
        assert_perturbations_match(hint_aug(batch, labels), expected, batch)


@pytest.mark.parametrize("compile_mode", ["wrapper", "fullgraph", "in place", "each block"])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_compiled_model_gives_the_eager_result_without_recompiling(compile_mode):
    torch.compiler.reset()
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    expected, counter = HintAugment.paper(reference, model)(batch, labels), CompileCounter()
    if compile_mode in ("wrapper", "fullgraph"):
        model = torch.compile(model, backend=counter, fullgraph=compile_mode == "fullgraph")
    else:
        for module in [model] if compile_mode == "in place" else model.blocks:
            module.compile(backend=counter)
    model(batch).sum().backward()
    compilation_count = counter.frame_count
    result = HintAugment.paper(reference, model)(batch, labels)
    model(result).sum().backward()
    assert_equal(result, expected)
    assert counter.frame_count == compilation_count > 0


@pytest.mark.parametrize("constructor", [HintAugment, HintAugment.paper], ids=["default", "paper"])
def test_inside_a_compiled_step(constructor):
    torch.compiler.reset()
    (reference, model), graphs = make_model_pair(depth=2), []
    eager_model = copy.deepcopy(model)
    hint_aug, eager_aug = (constructor(reference, vit) for vit in (model, eager_model))

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    def run_step(vit, augment, batch, labels):
        result = augment(batch, labels)
        return result, cross_entropy(vit(result), labels)

    compiled_step = torch.compile(run_step, backend=record_graph)
    optimizer = torch.optim.SGD([*model.parameters(), *eager_model.parameters()], lr=0.01)
    for _ in range(3):
        batch, labels = make_correct_batch(eager_model)
        result, loss = compiled_step(model, hint_aug, batch, labels)
        expected, expected_loss = run_step(eager_model, eager_aug, batch, labels)
        (loss + expected_loss).backward()
        assert_perturbations_close(result, expected, batch, tolerance=0)
        assert_close(get_gradients(model), get_gradients(eager_model))
        optimizer.step(), optimizer.zero_grad()
    # One attention call per block: the model was compiled exactly once, and the augmenter's passes were not.
    targets = [node.target for graph in graphs for node in graph.graph.nodes]
    assert targets.count(nn.functional.scaled_dot_product_attention) == len(model.blocks)


Sample = namedtuple("Pair", "images labels")
STRUCTURES = {
    "arguments": (lambda x, y: (x, y), lambda out: out),
    "tuple": (lambda x, y: ((x, y),), lambda out: out),
    "list": (lambda x, y: ([x, y],), lambda out: out),
    "namedtuple": (lambda x, y: (Sample(x, y),), lambda out: (out.images, out.labels)),
    "tv_tensor": (lambda x, y: (tv_tensors.Image(x), y), lambda out: out),
    "target dict": (lambda x, y: (x, {"labels": y}), lambda out: (out[0], out[1]["labels"])),
    "dict": (lambda x, y: ({"id": "a", "image": x, "label": y},), lambda out: (out["image"], out["label"])),
    "nested dict": (
        lambda x, y: ({"inputs": {"image": x}, "targets": {"labels": y}},),
        lambda out: (out["inputs"]["image"], out["targets"]["labels"]),
    ),
    "features": (lambda x, y: (BatchFeature({"pixel_values": x, "labels": y}),), lambda out: tuple(out.values())),
}


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("container", [v2.Compose, lambda ts: v2.RandomApply(ts, p=1), v2.RandomChoice])
def test_transform_in_v2_containers(structure, container):
    pack, unpack = STRUCTURES[structure]
    pair, (batch, labels) = make_model_pair(), make_random_batch()
    inputs = pack(batch, labels)
    output = v2.Compose([container([HintAugment.paper(*pair).as_transform()]), v2.Identity()])(*inputs)
    images, output_labels = unpack(output)
    assert output_labels is labels
    assert type(output) is type(inputs if len(inputs) > 1 else inputs[0])
    assert isinstance(images, tv_tensors.Image) == (structure == "tv_tensor")
    assert_equal(images, HintAugment.paper(*pair)(batch, labels))
    assert unpack(inputs if len(inputs) > 1 else inputs[0])[0].data_ptr() == batch.data_ptr()


def test_labels_getter_and_missing_labels():
    hint_aug, (batch, labels) = HintAugment.paper(*make_model_pair()), make_random_batch()
    assert (hint_aug.as_transform(lambda sample: sample["y"])({"x": batch, "y": labels})["x"] != batch).any()
    assert (hint_aug.as_transform(labels_getter="default")(batch, labels)[0] != batch).any()
    with pytest.raises(ValueError, match="labels_getter"):
        hint_aug.as_transform()({"x": batch, "y": labels})
    with pytest.raises(TypeError, match=make_pattern("images", "labels")):
        hint_aug.as_transform()(batch)
    with pytest.raises(ValueError, match=make_pattern("batch", "single")):
        hint_aug.as_transform()(batch[0], labels[0])


@pytest.mark.parametrize(
    "mix",
    [
        v2.MixUp(num_classes=NUM_CLASSES),
        v2.CutMix(num_classes=NUM_CLASSES),
        Mixup(label_smoothing=0.1, num_classes=NUM_CLASSES),
    ],
    ids=["MixUp", "CutMix", "timm"],
)
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_transform_composes_with_mixup_and_cutmix(mix, order):
    pair, sample = make_model_pair(), make_random_batch()

    def apply_with_mixing(augment):
        torch.manual_seed(1), np.random.seed(1)
        return v2.Compose([mix, augment][::order])(*(item.clone() for item in sample))

    hint_aug = HintAugment.paper(*pair, selection="all")
    (batch, labels), (mixed_batch, mixed_labels) = (
        apply_with_mixing(hint_aug.as_transform()),
        apply_with_mixing(v2.Identity()),
    )
    assert_equal(labels, mixed_labels)
    assert_close((batch - mixed_batch).abs().amax(dim=(1, 2, 3)), torch.full((6,), 0.002))


@pytest.mark.parametrize("context", [nullcontext, lambda: torch.autocast("cpu")], ids=["fp32", "bf16"])
def test_gradient_accumulation_with_eps_0_matches_unaugmented_training(context):
    model = perturb_parameters(apply_lora(make_vit(drop_path_rate=0.3)), 0.05)
    control, batches = copy.deepcopy(model), [make_random_batch() for _ in range(4)]
    for vit, augment in ((model, HintAugment(frozen_reference(model), model, eps=0)), (control, lambda x, y: x)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(vit.parameters(), lr=0.1)
        for step, (batch, labels) in enumerate(batches):
            with context():
                loss = cross_entropy(vit(augment(batch, labels)), labels)
            loss.backward()
            if step % 2:
                optimizer.step(), optimizer.zero_grad()
    assert_equal(model.state_dict(), control.state_dict())
