"""Classifiers on frozen features: the baselines that tuning has to exceed."""

from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize, one_hot

# Maps the training features, their labels and the held-out features to the held-out logits.
FrozenClassifier = Callable[[Tensor, Tensor, Tensor], Tensor]

# Converts cosines to logits. It affects the held-out loss but not the accuracy.
_COSINE_SCALE = 10.0


def classify_nearest_mean(features: Tensor, labels: Tensor, held_out: Tensor) -> Tensor:
    """Cosine similarity to each class mean, after centring on the mean of the training features."""
    center = normalize(features).mean(dim=0)
    features, held_out = (normalize(normalize(part) - center) for part in (features, held_out))
    return _COSINE_SCALE * held_out @ normalize(one_hot(labels).float().T @ features).T


def classify_linear_probe(features: Tensor, labels: Tensor, held_out: Tensor) -> Tensor:
    """Logistic regression on unit vectors, with weak L2 regularisation."""
    probe = LogisticRegression(C=100, max_iter=1000).fit(normalize(features).numpy(), labels.numpy())
    return torch.from_numpy(probe.predict_log_proba(normalize(held_out).numpy())).float()
