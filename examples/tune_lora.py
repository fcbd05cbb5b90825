"""Tune a pretrained ViT with LoRA and HintAugment on a few labelled images, and classify an unlabelled pool."""

import argparse
import csv
import json
import math
import os
import random
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import timm
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2
from tqdm import tqdm

from hintaug_transforms import HintAugment, HintedDataset, frozen_reference
from hintaug_transforms.pseudolabel.images import find_image_files, open_image

Samples = list[tuple[Any, str]]  # (path or PIL image, class name)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NUM_WORKERS = min(8, os.cpu_count() or 0) if DEVICE.type == "cuda" else 0
BATCH_SIZE = 16
MIN_LABELLING_SIZE = 224  # pretrained features are much less accurate at lower resolutions


class ImageDataset(Dataset[tuple[Tensor, int]]):
    """Decodes images as HintedDataset does."""

    def __init__(self, samples: Samples, classes: list[str], transform: v2.Transform) -> None:
        self.samples, self.classes, self.transform = samples, classes, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, name = self.samples[index]
        return self.transform(open_image(image)), self.classes.index(name)


def list_samples(directory: Path) -> Samples:
    paths = list(find_image_files(directory))
    if not paths or any(path.parent == directory for path in paths):
        raise ValueError(f"{directory} must have a subdirectory of images per class, and no images beside them.")
    return [(path, unicodedata.normalize("NFC", path.relative_to(directory).parts[0]).strip()) for path in paths]


def find_split(data: Path, pattern: str) -> Path | None:
    """Return the subdirectory of class directories whose name has a word that starts with `pattern`."""
    parents = sorted({path.parent for path in data.glob("*/*/")})
    return next((path for path in parents if re.search(f"(?<![a-z])({pattern})", path.name.lower())), None)


def load_splits(data: Path | None, shot_count: int | None) -> tuple[Samples, Samples]:
    """Return the labelled and the held-out samples. Without a held-out split, the non-shots are held out."""
    if data is None:
        digits = load_digits()
        images = [Image.fromarray((image * 255 / 16).astype("uint8")) for image in digits.images]
        samples = list(zip(images, map(str, digits.target), strict=True))
        labelled, held_out, shot_count = samples[:-500], samples[-500:], shot_count or 4
    elif train_split := find_split(data, "train"):
        held_out_split = find_split(data, "val|dev") or find_split(data, "test|eval")
        labelled, held_out = list_samples(train_split), list_samples(held_out_split) if held_out_split else []
    else:
        labelled, held_out = list_samples(data), []
    counts = Counter(name for _, name in labelled)
    if len(counts) < 2 or any(name not in counts for _, name in held_out):
        raise ValueError(
            f"--data needs labelled images of 2 or more classes, and of each held-out one: {list(counts)}."
        )
    if shot_count is None:
        return labelled, held_out
    if small_classes := [name for name, count in counts.items() if count < shot_count]:
        raise ValueError(f"--shots is {shot_count}, but the classes {small_classes} have fewer images.")
    random.Random(0).shuffle(labelled)
    groups = [[sample for sample in labelled if sample[1] == name] for name in counts]
    shots = [sample for group in groups for sample in group[:shot_count]]
    return shots, held_out or [sample for group in groups for sample in group[shot_count:]]


def load_backbone(name: str, size: int) -> Any:
    try:
        return timm.create_model(name, pretrained=True, img_size=size, num_classes=0).to(DEVICE)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"--model must be a pretrained timm ViT, got {name!r}: {error}") from error


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")


@torch.no_grad()
def compute_outputs(model: nn.Module, dataset: ImageDataset, description: str) -> Tensor:
    model.eval()
    loader = tqdm(DataLoader(dataset, BATCH_SIZE, num_workers=NUM_WORKERS), description, unit="batch")
    with autocast():
        return torch.cat([model(batch.to(DEVICE)) for batch, _ in loader]).float().cpu()


def score_linear_probe(backbone: nn.Module, labelled: ImageDataset, held_out: ImageDataset) -> float:
    """The accuracy of logistic regression on frozen features: the baseline that tuning has to exceed."""
    train, test = (
        (normalize(compute_outputs(backbone, split, "baseline")).numpy(), [name for _, name in split.samples])
        for split in (labelled, held_out)
    )
    return LogisticRegression(C=100, max_iter=1000).fit(*train).score(*test)


