"""Every supported family and tuning method, compared with the model's eager attention and an autograd gradient."""

import copy
import os
from functools import partial

import bitsandbytes as bnb
import pytest
import timm
import torch
import transformers
from einops import rearrange
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from torchvision.models import VisionTransformer

from benchmarks.tuning import TUNINGS
from hintaug_transforms import HintAugment, frozen_reference
from tests import oracle
from tests.helpers import (
    IMAGE_SIZE,
    NUM_CLASSES,
    PATCH_SIZE,
    assert_perturbations_close,
    assert_perturbations_match,
    assert_unchanged,
    make_correct_batch,
    make_patch_mask,
    make_random_batch,
    make_vit,
    perturb_parameters,
)

NUM_PATCHES = (IMAGE_SIZE // PATCH_SIZE) ** 2
CENTER_INDEX = 5
SMALL_CONFIG = {
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}


class BackboneWithHead(nn.Module):
    def __init__(self, backbone, pool):
        super().__init__()
        self.backbone, self.pool, self.head = backbone, pool, nn.Linear(32, NUM_CLASSES)

    def forward(self, images):
        return self.head(self.pool(self.backbone(images)))


def from_transformers(model, config, **options):
    config = getattr(transformers, config)(**SMALL_CONFIG, intermediate_size=64, num_labels=NUM_CLASSES, **options)
    return perturb_parameters(getattr(transformers, model)(config), 0.15)


def from_torchvision():
    return perturb_parameters(VisionTransformer(IMAGE_SIZE, PATCH_SIZE, 3, 2, 32, 64, num_classes=NUM_CLASSES), 0.15)


def get_pooler_output(output):
    return output.pooler_output


def compute_mean_token(output):
    return output.last_hidden_state.mean(dim=1)


FAMILIES = {
    "timm ViT": make_vit,
    "timm DeiT": partial(make_vit, "deit_tiny_distilled_patch16_224"),
    "timm DINOv2": partial(make_vit, "vit_small_patch14_reg4_dinov2"),
    "timm DINOv3": partial(make_vit, "vit_small_patch16_dinov3"),
    "timm EVA02": partial(make_vit, "eva02_tiny_patch14_224"),
    "timm BEiT": partial(make_vit, "beit_base_patch16_224"),
    "timm CLIP": partial(make_vit, "vit_base_patch16_clip_224"),
    "timm SigLIP": partial(make_vit, "vit_base_patch16_siglip_224"),
    "timm own head": lambda: BackboneWithHead(make_vit(num_classes=0), nn.Identity()),
    "torchvision": from_torchvision,
    "hf ViT": partial(from_transformers, "ViTForImageClassification", "ViTConfig"),
    "hf ViT eager": partial(from_transformers, "ViTForImageClassification", "ViTConfig", attn_implementation="eager"),
    "hf DeiT": partial(from_transformers, "DeiTForImageClassificationWithTeacher", "DeiTConfig"),
    "hf DINOv2": partial(from_transformers, "Dinov2ForImageClassification", "Dinov2Config"),
    "hf DINOv3": lambda: BackboneWithHead(
        from_transformers("DINOv3ViTModel", "DINOv3ViTConfig", num_register_tokens=4), get_pooler_output
    ),
    "hf CLIP": lambda: BackboneWithHead(from_transformers("CLIPVisionModel", "CLIPVisionConfig"), get_pooler_output),
    "hf SigLIP": lambda: BackboneWithHead(
        from_transformers("SiglipVisionModel", "SiglipVisionConfig"), get_pooler_output
    ),
    "hf own head": lambda: BackboneWithHead(from_transformers("ViTModel", "ViTConfig"), compute_mean_token),
}


def compute_eager_attention(model, batch, layer):
    """Return the (B, heads, tokens, tokens) attention weights through each library's own interface."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("eager")
            return module(batch, output_attentions=True).attentions[layer]
    captured = []
    for module in model.modules():
        if hasattr(module, "fused_attn") and isinstance(getattr(module, "attn_drop", None), nn.Module):
            module.fused_attn = False
            module.attn_drop.register_forward_hook(lambda _, args, output: captured.append(output))
        if isinstance(module, nn.MultiheadAttention):
            overrides = {"need_weights": True, "average_attn_weights": False}
            module.register_forward_pre_hook(
                lambda _, args, __, overrides=overrides: (args, overrides), with_kwargs=True
            )
            module.register_forward_hook(lambda _, args, output: captured.append(output[1]))
    model(batch)
    return captured[layer]


def compute_eager_scores(model, batch, layer, patch_offset=None, num_patches=NUM_PATCHES, center_index=CENTER_INDEX):
    attention = compute_eager_attention(model, batch, layer)
    patch_offset = attention.shape[-1] - num_patches if patch_offset is None else patch_offset
    return attention[:, :, patch_offset + center_index, patch_offset : patch_offset + num_patches].sum(dim=1)


def compute_paper_output(model, batch, hints):
    pixels = batch.clone().requires_grad_()
    output = copy.deepcopy(model).eval()(pixels)
    loss = nn.functional.cross_entropy(getattr(output, "logits", output), hints.target.softmax(dim=1), reduction="sum")
    return batch - 0.002 * torch.autograd.grad(loss, pixels)[0].sign() * make_patch_mask(hints, batch)


def assert_presets_match_oracle(reference, model, patch_offset=None, **options):
    batch, labels = make_random_batch(4)
    hint_aug = HintAugment.paper(reference, model, mean=0.5, std=0.5, num_patches=3, **options)
    with assert_unchanged(reference, model):
        hints, result = hint_aug.inspect(batch, labels), hint_aug(batch, labels)
    assert_close(hints.reference_scores.flatten(1), compute_eager_scores(reference, batch, layer=1))
    assert_close(hints.tuned_scores.flatten(1), compute_eager_scores(model, batch, layer=1, patch_offset=patch_offset))
    assert_perturbations_match(result, compute_paper_output(model, batch, hints), batch)
    assert_defaults_match_oracle(reference, model, **options)
    return hints


def assert_defaults_match_oracle(reference, model, **options):
    eval_model = copy.deepcopy(model).eval()

    def compute_logits(images):
        return getattr(output := eval_model(images), "logits", output)

    batch, labels = make_correct_batch(compute_logits, 3)
    hint_aug = HintAugment(reference, model, p=1, margin_share=0.5, cell_sizes=(2,), **options)
    with assert_unchanged(reference, model):
        hints, result = hint_aug.inspect(batch, labels), hint_aug(batch, labels)
    assert_perturbations_close(
        result,
        oracle.compute_default_output(
            compute_logits, batch, labels, make_patch_mask(hints, batch), cell_size=2, margin_share=0.5
        ),
        batch,
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("any_cpu_kernels")
def test_family_with_full_tuning(family):
    model = FAMILIES[family]()
    reference = frozen_reference(model)
    assert (assert_presets_match_oracle(reference, perturb_parameters(model, 0.05)).divergence > 0.01).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.usefixtures("fast_cpu_kernels")
def test_family_with_peft(family, dora):
    pretrained = FAMILIES[family]()
    targets = r".*\.(qkv|q_proj|v_proj|query|value|fc1|mlp\.0)"
    model = perturb_parameters(
        get_peft_model(copy.deepcopy(pretrained), LoraConfig(target_modules=targets, use_dora=dora)), 0.1
    )
    hints = assert_presets_match_oracle(frozen_reference(model), model)
    assert (hints.divergence > 0.001).all()


@pytest.mark.parametrize("reference_first", [False, True])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_lora_on_torchvisions_attention_leaves_the_weights_bit_identical(reference_first):
    pretrained, (batch, labels) = from_torchvision(), make_random_batch()
    vit = copy.deepcopy(pretrained)
    early_reference = frozen_reference(vit)
    model = perturb_parameters(get_peft_model(vit, LoraConfig(target_modules=["self_attention"])), 0.1)
    hint_aug = HintAugment.paper(
        early_reference if reference_first else frozen_reference(model), model, mean=0.5, std=0.5
    )
    model(hint_aug(batch, labels))
    with assert_unchanged(model):
        hints, result = hint_aug.inspect(batch, labels), hint_aug(batch, labels)
    assert_close(hints.reference_scores.flatten(1), compute_eager_scores(pretrained, batch, layer=1))
    assert_close(
        hints.tuned_scores.flatten(1), compute_eager_scores(copy.deepcopy(model).merge_and_unload(), batch, layer=1)
    )
    assert_perturbations_match(result, compute_paper_output(model, batch, hints), batch)


def test_lora_on_the_patch_embedding():
    model = perturb_parameters(get_peft_model(make_vit(), LoraConfig(target_modules=["proj"])), 0.1)
    assert_presets_match_oracle(frozen_reference(model), model)


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.usefixtures("any_cpu_kernels")
def test_benchmark_tuning_methods(tuning):
    vit = make_vit()
    reference = frozen_reference(vit)
    assert_presets_match_oracle(reference.network, perturb_parameters(TUNINGS[tuning](vit), 0.1))


def test_linear_probe():
    backbone = make_vit(num_classes=0).requires_grad_(False)
    assert not assert_presets_match_oracle(backbone, BackboneWithHead(backbone, nn.Identity())).overfit.any()


class PromptedViT(nn.Module):
    """VPT variants. At block i, `prompt_counts[i]` prompts at `position` replace the previous block's prompts."""

    def __init__(self, vit, position, prompt_counts):
        super().__init__()
        self.vit, self.position = vit.requires_grad_(False), position
        self.prompts = nn.ParameterList([torch.randn(1, count, 32) for count in prompt_counts])

    def forward(self, images):
        tokens = self.vit._pos_embed(self.vit.patch_embed(images))
        insert_index, prompt_count = {"first": 0, "before": 1, "after": tokens.shape[1]}[self.position], 0
        for index, block in enumerate(self.vit.blocks):
            if index < len(self.prompts):
                prompts = self.prompts[index].expand(len(images), -1, -1)
                tokens, prompt_count = (
                    torch.cat([tokens[:, :insert_index], prompts, tokens[:, insert_index + prompt_count :]], dim=1),
                    prompts.shape[1],
                )
            tokens = block(tokens)
        return self.vit.head(self.vit.norm(tokens)[:, prompt_count if self.position == "first" else 0])


@pytest.mark.parametrize("position", ["first", "before", "after"])
@pytest.mark.parametrize("prompt_counts", [(4,), (4, 4, 4), (0, 9, 2)], ids=["shallow", "deep", "uneven"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.usefixtures("any_cpu_kernels")
def test_prompt_tuning(position, prompt_counts, fused):
    vit = make_vit()
    for block in vit.blocks:
        block.attn.fused_attn = fused
    model, prompt_count = PromptedViT(vit, position, prompt_counts), prompt_counts[:2][-1]
    patch_offset = 1 if position == "after" else 1 + prompt_count
    assert_presets_match_oracle(vit, model, patch_offset=patch_offset)

    batch, labels = make_random_batch()
    scores = HintAugment.paper(vit, model, query="cls").inspect(batch, labels).tuned_scores
    row = compute_eager_attention(model, batch, layer=1)[:, :, prompt_count if position == "first" else 0]
    assert_close(scores.flatten(1), row[:, :, patch_offset : patch_offset + NUM_PATCHES].sum(dim=1))


class TokenMixer(nn.Module):
    """An adapter that mixes neighbouring tokens, as convolutional adapters do."""

    def forward(self, tokens):
        return tokens + 0.1 * tokens.roll(1, dims=1) + 0.1 * tokens.roll(-1, dims=1)


def test_untraceable_token_layout_requires_num_prefix_tokens():
    reference = make_vit()
    model = copy.deepcopy(reference)
    model.blocks[0] = nn.Sequential(model.blocks[0], TokenMixer())
    with pytest.raises(ValueError, match="num_prefix_tokens"):
        assert_presets_match_oracle(reference, model)
    assert_presets_match_oracle(reference, model, num_prefix_tokens=1)


class LinearEmbedding(nn.Linear):
    def forward(self, images):
        return super().forward(rearrange(images, "b c (r h) (k w) -> b (r k) (c h w)", h=PATCH_SIZE, w=PATCH_SIZE))


def test_linear_patch_embedding_requires_patch_size():
    model = make_vit()
    model.patch_embed = LinearEmbedding(3 * PATCH_SIZE**2, 32)
    with pytest.raises(ValueError, match="patch_size"):
        assert_presets_match_oracle(copy.deepcopy(model), model)
    assert_presets_match_oracle(copy.deepcopy(model), model, patch_size=PATCH_SIZE)


class PreprocessingModel(nn.Sequential):
    def forward(self, images):
        return super().forward(images.flip(1) * torch.tensor([1.0, -2.0, 3.0])[:, None, None])


def test_gradient_includes_preprocessing_inside_the_model():
    model, (batch, labels) = PreprocessingModel(make_vit()), make_random_batch()
    hint_aug = HintAugment.paper(copy.deepcopy(model), model, mean=0.5, std=0.5)
    expected = compute_paper_output(model, batch, hint_aug.inspect(batch, labels))
    assert_perturbations_match(hint_aug(batch, labels), expected, batch)


def quantise_layers(vit, bits):
    for block in vit.blocks:
        shape = (block.mlp.fc1.in_features, block.mlp.fc1.out_features)
        layer = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False) if bits == 8 else bnb.nn.LinearNF4(*shape)
        layer.load_state_dict(block.mlp.fc1.state_dict())
        block.mlp.fc1 = layer.to("cpu")
    return vit


@pytest.mark.usefixtures("any_cpu_kernels")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_run", [False, True])
def test_quantised_layers_match_float_layers_and_are_unchanged(bits, has_run):
    exact = make_vit(embed_dim=64)
    batch, labels = make_correct_batch(exact)
    model, control = (quantise_layers(copy.deepcopy(exact), bits) for _ in range(2))
    if has_run:
        model(batch)
    options = {"selection": "all", "objective": "untargeted"}
    result = HintAugment.paper(frozen_reference(model), model, **options)(batch, labels)
    assert_perturbations_match(
        result, HintAugment.paper(frozen_reference(exact), exact, **options)(batch, labels), batch, 0.8
    )
    assert_close(model(batch), control(batch))
    model(batch).sum().backward()
    assert model.pos_embed.grad.any()


@pytest.mark.parametrize("bits", [4, 8])
def test_reference_of_a_quantised_model_with_lora(bits):
    vit, batch = quantise_layers(make_vit(embed_dim=64), bits), make_random_batch()[0]
    expected = copy.deepcopy(vit).eval()(batch)
    model = perturb_parameters(get_peft_model(vit, LoraConfig(target_modules=["qkv", "fc1"])), 0.1)
    assert_close(frozen_reference(model)(batch), expected)


def test_reference_of_a_transformers_model_with_add_adapter():
    model, batch = FAMILIES["hf ViT"](), make_random_batch()[0]
    expected = model(batch).logits
    model.add_adapter(LoraConfig(target_modules=r".*\.(q_proj|query)", init_lora_weights=False))
    assert not torch.allclose(model(batch).logits, expected, atol=1e-3)
    assert_close(frozen_reference(model)(batch).logits, expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_head_with_weight_norm(weight_norm):
    baseline = make_vit()
    model, (batch, labels) = copy.deepcopy(baseline), make_correct_batch(baseline)
    weight_norm(model.head)
    model(batch).sum().backward()
    results = [HintAugment(frozen_reference(vit), vit)(batch, labels) for vit in (model, baseline)]
    assert_perturbations_close(*results, batch)


def make_hierarchical_model(family):
    if family == "ConvNeXt":
        model = timm.create_model("convnext_atto", dims=(8, 16, 16, 32), depths=(1, 1, 1, 1), num_classes=NUM_CLASSES)
    else:
        options = {"img_size": 64, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4}
        model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=NUM_CLASSES, **options)
    return perturb_parameters(model, 0.15).eval()


@pytest.mark.parametrize("family", ["Swin", "ConvNeXt"])
def test_without_a_reference_every_image_gets_a_higher_loss(family):
    model = make_hierarchical_model(family)
    batch, labels = make_correct_batch(model, 6, (3, 64, 64))
    with assert_unchanged(model):
        result = HintAugment(None, model, p=1, low_precision=False)(batch, labels)
    before, after = (nn.functional.cross_entropy(model(x), labels, reduction="none") for x in (batch, result))
    assert (after > before).all()


@pytest.mark.parametrize("family", ["Swin", "ConvNeXt"])
@pytest.mark.parametrize(("options", "expected_size"), [({}, 16), ({"patch_size": 8}, 8), ({"patch_size": 32}, 32)])
def test_without_a_reference_patch_size_sets_the_grid(family, options, expected_size):
    model = make_hierarchical_model(family)
    batch, labels = make_correct_batch(model, 4, (3, 64, 64))
    result = HintAugment(None, model, p=1, num_patches=3, low_precision=False, **options)(batch, labels)
    is_changed = (result != batch).any(dim=1, keepdim=True)
    changed_fractions = nn.functional.avg_pool2d(is_changed.float(), expected_size).flatten(1)
    assert (changed_fractions > 0).sum(dim=1).tolist() == [3] * 4
    assert (changed_fractions > 0.9).sum(dim=1).tolist() == [3] * 4


@pytest.mark.parametrize("family", ["Swin", "ConvNeXt"])
def test_error_for_a_model_without_global_attention_suggests_no_reference(family):
    model = make_hierarchical_model(family)
    with pytest.raises(ValueError, match=r"HintAugment\(None, model\)"):
        HintAugment(frozen_reference(model), model)(*make_random_batch(2, (3, 64, 64)))


@pytest.mark.skipif(not os.environ.get("HINTAUG_REAL_WEIGHTS"), reason="downloads 430 MB: set HINTAUG_REAL_WEIGHTS=1")
@pytest.mark.parametrize(("name", "grid_size"), [("google/vit-base-patch16-224", 14), ("facebook/dinov2-small", 16)])
def test_real_weights(name, grid_size):
    pretrained = transformers.AutoModelForImageClassification.from_pretrained(name)
    model = perturb_parameters(
        get_peft_model(pretrained, LoraConfig(target_modules=r".*\.(q_proj|v_proj|query|value)")), 0.03
    )
    reference, (batch, labels) = frozen_reference(model), make_random_batch(2, (3, 224, 224), num_classes=2)
    hint_aug = HintAugment.paper(reference, model, mean=0.5, std=0.5)
    hints, result = hint_aug.inspect(batch, labels), hint_aug(batch, labels)
    for scores, vit in ((hints.reference_scores, reference), (hints.tuned_scores, model)):
        expected = compute_eager_scores(
            vit, batch, layer=4, num_patches=grid_size**2, center_index=(grid_size - 1) // 2 * (grid_size + 1)
        )
        assert_close(scores.flatten(1), expected, atol=1e-4, rtol=1e-3)
    assert_perturbations_match(result, compute_paper_output(model, batch, hints), batch)
