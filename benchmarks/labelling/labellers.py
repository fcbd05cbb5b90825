"""The labellers under comparison. Each returns a label for each pool image, negative where it adds none."""

from collections.abc import Callable
from importlib import import_module

import torch
from sklearn.semi_supervised import LabelSpreading
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.labelling.tasks import Task
from hintaug_transforms.pseudolabel.labelling import label_pool


def run_label_pool(task: Task, check_pool: bool = True) -> Tensor:
    result = label_pool(task.shots.features, task.shots.labels, task.pool.features, check_pool=check_pool)
    return result.predictions.where(result.is_added, -1)


def run_label_spreading(task: Task) -> Tensor:
    """scikit-learn's LabelSpreading on a nearest-neighbour graph. Images that no label reaches are left out."""
    labels = torch.cat([task.shots.labels, torch.full_like(task.pool.labels, -1)])
    model = LabelSpreading(kernel="knn").fit(_centre_features(task).cpu().numpy(), labels.cpu().numpy())
    mass, predictions = torch.from_numpy(model.label_distributions_[len(task.shots) :]).max(dim=1)
    return predictions.where(mass > 0, -1).to(labels.device)


def run_pt_map(task: Task) -> Tensor:
    """easyfsl's PT-MAP, without the power transform, which needs non-negative features."""
    model = import_module("easyfsl.methods").PTMAP()
    model.compute_features = lambda features: features
    shots, pool = _centre_features(task).tensor_split([len(task.shots)])
    model.process_support_set(shots, task.shots.labels)
    return model(pool).argmax(dim=1)


def _centre_features(task: Task) -> Tensor:
    features = normalize(torch.cat([task.shots.features, task.pool.features]))
    return normalize(features - features.mean(dim=0))


LABELLERS: dict[str, Callable[[Task], Tensor]] = {
    "label_pool": run_label_pool,
    "label_pool-unchecked": lambda task: run_label_pool(task, check_pool=False),
    "LabelSpreading": run_label_spreading,
    "PT-MAP": run_pt_map,
    "true-labels": lambda task: task.pool.labels,
}