def tune_model(model: nn.Module, train: ImageDataset | HintedDataset, step_count: int, lr: float) -> None:
    hint_aug = HintAugment(frozen_reference(model), model)
    sampler = RandomSampler(train, num_samples=step_count * BATCH_SIZE)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.05)
    # OneCycleLR divides by zero if the warm-up is exactly one step long.
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, step_count, pct_start=0.1001, cycle_momentum=False)
    model.train()
    for batch, labels in tqdm(DataLoader(train, BATCH_SIZE, sampler=sampler, num_workers=NUM_WORKERS), "tuning"):
        batch, labels = batch.to(DEVICE), labels.to(DEVICE)
        with autocast():
            batch = hint_aug(batch, labels)  # the only line that the augmenter adds to the loop
            loss = cross_entropy(model(batch), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    levels, share = 255 * hint_aug.stats.step, hint_aug.stats.margin_share
    print(f"The mean perturbation was {levels:.1f} levels of 255, and removed {share:.0%} of the margin.")


def save_predictions(model: nn.Module, pool: ImageDataset, path: Path) -> None:
    confidences, labels = compute_outputs(model, pool, "predicting").softmax(dim=1).max(dim=1)
    # A leading apostrophe prevents a spreadsheet from evaluating a class name as a formula.
    names = [re.sub(r"^(?=[=+\-@'])", "'", name) for name in pool.classes]
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "predicted_class", "confidence"])
        for (image, _), label, confidence in zip(pool.samples, labels.tolist(), confidences.tolist(), strict=True):
            writer.writerow([image, names[label], f"{confidence:.4f}"])


def run_example(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    labelled, held_out = load_splits(args.data, args.shots)
    classes, size = sorted({name for _, name in labelled}), args.size or (224 if args.data else 112)
    print(f"{len(labelled)} labelled and {len(held_out)} held-out images, on {DEVICE}. Classes: {classes}")
    vit = load_backbone(args.model, size)
    mean, std = vit.pretrained_cfg["mean"], vit.pretrained_cfg["std"]
    to_input = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    crop = v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *to_input])
    augment = v2.Compose([v2.RandomResizedCrop(size, scale=(0.5, 1)), v2.RandAugment(), *to_input])

    train: ImageDataset | HintedDataset = ImageDataset(labelled, classes, augment)
    if args.unlabelled:
        encoder = vit if size >= MIN_LABELLING_SIZE else load_backbone(args.model, MIN_LABELLING_SIZE)
        with autocast():
            train = HintedDataset(encoder, labelled, args.unlabelled, augment)
        if args.corrections:
            train.load_csv(args.corrections)
        if args.out:
            train.save_csv(args.out / "labels.csv")
        print(train)
    test = ImageDataset(held_out, classes, crop)
    baseline = score_linear_probe(vit, ImageDataset(labelled, classes, crop), test) if held_out else None

    vit.reset_classifier(len(classes))
    for parameter in vit.head.parameters():
        nn.init.zeros_(parameter)
    model = get_peft_model(vit, LoraConfig(r=8, target_modules=["qkv"], modules_to_save=["head"])).to(DEVICE)
    epoch_length = math.ceil(len(labelled) / BATCH_SIZE)
    step_count = args.epochs * epoch_length if args.epochs else args.steps or max(150, 10 * epoch_length)
    tune_model(model, train, step_count, args.lr)

    if args.out:
        model.save_pretrained(args.out / "adapter")
        settings = {"model": args.model, "size": size, "classes": classes}
        (args.out / "classifier.json").write_text(json.dumps(settings, indent=2))
        if isinstance(train, HintedDataset):
            pool = [(path, classes[0]) for index, path in enumerate(train.paths) if index not in train.unreadable]
            if pool:  # its class names are placeholders
                save_predictions(model, ImageDataset(pool, classes, crop), args.out / "predictions.csv")
        print(f"Saved the results in {args.out}.")
    if held_out:
        labels = torch.tensor([classes.index(name) for _, name in held_out])
        accuracy = (compute_outputs(model, test, "evaluating").argmax(dim=1) == labels).float().mean()
        print(f"Held-out accuracy: {accuracy:.1%} of {len(held_out)} images (frozen features: {baseline:.1%})")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, add_duration = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, help="a directory per class, or train/ and val/ with those (default: digits)")
    add("--unlabelled", type=Path, help="a directory of images without labels")
    add("--corrections", type=Path, help="an edited labels.csv from an earlier round")
    add("--out", type=Path, help="the directory for the weights and the CSV files (default: nothing is saved)")
    add("--shots", type=int, help="labelled images per class (default: all, or 4 for digits)")
    add("--model", default="vit_small_patch14_dinov2.lvd142m", help="a timm ViT (default: %(default)s)")
    add("--size", type=int, help="image side in pixels (default: 224, or 112 for digits)")
    add("--lr", type=float, default=3e-4, help="peak learning rate (default: %(default)s)")
    add_duration("--steps", type=int, help="optimiser steps (default: 10 epochs, and at least 150)")
    add_duration("--epochs", type=int, help="as many steps as this many passes over the labelled images")
    args = parser.parse_args(argv)
    for name, value in vars(args).items():
        if isinstance(value, (int, float)) and not 0 < value < math.inf:
            parser.error(f"--{name} must be positive, got {value}")
    if args.corrections and not (args.unlabelled and args.corrections.is_file()):
        parser.error(f"--corrections requires --unlabelled and an existing file, got {args.corrections}")
    if args.out and (args.out / "labels.csv").exists() and not args.corrections:
        parser.error(f"{args.out / 'labels.csv'} may have corrections: pass it as --corrections, or change --out")
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
        run_example(args)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
