"""`frozen_reference` returns the pretrained network, and any other reference is rejected."""

import copy
import io

import peft
import pytest
import timm
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from torch import nn
from torch.testing import assert_close

from benchmarks.tuning import TUNINGS
from hintaug_transforms import HintAugment, frozen_reference
from tests.helpers import (
    assert_equal,
    assert_perturbations_close,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_pattern,
    make_random_batch,
    make_vit,
    perturb_parameters,
)


def has_shared_storage(first, second):
    first_addresses, second_addresses = (
        {p.data_ptr() for p in model.state_dict().values()} for model in (first, second)
    )
    return bool(first_addresses & second_addresses)


def train_model(model, hint_aug=None):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05, fused=True)
    for batch, labels in (make_random_batch() for _ in range(2)):
        batch = hint_aug(batch, labels) if hint_aug else batch
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("tuning", TUNINGS)
def test_reference_created_before_tuning_stays_pretrained(tuning):
    vit, batch = make_vit(embed_dim=96), make_random_batch()[0]
    expected = vit(batch)
    reference = frozen_reference(vit)
    model = TUNINGS[tuning](vit)
    train_model(model, HintAugment.paper(reference, model))
    assert_close(reference(batch), expected)
    assert not torch.allclose(model(batch), expected, atol=0.01)
    assert not has_shared_storage(model, reference)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_reference_of_a_tuned_peft_model_is_pretrained(dora, merged):
    vit, batch = make_vit(), make_random_batch()[0]
    expected = vit(batch)
    model = get_peft_model(vit, LoraConfig(target_modules=["qkv"], modules_to_save=["head"], use_dora=dora))
    train_model(model)
    assert not torch.allclose(model(batch), expected, atol=0.01)
    if merged:
        model.merge_adapter()
    with assert_unchanged(model):
        reference = frozen_reference(model)
    assert_close(reference(batch), expected, atol=1e-4, rtol=1e-4)
    assert not has_shared_storage(model, reference)


@pytest.mark.parametrize("saved_and_loaded", [False, True])
def test_unfreezing_the_backbone_does_not_affect_the_reference(saved_and_loaded):
    model, batch = make_vit().requires_grad_(False), make_random_batch()[0]
    expected, reference = model(batch), frozen_reference(model)
    if saved_and_loaded:
        torch.save((model, reference), file := io.BytesIO())
        model, reference = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    train_model(model.requires_grad_(True))
    assert_equal(reference(batch), expected)


def test_parameter_frozen_after_training_is_not_shared():
    model, (batch, labels) = make_vit(), make_random_batch()
    expected, reference = model(batch), frozen_reference(model)
    HintAugment.paper(reference, perturb_parameters(model, 0.1).requires_grad_(False))(batch, labels)
    assert_close(reference(batch), expected)


def test_reference_matches_the_model_dtype_and_device(device):
    vit = make_vit()
    reference = frozen_reference(vit)
    model = TUNINGS["adapter"](vit).to(device, torch.float64)
    batch, labels = make_random_batch()
    HintAugment.paper(reference, model)(batch.to(device), labels)
    assert {(p.dtype, p.device.type) for p in reference.parameters()} == {(torch.float64, device.type)}


def test_casting_the_reference_does_not_cast_the_model():
    model = TUNINGS["lora"](make_vit())
    with assert_unchanged(model):
        reference = frozen_reference(model).bfloat16()
        HintAugment.paper(reference, model)(*make_random_batch())
    assert {parameter.dtype for parameter in reference.parameters()} == {torch.bfloat16}


def test_reference_of_an_accelerate_model_is_pretrained():
    vit, batch = make_vit(), make_random_batch()[0]
    expected = copy.deepcopy(vit)(batch)
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(perturb_parameters(TUNINGS["lora"](vit), 0.1))
    assert_close(frozen_reference(model)(batch), expected)


def test_reference_uses_the_accelerate_autocast_dtype():
    model, dtypes = make_vit(), []
    reference, batch = frozen_reference(model), make_random_batch()
    hint_aug = HintAugment(reference, model)
    reference.network.patch_embed.register_forward_hook(lambda _, args, output: dtypes.append(output.dtype))
    hint_aug(*batch)
    assert dtypes[-1] == torch.float32
    Accelerator(mixed_precision="bf16", cpu=True).prepare(model)  # after construction, as the Trainer does
    assert not hint_aug.inspect(*batch).divergence.any()
    assert dtypes[-1] == torch.bfloat16


def apply_peft(model, config_name, **options):
    if not hasattr(peft, config_name):
        pytest.skip(f"peft {peft.__version__} has no {config_name}")
    return get_peft_model(model, getattr(peft, config_name)(**({"target_modules": ["fc1", "qkv"]} | options)))


