"""Hint-Aug data augmentation for few-shot tuning of vision transformers."""

from hintaug_transforms import functional
from hintaug_transforms.augment import HintAugment
from hintaug_transforms.hints import Hints, Stats
from hintaug_transforms.models.reference import frozen_reference
from hintaug_transforms.pseudolabel.dataset import HintedDataset

__version__ = "0.2.0"

__all__ = ["HintAugment", "HintedDataset", "Hints", "Stats", "frozen_reference", "functional"]
