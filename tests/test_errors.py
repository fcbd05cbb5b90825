"""Invalid input raises an error that names the cause, and changes no state."""

import copy

import accelerate
import pytest
import timm
import torch
from peft import LoraConfig, get_peft_model
from timm.models.vision_transformer import ParallelThingsBlock
from torch import nn
from torch.nn.parallel import DataParallel
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from hintaug_transforms import HintAugment
from tests.helpers import NUM_CLASSES, assert_unchanged, make_model_pair, make_pattern, make_vit
from tests.test_models import BackboneWithHead, from_transformers

BATCH, LABELS = torch.linspace(-1, 1, 4 * 3 * 32 * 32).view(4, 3, 32, 32), torch.arange(4)


@pytest.mark.parametrize(
    ("batch", "labels", "error", "terms"),
    [
        (BATCH.byte(), LABELS, TypeError, ["uint8", "ToDtype"]),
        (BATCH.abs() * 255, LABELS, ValueError, ["255", "ToDtype"]),
        (BATCH.abs() * 510 - 1, LABELS, ValueError, ["255", "ToDtype"]),
        (BATCH[0], LABELS, ValueError, ["batch", r"\(3, 32, 32\)"]),
        (BATCH.numpy(), LABELS, TypeError, ["batch", "tensor", "ndarray"]),
        (BATCH, [0, 1, 2, 3], TypeError, ["labels", "tensor", "list"]),
        (BATCH, LABELS[:3], ValueError, ["labels", "4", r"\(3,\)"]),
        (BATCH, LABELS.float(), TypeError, ["labels", "int", "float32"]),
        (BATCH, LABELS + 2, ValueError, ["labels", "got 5"]),
        (BATCH, LABELS - 1, ValueError, ["labels", r"got -1\b"]),
        (BATCH, torch.rand(4, 3), ValueError, ["labels", "5", "3"]),
        (BATCH, -torch.ones(4, NUM_CLASSES), ValueError, ["label", r"got -1\b"]),
        (BATCH, torch.full((4, NUM_CLASSES), torch.nan), ValueError, ["label", "got nan"]),
    ],
)
def test_invalid_batch_or_labels_are_rejected(batch, labels, error, terms):
    pair = make_model_pair()
    hint_aug = HintAugment(*pair)
    with assert_unchanged(hint_aug, *pair), pytest.raises(error, match=make_pattern(*terms)):
        hint_aug(batch, labels)


def make_pair_with_shared_adapters():
    vit = make_vit()
    return vit, get_peft_model(vit, LoraConfig(target_modules=["qkv"]))


def make_identical_pair(model):
    return copy.deepcopy(model), model


def make_swin():
    options = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=32, num_classes=NUM_CLASSES, **options)


def offload_block(vit):
    accelerate.cpu_offload(vit.blocks[1], execution_device="cpu")
    return vit


def wrap_in_stub(name, model):
    """DeepSpeed needs a compiler and an accelerator, and is detected by its class name, so a stub suffices."""
    return type(name, (nn.Sequential,), {})(model)


def make_overlapping_vit():
    vit = make_vit(dynamic_img_size=True)
    vit.patch_embed.proj.stride = (4, 4)
    return vit


class NoGradBackbone(nn.Sequential):
    def forward(self, images):
        with torch.no_grad():
            features = self[0](images)
        return self[1](features)


@pytest.mark.parametrize(
    ("make_pair", "terms"),
    [
        (lambda: (make_vit(),) * 2, ["reference", "itself|same", "frozen_reference"]),
        (lambda: (vit := make_vit(), DataParallel(vit)), ["reference", "itself|same", "frozen_reference"]),
        (make_pair_with_shared_adapters, ["lora_A", "frozen_reference"]),
        (lambda: (make_vit(patch_size=16), make_vit()), ["grid", r"\(2, 2\)|2x2", r"\(4, 4\)|4x4"]),
        (lambda: (make_vit(num_heads=4), make_vit()), ["heads", "4", "2"]),
        (lambda: make_identical_pair(timm.create_model("resnet10t", num_classes=NUM_CLASSES)), ["attention", "CNN"]),
        (lambda: make_identical_pair(make_swin()), ["attention", "Swin"]),
        (
            lambda: make_identical_pair(make_vit(block_fn=ParallelThingsBlock)),
            ["attention", "block", "several|multiple|parallel|more than one"],
        ),
        (lambda: make_identical_pair(make_vit(num_classes=0)), ["logits", "forward="]),
        (lambda: make_identical_pair(make_vit(num_classes=32_769)), ["32,?768", "32,?769", "untargeted"]),
        (lambda: make_identical_pair(nn.Sequential(v2.Resize(64), make_vit(img_size=64))), ["resize"]),
        (lambda: make_identical_pair(nn.Sequential(v2.Normalize([0.5], [0.5]), make_vit())), ["input", "mean", "std"]),
        (
            lambda: make_identical_pair(NoGradBackbone(make_vit(num_classes=0), nn.Linear(32, NUM_CLASSES))),
            ["no_grad", "requires_grad_"],
        ),
        (lambda: (make_vit().to("meta"), make_vit()), ["reference", "meta"]),
        (lambda: (vit := make_vit(), offload_block(copy.deepcopy(vit))), ["meta", "device_map"]),
        (lambda: (vit := make_vit(), wrap_in_stub("DeepSpeedEngine", copy.deepcopy(vit))), ["DeepSpeed", "DDP"]),
        (lambda: make_identical_pair(make_overlapping_vit()), ["overlap", "stride"]),
    ],
)
def test_unsupported_models_are_rejected(make_pair, terms):
    with pytest.raises(ValueError, match=make_pattern(*terms)):
        HintAugment.paper(*make_pair())(BATCH, LABELS)


@pytest.mark.parametrize("mask_ratio", [0.0, 0.75])
def test_masked_autoencoder_is_rejected(mask_ratio):
    encoder = from_transformers("ViTMAEModel", "ViTMAEConfig", mask_ratio=mask_ratio)
    with pytest.raises(ValueError, match=make_pattern("token", "ViTMAE")):
        HintAugment(*make_identical_pair(BackboneWithHead(encoder, lambda output: output.last_hidden_state[:, 0])))(
            BATCH, LABELS
        )


def test_cls_query_requires_a_class_token():
    with pytest.raises(ValueError, match="query='mean'"):
        HintAugment(*make_model_pair(class_token=False, global_pool="avg"), query="cls")(BATCH, LABELS)


@pytest.mark.parametrize("option", [{"eps": 0.01}, {"strength": "constant"}, {"patch_transform": torch.sqrt}])
def test_options_in_pixel_units_require_mean_and_std(option):
    reference, model = make_model_pair()
    del reference.pretrained_cfg, model.pretrained_cfg
    with pytest.raises(ValueError, match=make_pattern("mean", "std", "mean=0")):
        HintAugment(reference, model, **option)


def test_call_in_a_dataloader_worker_is_rejected():
    hint_aug = HintAugment(*make_model_pair())
    loader = DataLoader(
        [0], num_workers=1, collate_fn=lambda _: hint_aug(BATCH, LABELS), multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match=make_pattern("DataLoader", "training loop")):
        next(iter(loader))
