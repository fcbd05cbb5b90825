"""A replayed call equals an eager one, whatever changes after capture. On a CPU, a recording replaces the graph."""

import copy
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import timm
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from hintaug_transforms import HintAugment, frozen_reference, graphs
from tests.helpers import (
    NUM_CLASSES,
    LambdaModule,
    assert_equal,
    assert_perturbations_close,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_vit,
    perturb_parameters,
)
from tests.recording import RecordingBackend
from tests.test_models import FAMILIES

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
GLOBAL_BIAS = 0.0


@pytest.fixture(autouse=True)
def _replay_by_default(monkeypatch):
    monkeypatch.setattr(graphs, "REPLAY_BY_DEFAULT", True)


@pytest.fixture
def device(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "CudaBackend", RecordingBackend)
    return device


@pytest.fixture
def captures(device, monkeypatch):
    """Has one entry for each capture."""
    calls, capture = [], graphs.CudaBackend.capture
    monkeypatch.setattr(graphs.CudaBackend, "capture", lambda *args: calls.append(None) or capture(*args))
    return calls


class Comparison:
    """Two augmenters on the same models, of which one may replay."""

    def __init__(self, model, device, build=HintAugment, has_reference=True, **options):
        self.model, self.device, self.forward = model.to(device), device, options.get("forward")
        self.reference = frozen_reference(model) if has_reference else None
        self.graphed = build(self.reference, model, **options)
        self.eager = build(self.reference, model, **options | {"cuda_graph": False})

    def compute_logits(self, images, **inputs):
        output = self.forward(self.model, images, **inputs) if self.forward else self.model(images, **inputs)
        return getattr(output, "logits", output)

    def make_batch(self, batch_size=6, size=32, **inputs):
        batch = torch.rand(batch_size, 3, size, size, device=self.device) * 1.8 - 0.9
        with torch.no_grad():
            return batch, self.compute_logits(batch, **inputs).argmax(dim=1)

    def check_calls(self, count=1, batch_size=6, convert=lambda *pair: pair, tolerance=0.01, **inputs):
        for _ in range(count):
            batch, labels = convert(*self.make_batch(batch_size, **inputs))
            result, expected = (call(batch, labels, **inputs) for call in (self.graphed, self.eager))
            assert_perturbations_close(result, expected, batch, tolerance)
            assert result.stride() == expected.stride()
        assert_close(self.graphed.state_dict(), self.eager.state_dict(), rtol=tolerance, atol=1e-3)
        return self.graphed.graph_status