PEFT_METHODS = {
    "LoraConfig": {},
    "AdaLoraConfig": {"total_step": 10},
    "C3AConfig": {"block_size": 8},
    "DeloraConfig": {},
    "FourierFTConfig": {"n_frequency": 50},
    "HRAConfig": {},
    "IA3Config": {"feedforward_modules": ["fc1"]},
    "LNTuningConfig": {"target_modules": ["norm1"]},
    "LoHaConfig": {},
    "LoKrConfig": {},
    "MissConfig": {"r": 8},
    "OFTConfig": {"r": 0, "oft_block_size": 8},
    "VBLoRAConfig": {"vector_length": 8, "num_vectors": 8},
    "VeraConfig": {"r": 4},
}


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize("config_name", PEFT_METHODS)
def test_peft_methods_that_preserve_base_weights_give_the_pretrained_network(config_name):
    vit, batch = make_vit(depth=1), make_random_batch()[0]
    expected = vit(batch)
    model = perturb_parameters(apply_peft(vit, config_name, **PEFT_METHODS[config_name]), 0.1)
    assert not torch.allclose(model(batch), expected, atol=1e-3)
    rng_state, config = torch.get_rng_state(), copy.deepcopy(model.peft_config)
    with assert_unchanged(model):
        assert_equal(frozen_reference(model)(batch), expected)
    assert_equal(torch.get_rng_state(), rng_state)
    assert model.peft_config == config
    model.merge_adapter()
    assert_close(frozen_reference(model)(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora", "OLoRA"])
def test_init_that_overwrites_base_weights_is_rejected(init):
    with pytest.raises(ValueError, match=make_pattern("overwrites", "pretrained", r"fc1\.weight", "frozen_reference")):
        frozen_reference(apply_peft(make_vit(), "LoraConfig", target_modules=["fc1"], init_lora_weights=init))


@pytest.mark.skipif(not hasattr(peft, "KasaConfig"), reason="peft has no KaSA")
def test_idempotent_truncation_of_base_weights_is_rejected():
    model = apply_peft(make_vit().bfloat16(), "LoraConfig", kasa_config=peft.KasaConfig())
    with pytest.raises(ValueError, match=make_pattern("overwrites", "pretrained")):
        frozen_reference(model)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_init_from_gradients_is_rejected():
    if not hasattr(peft, "preprocess_loraga"):
        pytest.skip("peft has no LoRA-GA")
    vit, (batch, labels) = make_vit(), make_random_batch()
    config = LoraConfig(target_modules=["qkv"], init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig())
    peft.preprocess_loraga(vit, config, lambda: nn.functional.cross_entropy(vit(batch), labels).backward())
    with pytest.raises(ValueError, match=make_pattern("overwrites", "pretrained")):
        frozen_reference(get_peft_model(vit, config))


def test_init_from_activation_statistics_is_rejected():
    vit, batch = make_vit(depth=1), make_random_batch(1)[0]
    config = LoraConfig(target_modules=["qkv"], init_lora_weights="corda", corda_config=CordaConfig())
    preprocess_corda(vit, config, run_model=lambda: vit(batch))
    with pytest.raises(ValueError, match=make_pattern("LoraConfig", "pretrained", "frozen_reference")):
        frozen_reference(get_peft_model(vit, config))


def test_merge_that_cannot_be_undone_is_rejected():
    vit, batch = make_vit(), make_random_batch()[0]
    expected = vit(batch)
    model = perturb_parameters(apply_peft(vit, "OSFConfig"), 0.1)
    assert_equal(frozen_reference(model)(batch), expected)
    model.merge_adapter()
    with assert_unchanged(model), pytest.raises(ValueError, match=make_pattern("unmerge", "osf", "pretrained")):
        frozen_reference(model)


@pytest.mark.parametrize("init", ["gaussian", "orthogonal"])
def test_init_that_preserves_base_weights_is_accepted(init):
    vit, batch = make_vit(), make_random_batch()[0]
    expected = vit(batch)
    model = get_peft_model(vit, LoraConfig(target_modules=["qkv"], init_lora_weights=init))
    assert_equal(frozen_reference(model)(batch), expected)


@pytest.mark.parametrize(
    ("config_name", "bias"),
    [("LoraConfig", "all"), ("LoraConfig", "lora_only"), ("OFTConfig", "oft_only"), ("HRAConfig", "all"),
     ("VeraConfig", "vera_only"), ("FourierFTConfig", "all")],
)  # fmt: skip
def test_config_that_trains_base_biases_is_rejected(config_name, bias):
    model = apply_peft(make_vit(depth=1), config_name, bias=bias, **PEFT_METHODS[config_name])
    with pytest.raises(ValueError, match=make_pattern("trains", r"pretrained.*\.bias", "frozen_reference")):
        frozen_reference(model)


def test_biases_loaded_with_an_inactive_frozen_adapter_are_rejected(tmp_path):
    vit = make_vit(depth=1)
    perturb_parameters(apply_peft(copy.deepcopy(vit), "LoraConfig", bias="all"), 0.1).save_pretrained(tmp_path)
    model = apply_peft(vit, "LoraConfig")
    model.load_adapter(tmp_path, "loaded")
    with pytest.raises(ValueError, match=make_pattern("trains", "bias")):
        frozen_reference(model.requires_grad_(False))


def test_base_parameters_that_the_user_unfreezes_are_accepted():
    vit, batch = make_vit(), make_random_batch()[0]
    expected, model = vit(batch), apply_peft(vit, "LoraConfig")
    vit.head.requires_grad_(True)
    assert_equal(frozen_reference(model)(batch), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.merge_adapter(),
        lambda model: model.merge_and_unload(),
        lambda model: model.load_state_dict(
            perturb_parameters(copy.deepcopy(model).requires_grad_(), 0.1).state_dict()
        ),
        lambda model: train_model(model.requires_grad_()),
    ],
    ids=["merge", "unload", "load", "unfreeze"],
)
def test_model_mutations_do_not_affect_the_reference(change):
    model = perturb_parameters(TUNINGS["lora"](make_vit()), 0.1)
    reference = frozen_reference(model)
    HintAugment(reference, model)(*make_random_batch())
    with assert_unchanged(reference):
        change(model)


def test_shared_backbone_is_copied():
    backbone, (batch, labels) = make_vit(num_classes=0).requires_grad_(False), make_random_batch()
    hint_aug = HintAugment(backbone, model := nn.Sequential(backbone, nn.Linear(32, 5)))
    before = hint_aug.inspect(batch, labels)
    train_model(model.requires_grad_(), hint_aug)
    after = hint_aug.inspect(batch, labels)
    assert_equal(after.reference_scores, before.reference_scores)
    assert (after.divergence > 0.05).all()


def test_reference_created_before_loading_weights_is_rejected():
    model = timm.create_model("test_vit", img_size=32, num_classes=5)
    reference = frozen_reference(model)
    model.load_state_dict(timm.create_model("test_vit", img_size=32, num_classes=5).state_dict())
    with pytest.raises(ValueError, match=make_pattern("reference", "unrelated", "frozen_reference")):
        HintAugment(reference, model)(*make_random_batch())


@pytest.mark.parametrize(
    "trainable_name", ["", "norm", "bias", "blocks.2"], ids=["full", "norms", "BitFit", "last block"]
)
def test_reference_created_from_tuned_weights_is_rejected_on_resume(trainable_name):
    model, batch = make_vit(), make_random_batch()
    pretrained = frozen_reference(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable_name in name)
    train_model(model, first := HintAugment(pretrained, model))
    with_tuned_reference, with_pretrained_reference = (
        HintAugment(frozen_reference(model), model),
        HintAugment(copy.deepcopy(pretrained), model),
    )
    for resumed in (with_tuned_reference, with_pretrained_reference):
        resumed.load_state_dict(first.state_dict())
    with (
        assert_unchanged(with_tuned_reference),
        pytest.raises(ValueError, match=make_pattern("reference", "differ|changed", "frozen_reference", "reset")),
    ):
        with_tuned_reference(*batch)
    batch = make_correct_batch(model)
    assert_perturbations_close(with_pretrained_reference(*batch), first(*batch), batch[0], tolerance=0)
    with_tuned_reference.reset()
    with_tuned_reference(*batch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_state_loads_with_models_of_another_dtype(dtype):
    pair, batch = make_model_pair(), make_random_batch()
    (first := HintAugment(*pair, p=1))(*batch)
    resumed = HintAugment(*(vit.to(dtype) for vit in pair), p=1)
    resumed.load_state_dict(first.state_dict())
    resumed(*batch)
    assert resumed.stats.images == 12


def patch_forward(vit, adapter):
    attention = vit.blocks[0].attn
    attention.forward = lambda *args, run=attention.forward, **kwargs: run(*args, **kwargs)


def add_hook(vit, adapter):
    vit.blocks[0].register_forward_hook(lambda _, args, output: output + adapter(output))


@pytest.mark.parametrize("attach", [patch_forward, add_hook])
@pytest.mark.parametrize("is_submodule", [False, True])
def test_reference_that_uses_model_parameters_is_rejected(attach, is_submodule):
    model, adapter = make_vit(), nn.Linear(32, 32)
    if is_submodule:
        model.adapter = adapter
    attach(model, adapter)
    with pytest.raises(ValueError, match=make_pattern("reference", "forward", "hook")):
        HintAugment(frozen_reference(model), model)(*make_random_batch())


def test_swapped_arguments_are_rejected_immediately_if_detectable():
    model = TUNINGS["lora"](make_vit())
    for reference in (frozen_reference(model), make_vit()):
        with pytest.raises(ValueError, match=r"HintAugment\(reference, model\)"):
            HintAugment(model, reference)
    pretrained, model = make_model_pair()
    with pytest.raises(ValueError, match=r"HintAugment\(reference, model\)"):
        HintAugment(model, pretrained.requires_grad_(False))(*make_random_batch())


def test_swapped_trainable_models_are_rejected_after_an_optimizer_step():
    pretrained, model = make_model_pair()
    with pytest.raises(ValueError, match=make_pattern("reference", "differ|changed", "frozen_reference", "reset")):
        train_model(model, HintAugment(model, pretrained))
