"""Custom models: the `forward` option, extra inputs, and locating the logits in the output."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import normalize
from torch.testing import assert_close

from hintaug_transforms import HintAugment, frozen_reference
from tests import oracle
from tests.helpers import (
    NUM_CLASSES,
    LambdaModule,
    assert_equal,
    assert_perturbations_close,
    find_changed_images,
    make_correct_batch,
    make_model_pair,
    make_patch_mask,
    make_pattern,
    make_random_batch,
    make_vit,
    perturb_parameters,
)
from tests.test_models import FAMILIES, SMALL_CONFIG

pytestmark = pytest.mark.usefixtures("any_cpu_kernels")


def assert_matches_oracle(reference, model, compute_logits, shape=(3, 32, 32), batch_size=8, forward=None, **inputs):
    """Compare with the oracle at p=0.5. In `compute_logits(images, indices)`, `indices` selects the extra inputs."""
    batch, labels = make_correct_batch(lambda images: compute_logits(images, slice(None)), batch_size, shape)
    hint_aug = HintAugment(reference, model, forward=forward, p=0.5, margin_share=0.5, cell_sizes=(1,))
    mask, result = make_patch_mask(hint_aug.inspect(batch, labels, **inputs), batch), hint_aug(batch, labels, **inputs)
    indices = iter(range(batch_size))
    expected = oracle.compute_default_output(
        lambda image: compute_logits(image, [next(indices)]), batch, labels, mask, cell_size=1, margin_share=0.5
    )
    is_selected = find_changed_images(result, batch)
    assert is_selected.sum() == batch_size // 2
    assert_perturbations_close(result[is_selected], expected[is_selected], batch[is_selected])


@pytest.mark.parametrize("scale", [1, 100])
def test_prototypes_outside_the_model(scale):
    (reference, model), prototypes = make_model_pair(num_classes=0), torch.randn(NUM_CLASSES, 32, requires_grad=True)

    def forward(vit, images):
        return scale * normalize(vit(images)) @ normalize(prototypes).T

    assert_matches_oracle(reference, model, lambda images, _: forward(model, images), forward=forward)
    assert prototypes.grad is None


def test_arcface_head_with_labels_as_input():
    def forward_fn(module, images, targets=None):
        cosines = normalize(module.vit(images)) @ normalize(module.centers).T
        return 30 * (cosines if targets is None else cosines - 0.01 * nn.functional.one_hot(targets, NUM_CLASSES))

    model = LambdaModule(forward_fn, vit=make_vit(num_classes=0), centers=nn.Parameter(torch.randn(NUM_CLASSES, 32)))
    targets = torch.randint(NUM_CLASSES, (8,))
    assert_matches_oracle(
        frozen_reference(model), model, lambda images, indices: model(images, targets=targets[indices]), targets=targets
    )


@pytest.mark.parametrize("batch_size", [4, 8], ids=["as many images as prompts", "more images"])
@pytest.mark.parametrize("bare_reference", [False, True])
def test_clip_with_its_text_tower(batch_size, bare_reference):
    text_config = {key: SMALL_CONFIG[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    text_config |= {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "intermediate_size": 64}
    config = transformers.CLIPConfig(text_config=text_config, vision_config=SMALL_CONFIG | {"intermediate_size": 64})
    model, prompts = perturb_parameters(transformers.CLIPModel(config), 0.15), torch.randint(3, 50, (4, 17))

    def forward(clip, images, input_ids):
        return clip(pixel_values=images, input_ids=input_ids).logits_per_image

    reference = frozen_reference(model.vision_model if bare_reference else model)
    compute_logits = lambda images, _: forward(model, images, prompts)  # noqa: E731
    assert_matches_oracle(reference, model, compute_logits, batch_size=batch_size, forward=forward, input_ids=prompts)


def test_features_captured_by_a_hook():
    (reference, model), head, captured = make_model_pair(), nn.Linear(32, 3), {}
    model.blocks[-1].register_forward_hook(lambda _, args, output: captured.update(tokens=output))

    def forward(vit, images):
        vit(images)
        return head(captured["tokens"].mean(dim=1))

    assert_matches_oracle(reference, model, lambda images, _: forward(model, images), forward=forward)


def test_peft_with_a_task_type():
    config = LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(FAMILIES["hf ViT"](), config)

    def forward(network, images):
        return network(pixel_values=images).logits

    assert_matches_oracle(frozen_reference(model), model, lambda images, _: forward(model, images), forward=forward)


def add_age_input(vit):
    return LambdaModule(
        lambda m, images, age: m.vit(images) * m.age_scale(age), vit=vit, age_scale=nn.Linear(2, NUM_CLASSES)
    )


@pytest.mark.parametrize("bare_reference", [False, True])
def test_per_image_input_is_indexed_with_the_batch(bare_reference):
    model, age = add_age_input(make_vit()), torch.randn(8, 2)
    reference = frozen_reference(model.vit if bare_reference else model)
    assert_matches_oracle(reference, model, lambda images, indices: model(images, age=age[indices]), age=age)


def test_keyword_input_is_passed_to_both_models():
    model = FAMILIES["hf ViT"]()
    compute_logits = lambda images, _: model(images, interpolate_pos_encoding=True).logits  # noqa: E731
    assert_matches_oracle(
        frozen_reference(model), model, compute_logits, shape=(3, 48, 40), interpolate_pos_encoding=True
    )


def test_every_entry_point_accepts_extra_inputs():
    model, age = add_age_input(make_vit()), torch.randn(8, 2)
    batch, labels = make_correct_batch(lambda images: model(images, age=age))

    def make_augmenter(**options):
        return HintAugment(frozen_reference(model), model, p=1, **options)

    expected, sample = make_augmenter()(batch, labels, age=age), {"image": batch, "label": labels, "age": age}
    assert find_changed_images(expected, batch).all()
    assert_close(make_augmenter(chunk_size=3)(batch, labels, age=age), expected)
    assert_equal(make_augmenter().preview(batch, labels, age=age)[1], expected)
    assert_equal(make_augmenter().as_transform()(batch, labels, age=age)[0], expected)
    assert_equal(make_augmenter().as_transform(age=age)(batch, labels)[0], expected)
    assert_equal(
        make_augmenter().as_transform(inputs_getter=lambda item: {"age": item["age"]})(sample)["image"], expected
    )
    assert make_augmenter()(batch[:0], labels[:0], age=age[:0]).shape == (0, 3, 32, 32)


def make_model_with_output(format_output, **overrides):
    def forward_fn(module, images):
        features = module.vit.forward_head(module.vit.forward_features(images), pre_logits=True)
        return format_output(features, module.vit.head(features), module)

    return LambdaModule(forward_fn, vit=make_vit(**overrides), projection=nn.Linear(32, 16), other=nn.Linear(32, 3))


@pytest.mark.parametrize(
    "format_output",
    [
        lambda features, logits, _: (features, logits),
        lambda features, logits, _: [logits, features],
        lambda features, logits, m: {"embedding": normalize(m.projection(features)), "scores": logits},
        lambda features, logits, m: {"other": m.other(features), "logits": logits},
        lambda features, logits, _: (logits.softmax(dim=1), logits),
        lambda features, logits, _: logits.log_softmax(dim=1),
    ],
)
@pytest.mark.parametrize("num_classes", [NUM_CLASSES, 32], ids=["5 classes", "as many classes as features"])
def test_logits_are_found_among_other_outputs(format_output, num_classes):
    model = make_model_with_output(format_output, num_classes=num_classes)
    assert_matches_oracle(frozen_reference(model.vit), model, lambda images, _: model.vit(images))


@pytest.mark.parametrize(
    ("format_output", "cause"),
    [
        (lambda features, logits, _: features, "features"),
        (lambda features, logits, _: normalize(features), "features"),
        (lambda features, logits, _: logits.softmax(dim=1), "probabilities"),
        (lambda features, logits, _: logits.sigmoid(), "probabilities"),
        (lambda features, logits, m: (m.other(features), logits), "several|multiple|ambiguous|more than one"),
        (lambda features, logits, _: logits.argmax(dim=1), "shape"),
    ],
)
def test_output_without_unambiguous_logits_is_rejected(format_output, cause):
    model = make_model_with_output(format_output)
    with pytest.raises(ValueError, match=make_pattern(cause, "logits", "forward=")):
        HintAugment(frozen_reference(model), model)(*make_random_batch())


@pytest.mark.parametrize("head_name", ["proj", "embedding", "output_projection"])
def test_head_attribute_name_does_not_matter(head_name):
    def forward_fn(module, images):
        return getattr(module, head_name)(module.vit(images))

    model = LambdaModule(forward_fn, vit=make_vit(num_classes=0), **{head_name: nn.Linear(32, 7)})
    assert_matches_oracle(frozen_reference(model), model, lambda images, _: model(images))


@pytest.mark.parametrize("wrap", [lambda vit: vit, lambda vit: get_peft_model(vit, LoraConfig(target_modules=["qkv"]))])
def test_headless_model_is_rejected_with_and_without_forward(wrap):
    model = wrap(make_vit(num_classes=0))
    with pytest.raises(ValueError, match=make_pattern("features", "forward=")):
        HintAugment(frozen_reference(model), model)(*make_random_batch())
    with pytest.raises(ValueError, match=make_pattern("forward", "logits", "features")):
        HintAugment(frozen_reference(model), model, forward=lambda vit, images: vit(images))(*make_random_batch())


def test_forward_that_ignores_its_model_argument_gives_correct_reference_scores():
    (reference, model), (batch, labels) = make_model_pair(), make_random_batch()
    hints = HintAugment(reference, model, forward=lambda _, images: model(images)).inspect(batch, labels)
    expected = HintAugment(copy.deepcopy(reference), model).inspect(batch, labels)
    assert_equal(hints.reference_scores, expected.reference_scores)
