"""Synthetic classes and small networks for the tests of `HintedDataset`."""

import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from hintaug_transforms import HintedDataset

WIDTH = 48
CLASS_CENTRES = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
CLASS_NAMES = ("ant", "bee", "cricket")
SHOT_LABELS = [0, 1, 2]
POOL_LABELS = [0] * 12 + [1] * 12 + [2] * 12


def create_images(labels, seed=1):
    """4x4 RGB images whose pixels are their class's centre plus Gaussian noise."""
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed))
    levels = (128 + 30 * (CLASS_CENTRES[list(labels)] + 0.4 * noise)).clamp(0, 255).byte()
    return [Image.fromarray(row.view(4, 4, 3).numpy()) for row in levels]


def create_shots(labels=SHOT_LABELS):
    return list(zip(create_images(labels, seed=2), labels, strict=True))


def create_pixel_network():
    """Its features are the normalised pixels. The dropout destroys them unless it runs in eval mode."""
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(WIDTH), nn.Dropout(0.9))


def create_vit(name="vit_tiny_patch16_224", **overrides):
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 5}
    return timm.create_model(name, **(options | overrides))


def create_dataset(labelled=None, unlabelled=None, reference=None, **options):
    return HintedDataset(
        create_pixel_network() if reference is None else reference,
        create_shots() if labelled is None else labelled,
        create_images(POOL_LABELS) if unlabelled is None else unlabelled,
        **({"preprocess": to_tensor} | options),
    )


def write_directories(root, class_names=CLASS_NAMES, convert=lambda image: image, **save_options):
    """Write the shots to `root/shots/<class>` and the pool to `root/pool`, and return those two directories."""
    images = {f"shots/{class_names[label]}/0.png": image for image, label in create_shots()}
    images |= {f"pool/{index:02}.png": image for index, image in enumerate(create_images(POOL_LABELS))}
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        convert(image).save(root / name, **save_options)
    return root / "shots", root / "pool"


def get_state(dataset):
    return dataset.labels.tolist(), dataset.predictions.tolist(), dataset.confidence.tolist(), len(dataset)
