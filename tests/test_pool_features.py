"""The features that `HintedDataset` takes from each kind of network, and the input that it gives to it."""

import warnings

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torch.nn.functional import linear, normalize
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from hintaug_transforms import frozen_reference
from hintaug_transforms.pseudolabel.features import FeatureExtractor
from hintaug_transforms.pseudolabel.samples import ImageSource
from tests.pool_helpers import create_vit

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
VISION = {"image_size": 32, "patch_size": 8, **LAYERS}
TEXT = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, **LAYERS}


class Wrapper(nn.Module):
    """A user's module, whose forward is `function(self, images)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, images):
        return self.function(self, images)


def extract_features(network, images, preprocess=torch.clone, batch_size=2):
    extractor = FeatureExtractor(network, preprocess)
    source = ImageSource(images, "labelled", extractor.image_mode)
    extractor.trace(source)
    return extractor.extract(source, batch_size, 0)[0]


def assert_features(network, compute_expected, device="cpu", size=32):
    """Three images in batches of two, so that the last batch has another size than the traced one."""
    images = torch.randn(3, 3, size, size)
    actual = extract_features(network.to(device), images)
    with torch.no_grad():
        expected = compute_expected(network.eval(), images.to(device)).cpu()
    assert_close(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def create_transformers_model(name, **options):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**(options if "vision_config" in options else VISION | options)))


def compute_pre_logits(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True)


HEADS = {
    "any name": lambda self, features: self.proj(features),
    "probabilities": lambda self, features: (self.proj(features) / 2).softmax(dim=1),
    "functional": lambda self, features: linear(input=features, weight=self.proj.weight),
    "matmul": lambda self, features: features @ normalize(self.proj.weight).T,
    "einsum": lambda self, features: torch.einsum("cd,bd->bc", self.proj.weight, features),
    "distance": lambda self, features: -torch.cdist(features, self.proj.weight),
    "normalised logits": lambda self, features: normalize(self.proj(features)),
    "squeezed": lambda self, features: self.proj(features)[:, 0].squeeze(),
    "tuple": lambda self, features: (logits := self.proj(features), logits.argmax(dim=1), logits.sum()),
    "dict": lambda self, features: {"scores": self.proj(features), "extra": None},
    "two layers": lambda self, features: self.square(self.proj(features)),
}


@pytest.mark.parametrize("name", HEADS)
def test_head_is_found_whatever_computes_it(name, device):
    children = {"proj": nn.Linear(32, 5), "square": nn.Linear(5, 5), "head": create_vit(num_classes=0)}
    network = Wrapper(lambda self, images: HEADS[name](self, self.head(images)), **children)
    assert_features(network, lambda self, images: self.head(images), device)


def test_pass_with_a_linear_module_as_head_runs_without_a_function_mode_and_leaves_no_hook():
    model, has_mode = create_vit(), []
    model.norm.register_forward_hook(lambda _, args, __: has_mode.append(torch.overrides.has_torch_function(args)))
    extract_features(model, torch.randn(3, 3, 32, 32))
    assert (has_mode[0], any(has_mode[1:])) == (True, False)
    assert not model.head._forward_hooks


def test_linear_subclass_with_an_unknown_kernel_is_a_head():
    class ElementwiseLinear(nn.Linear):
        def forward(self, features):
            return (features[:, None] * self.weight).sum(dim=2)

    network = nn.Sequential(create_vit(num_classes=0), ElementwiseLinear(32, 20))
    assert_features(network, lambda self, images: self[0](images))


def test_shared_head_gives_the_input_of_its_returned_call():
    def classify(self, images):
        features = self.backbone(images)
        return [self.head(scale * features) for scale in (2, 1, 3)][1]

    network = Wrapper(classify, backbone=create_vit(num_classes=0), head=nn.Linear(32, 5))
    assert_features(network, lambda self, images: self.backbone(images))


@pytest.mark.parametrize("num_classes", [0, 5])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_nfnet", "test_mambaout", "lcnet_035"])
def test_timm_convolutional_networks(name, num_classes):
    assert_features(timm.create_model(name, num_classes=num_classes), compute_pre_logits, size=64)


@pytest.mark.parametrize("num_classes", [0, 32])
@pytest.mark.parametrize("name", ["vit_base_patch16_siglip_224", "deit_tiny_distilled_patch16_224"])
def test_timm_transformers(name, num_classes):
    assert_features(create_vit(name, num_classes=num_classes), compute_pre_logits)


def test_convolutional_head_before_the_pooling():
    network = torchvision.models.squeezenet1_1(num_classes=5)
    assert_features(network, lambda self, images: self.features(images).mean(dim=(2, 3)), size=64)


def test_torchvision_vit_with_its_zero_head(device):
    def run_without_head(model, images):
        model.heads = nn.Identity()
        return model(images)

    assert_features(torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5), run_without_head, device)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["qkv"], "modules_to_save": ["head"]},
        {"target_modules": ["head"], "init_lora_weights": False},
        {"target_modules": ["head"], "init_lora_weights": False, "use_dora": True},
    ],
)
def test_peft_models(options):
    assert_features(peft.get_peft_model(create_vit(), peft.LoraConfig(r=2, **options)), compute_pre_logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("num_classes", [0, 5])
@pytest.mark.parametrize(
    "wrap",
    [
        frozen_reference,
        lambda model: nn.Sequential(torch.compile(model, backend="eager")),
        lambda model: torch.jit.trace(model, torch.zeros(2, 3, 32, 32)),
    ],
)
def test_wrapped_and_compiled_models(wrap, num_classes):
    model = create_vit(num_classes=num_classes).eval()
    assert_features(wrap(model), lambda _, images: compute_pre_logits(model, images))


def test_residual_stream_without_a_final_norm_has_no_head():
    def run_blocks(self, images):
        tokens = self.embed(images.flatten(2))
        return (tokens + self.mlp(tokens)).mean(dim=1)

    mlp = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
    assert_features(Wrapper(run_blocks, embed=nn.Linear(1024, 8), mlp=mlp), run_blocks)


@pytest.mark.parametrize(
    ("name", "options", "compute_expected"),
    [
        ("ViTForImageClassification", {}, lambda model, images: model.vit(images)[0][:, 0]),
        ("ViTModel", {"output_hidden_states": True}, lambda model, images: model(images)[0][:, 0]),
        ("ViTMAEModel", {"mask_ratio": 0.0}, lambda model, images: model(images)[0][:, 0]),
        ("DeiTForImageClassificationWithTeacher", {}, lambda model, images: model.deit(images)[0][:, :2].mean(dim=1)),
        ("Dinov2Model", {}, lambda model, images: model(images)[1]),
        ("IJepaModel", {}, lambda model, images: model(images)[0].mean(dim=1)),
        ("SiglipVisionModel", {}, lambda model, images: model(images).pooler_output),
        ("SiglipVisionModel", {"vision_use_head": False}, lambda model, images: model(images)[0].mean(dim=1)),
        *(
            (name, {"vision_config": VISION, "text_config": TEXT}, lambda model, images: model.vision_model(images)[1])
            for name in ("CLIPModel", "SiglipModel")
        ),
    ],
)
def test_transformers_models(name, options, compute_expected):
    assert_features(create_transformers_model(name, **options), compute_expected)


def test_peft_model_with_a_task_type():
    config = peft.LoraConfig(target_modules="all-linear", task_type="FEATURE_EXTRACTION")
    model = peft.get_peft_model(create_transformers_model("Dinov2Model"), config)
    assert_features(model, lambda model, images: model(pixel_values=images).pooler_output)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda maps: maps,
        lambda maps: maps.permute(0, 2, 3, 1),
        lambda maps: maps.permute(0, 2, 3, 1).contiguous(),
        lambda maps: maps.flatten(2),
        lambda maps: maps.flatten(2).mT,
        lambda maps: [maps, maps + 0],
    ],
)
def test_feature_maps_are_averaged_over_positions_in_any_layout(rearrange):
    network = Wrapper(lambda self, images: rearrange(self.stem(images)), stem=nn.Conv2d(3, 6, 8, stride=8))
    assert_features(network, lambda self, images: self.stem(images).mean(dim=(2, 3)))


def test_channels_are_found_when_all_axes_have_one_size():
    network = Wrapper(lambda self, images: self.stem(images).permute(0, 2, 3, 1), stem=nn.Conv2d(3, 4, 8, stride=8))
    assert_features(network, lambda self, images: self.stem(images).mean(dim=(2, 3)))


@pytest.mark.parametrize("class_token", [True, False])
def test_tokens_give_the_class_token_or_their_mean(class_token):
    model = create_vit(num_classes=0, global_pool="", class_token=class_token)
    assert_features(model, lambda model, images: model(images)[:, 0] if class_token else model(images).mean(dim=1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, images: self.vit(images * (torch.rand_like(images) > 0.75)), "must be deterministic"),
        (lambda self, images: self.vit(images) + torch.randn(32) + 1000, "must be deterministic"),
        (lambda self, images: self.vit(images).argmax(dim=1), "floating-point tensor"),
        (lambda self, images: torch.from_numpy(self.vit(images).numpy()), "PyTorch computes"),
        (lambda self, images: self.vit(images[..., :16]), r"shape \(2, 3, 32, 32\).*preprocess="),
        (lambda self, images: (self.vit(images)[:, None] - torch.eye(3, 32)).square().sum(dim=2), "3 scores"),
        (lambda self, images: self.vit(images) * torch.nan, r"NaN or infinite features for labelled\[0\]"),
    ],
)
def test_unusable_reference_is_refused(function, message):
    with pytest.raises(ValueError, match=f"reference.*{message}"):
        extract_features(Wrapper(function, vit=create_vit(num_classes=0)), torch.randn(3, 3, 32, 32))


@pytest.mark.parametrize("use_autocast", [False, True])
def test_half_precision_gives_float32_features(use_autocast, device):
    model, images = create_vit().to(device), torch.randn(3, 3, 32, 32)
    expected = extract_features(model, images)
    with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
        actual = extract_features(model if use_autocast else model.bfloat16(), images)
    assert_close(actual, expected, atol=0.1, rtol=0)
    assert not actual.equal(expected)


def test_timm_data_config_prepares_the_input(device):
    model = timm.create_model("resnet10t", num_classes=0).eval().to(device)
    image = Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 50).convert("RGB")
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)
    assert_close(extract_features(model, [image], None), model(pixels[None].to(device)).cpu(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("create_model", "channel_count"),
    [
        (create_vit, 3),
        (lambda: create_vit(in_chans=1), 1),
        (lambda: timm.models.mlp_mixer._create_mixer("mixer_s16_224", img_size=32, embed_dim=16, num_blocks=1), 3),
    ],
)
def test_input_has_the_size_and_the_channels_that_the_model_was_built_for(create_model, channel_count):
    model = create_model().eval()
    actual = extract_features(nn.Sequential(model), [Image.new("RGB", (50, 70), (51, 51, 51))], None)
    assert_close(actual, compute_pre_logits(model, torch.full((1, channel_count, 32, 32), -0.6)), atol=1e-4, rtol=0)


def test_image_processor_prepares_the_input_or_preprocess_is_requested(tmp_path):
    create_transformers_model("Dinov2Model").save_pretrained(tmp_path)
    model, images = transformers.Dinov2Model.from_pretrained(tmp_path), [Image.new("RGB", (50, 70), (51, 51, 51))]
    for network in (model, nn.Linear(3, 3)):
        with pytest.raises(ValueError, match="Pass preprocess="):
            extract_features(network, images, None)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=[0.1] * 3).save_pretrained(tmp_path)
    expected = model(torch.full((1, 3, 32, 32), -3.0)).pooler_output
    assert_close(extract_features(model, images, None), expected, atol=1e-4, rtol=0)


def test_large_jpeg_is_reduced_in_the_decoder_unless_the_user_preprocesses(tmp_path, monkeypatch):
    Image.radial_gradient("L").resize((800, 600)).convert("RGB").save(tmp_path / "photo.jpg")
    sizes, decode_sample, model = [], ImageSource.decode_sample, create_vit()

    def record_size(*args):
        sizes.append((image := decode_sample(*args)).size)
        return image

    monkeypatch.setattr(ImageSource, "decode_sample", record_size)
    reduced = extract_features(model, tmp_path, None)
    assert sizes[-1] == (100, 75)
    assert_close(reduced, extract_features(model, [Image.open(tmp_path / "photo.jpg").copy()], None), atol=0.05, rtol=0)
    extract_features(model, tmp_path, lambda image: to_tensor(image.resize((32, 32))))
    assert sizes[-1] == (800, 600)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_synchronisation_count_does_not_grow_with_the_batch_count():
    model, counts = create_vit().cuda(), []
    for image_count in (4, 4, 40):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                extract_features(model, [Image.new("RGB", (40, 40))] * image_count, None)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchronizing" in str(warning.message) for warning in caught))
    assert 0 < counts[1] == counts[2]