def make_lora_model():
    config = LoraConfig(target_modules=["qkv"], modules_to_save=["head"], init_lora_weights=False)
    model = get_peft_model(make_vit(), config)
    model.add_adapter("other", config)
    return model


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("build", [HintAugment, HintAugment.paper], ids=["defaults", "paper"])
def test_replay_follows_training(build, dtype, device, captures):
    """Under autocast this also shows that the graph holds no cached weight cast."""
    comparison = Comparison(make_lora_model(), device, build, cuda_graph=True)
    optimizer = torch.optim.SGD([p for p in comparison.model.parameters() if p.requires_grad], lr=0.05)
    for _ in range(5):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            batch, labels = comparison.make_batch()
            loss = cross_entropy(comparison.model(batch), labels.roll(1))  # fills the weight cache
            with assert_unchanged(comparison.model):
                status = comparison.check_calls(batch_size=5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (status, len(captures)) == ("replay", 1)


def replace_storage(model):
    for parameter in model.parameters():
        parameter.data = parameter.data + 0.03 * torch.randn_like(parameter)


def assign_state(model):
    model.load_state_dict(perturb_parameters(copy.deepcopy(model), 0.2).state_dict(), assign=True)


def scale_adapters(model):
    for block in model.blocks:
        block.attn.qkv.scaling["default"] = 4.0


MODEL_CHANGES = {
    "param.data": replace_storage,
    "assign": assign_state,
    "to": lambda model: perturb_parameters(model.double().float(), 0.2),
    "set_adapter": lambda model: model.set_adapter("other"),
    "disable_adapter": lambda model: model.base_model.disable_adapter_layers(),
    "merge_adapter": lambda model: model.merge_adapter(),
    "scaling": scale_adapters,
    "attribute": lambda model: setattr(model.get_base_model(), "global_pool", "avg"),
    "module": lambda model: setattr(model.blocks[2], "mlp", nn.Identity()),
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
def test_model_change_after_capture_gives_the_eager_result(name, device, captures):
    comparison = Comparison(make_lora_model(), device)
    assert comparison.check_calls(3) == "replay"
    MODEL_CHANGES[name](comparison.model)
    assert comparison.check_calls(1).startswith("eager")
    assert (comparison.check_calls(3), len(captures)) == ("replay", 2)


@pytest.mark.parametrize("source", ["closure", "global", "object", "dict", "partial", "cpu scalar"])
def test_change_to_what_forward_reads_gives_the_eager_result(source, device, monkeypatch):
    bias, namespace, values, scalar = 0.0, SimpleNamespace(bias=0.0), {"bias": 0.0}, torch.tensor(0.0)
    new_bias = 3 * torch.randn(NUM_CLASSES, device=device)

    def forward(model, images, values):
        logits = model(images)
        return logits + bias + GLOBAL_BIAS + namespace.bias + values["bias"] + scalar * logits.square()

    bound = partial(forward, values=values) if source == "partial" else lambda *args: forward(*args, values)
    comparison = Comparison(make_vit(), device, forward=bound)
    assert comparison.check_calls(3) == "replay"
    if source == "closure":
        bias = new_bias
    elif source == "global":
        monkeypatch.setitem(globals(), "GLOBAL_BIAS", new_bias)
    elif source == "object":
        namespace.bias = new_bias
    elif source == "cpu scalar":
        scalar += 1
    else:
        values["bias"] = new_bias
    assert comparison.check_calls(4) == "replay"


def test_untracked_state_is_found_by_the_periodic_check(device):
    class Settings:
        bias = 0.0

    comparison = Comparison(make_vit(), device, forward=lambda model, images: model(images) + Settings.bias)
    assert comparison.check_calls(graphs.FIRST_CHECK) == "replay"
    Settings.bias = 3 * torch.randn(NUM_CLASSES, device=device)
    comparison.check_calls(1)  # this call is the check, and returns the eager result
    with pytest.warns(UserWarning, match="replay is now disabled"):
        assert "untracked state" in comparison.check_calls(2)


def test_replay_that_differs_at_capture_is_not_used(device):
    counter = iter(range(1000))
    model = make_vit().to(device)
    hint_aug = HintAugment(frozen_reference(model), model, forward=lambda vit, images: vit(images) + next(counter))
    for _ in range(3):
        hint_aug(torch.rand(4, 3, 32, 32, device=device), torch.arange(4, device=device))
    assert "differed from the eager result at capture" in hint_aug.graph_status


@pytest.mark.parametrize("target", ["model", "reference", "backward", "global"])
def test_hooks_fire_on_every_call(target, device):
    comparison, calls = Comparison(make_vit(), device), []
    comparison.check_calls(3)
    batch, block = comparison.make_batch(), comparison.model.blocks[0]
    register_hook = {
        "model": block.register_forward_hook,
        "reference": comparison.reference.network.blocks[0].register_forward_pre_hook,
        "backward": block.register_full_backward_hook,
        "global": nn.modules.module.register_module_forward_hook,
    }[target]
    with register_hook(lambda module, *_: calls.append(None) if target != "global" or module is block else None):
        for _ in range(4):
            comparison.graphed(*batch), comparison.eager(*batch)
        assert "hook" in comparison.graphed.graph_status
    assert len(calls) == 8
    assert comparison.check_calls(4) == "replay"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"forward": lambda model, images: model(images) * (1 + 0 * images.sum().item())}, "cannot be captured"),
        ({"patch_transform": torch.sqrt}, "patch_transform"),
    ],
)
def test_uncapturable_call_runs_eagerly_or_raises(options, reason, device, captures):
    assert reason in Comparison(make_vit(), device, **options).check_calls(4)
    with pytest.raises(RuntimeError, match=f"cuda_graph is True, but.*{reason}"):
        Comparison(make_vit(), device, cuda_graph=True, **options).check_calls(4)
    assert not captures
    assert torch.rand(2, device=device).sum() > 0  # a failed capture would leave the generator unusable


def test_cuda_graph_true_raises_on_a_cpu():
    reference, model = make_model_pair()
    with pytest.raises(RuntimeError, match="cuda_graph is True, but the batch is on cpu"):
        HintAugment(reference, model, cuda_graph=True)(*make_correct_batch(model))


def test_only_true_replays_unless_replay_is_the_default(device, monkeypatch):
    monkeypatch.setattr(graphs, "REPLAY_BY_DEFAULT", False)
    assert Comparison(make_vit(), device).check_calls(3) == "eager: cuda_graph is None"
    assert Comparison(make_vit(), device, cuda_graph=True).check_calls(3) == "replay"


def test_scheduled_options_reuse_one_graph(device, captures):
    comparison = Comparison(make_vit(), device, eps=0.1)
    for index in range(1, 6):
        for hint_aug in (comparison.graphed, comparison.eager):
            hint_aug.margin_share, hint_aug.eps, hint_aug.threshold = index / 10, index / 20, index / 100
            hint_aug.p, hint_aug.momentum = 0.5 - index / 100, 1 - index / 10
        status = comparison.check_calls()
    assert (status, len(captures)) == ("replay", 1)


def test_structural_option_gets_its_own_graph(device, captures):
    comparison = Comparison(make_vit(), device)
    for name, value in (("p", 1), ("num_patches", 1), ("num_patches", 1.0), ("layer", 2), ("std", 0.4)):
        for hint_aug in (comparison.graphed, comparison.eager):
            setattr(hint_aug, name, value)
        assert comparison.check_calls(2) == "replay"
    assert len(captures) == 5


def test_graph_count_is_bounded_without_thrashing(device, captures, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "RETENTION_CALLS", 6)
    comparison = Comparison(make_vit(depth=2), device)
    for batch_size in (2, 4, 6) * 4:
        comparison.check_calls(batch_size=batch_size)
    assert len(captures) == 2
    assert (comparison.check_calls(6, batch_size=6), len(captures)) == ("replay", 3)


def test_attribute_that_changes_on_every_call_is_never_captured(device, captures):
    model = LambdaModule(lambda module, images: module.vit(images) + module.shift, vit=make_vit(depth=2), shift=0)
    comparison = Comparison(model, device)
    for model.shift in range(10):
        comparison.check_calls()
    assert not captures


def test_results_are_not_overwritten_by_later_replays(device):
    comparison = Comparison(make_vit(), device, HintAugment.paper)
    comparison.check_calls(2)
    result, stats = comparison.graphed(*comparison.make_batch()), comparison.graphed.stats
    expected = result.clone(), stats.images.clone()
    comparison.graphed(*comparison.make_batch())
    assert_equal((result, stats.images), expected)


@pytest.mark.parametrize("build", [HintAugment, HintAugment.paper], ids=["defaults", "paper"])
def test_soft_labels_channels_last_and_further_inputs_are_replayed(build, device):
    model = LambdaModule(lambda module, images, shift, gain: gain * module.vit(images) + shift, vit=make_vit())
    comparison = Comparison(model, device, build)

    def convert(batch, labels):
        return batch.contiguous(memory_format=torch.channels_last), 0.9 * one_hot(labels, NUM_CLASSES) + 0.02

    for gain in (1, 1, 1, 3, 3, 3):
        status = comparison.check_calls(convert=convert, shift=torch.randn(6, NUM_CLASSES, device=device), gain=gain)
    assert status == "replay"


def test_loaded_state_and_copies_continue_after_capture(device):
    comparison = Comparison(make_vit(), device, HintAugment.paper, objective="confusion")
    comparison.check_calls(2)
    saved = comparison.eager.state_dict()
    comparison.check_calls(2)
    for hint_aug in (comparison.graphed, comparison.eager):
        hint_aug.load_state_dict(saved)
    assert comparison.check_calls(2) == "replay"
    comparison.graphed = pickle.loads(pickle.dumps(comparison.graphed))
    assert comparison.check_calls(3) == "replay"


def test_model_without_a_reference_is_replayed(device):
    model = perturb_parameters(timm.create_model("test_convnext", num_classes=NUM_CLASSES), 0.1)
    assert Comparison(model, device, has_reference=False).check_calls(3) == "replay"


@pytest.mark.parametrize("family", FAMILIES)
def test_model_family_is_replayed(family, device):
    assert Comparison(FAMILIES[family](), device).check_calls(4, tolerance=0.03) == "replay"


@pytest.mark.parametrize("wrapper", ["compile", "compile in place", "accelerate", "parent"])
def test_wrapped_model_is_replayed(wrapper, device):
    model = make_vit().to(device)
    if wrapper == "compile":
        model = torch.compile(model, backend="eager")
    elif wrapper == "compile in place":
        model.compile(backend="eager")
    elif wrapper == "accelerate":
        model = Accelerator(mixed_precision="bf16", cpu=device.type == "cpu").prepare(model)
    comparison = Comparison(model, device)
    if wrapper == "parent":  # as in a LightningModule that passes itself as the model
        model.hint_aug = comparison.graphed
    assert comparison.check_calls(5) == "replay"


@requires_cuda
def test_graph_that_would_exhaust_memory_is_discarded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 2**30))
    assert "free device memory" in Comparison(make_vit(), torch.device("cuda")).check_calls(4)


def test_checkpointed_model_gives_the_eager_result(device):
    model = make_vit()
    model.set_grad_checkpointing()
    Comparison(model, device).check_calls(4)


@requires_cuda
def test_capture_tolerates_a_pin_memory_thread():
    is_done = threading.Event()

    def pin_tensors():
        pinned = []
        while len(pinned) < 5000 and not is_done.wait(0.001):
            pinned.append(torch.empty(4096).pin_memory())  # each is kept, so each allocates

    (thread := threading.Thread(target=pin_tensors)).start()
    try:
        assert Comparison(make_vit(), torch.device("cuda")).check_calls(4) == "replay"
    finally:
        is_done.set()
        thread.join()


@requires_cuda
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("build", [HintAugment, HintAugment.paper], ids=["defaults", "paper"])
def test_steady_calls_never_synchronise(build, soft, cuda_graph):
    comparison = Comparison(make_vit(), torch.device("cuda"), build, cuda_graph=cuda_graph)
    batch, labels = comparison.make_batch()
    labels = one_hot(labels, NUM_CLASSES).float() if soft else labels
    for _ in range(2):
        comparison.graphed(batch, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [comparison.graphed(batch, labels) for _ in range(graphs.FIRST_CHECK + 2)]
        stats = comparison.graphed.stats
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (results[-1] != batch).any()
    assert stats.flagged.is_cuda
