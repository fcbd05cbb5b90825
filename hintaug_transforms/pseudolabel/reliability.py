"""Probabilities about the pool, each class and each image, from logistic models of the evidence."""

from functools import cached_property

from torch import Tensor

from hintaug_transforms.pseudolabel.assignment import Assignment
from hintaug_transforms.pseudolabel.coefficients import COEFFICIENTS
from hintaug_transforms.pseudolabel.embedding import Points
from hintaug_transforms.pseudolabel.evidence import Evidence, Statistics

_MIN_BALANCED_PROBABILITY = 0.25


class Reliability:
    """Three stages of models, for the pool, the classes and the images. Each stage is an input of the next.

    The stages are lazy, so that the calibration can fit `coefficients` in the same order.
    """

    def __init__(self, evidence: Evidence, coefficients: dict[str, dict[str, float]] = COEFFICIENTS) -> None:
        self.evidence, self.coefficients = evidence, coefficients
        self.pool_statistics = evidence.describe_pool()

    @cached_property
    def pool_probabilities(self) -> Statistics:
        """That the pool is `complete` (has most classes), `balanced` (in equal sizes) and `pure` (has no others)."""
        return {name: self._evaluate(name, self.pool_statistics) for name in ("complete", "balanced", "pure")}

    @cached_property
    def assignment(self) -> Assignment:
        """The assignment whose constraint on class sizes suits the pool."""
        is_balanced = self.pool_probabilities["balanced"] > _MIN_BALANCED_PROBABILITY
        return self.evidence.balanced if is_balanced else self.evidence.relaxed

    @cached_property
    def class_statistics(self) -> Statistics:
        return self.evidence.describe_classes() | self.pool_probabilities

    @cached_property
    def presence(self) -> Tensor:
        """For each class, the probability that the pool has an image of it."""
        return self._evaluate("present", self.class_statistics)

    def describe_images(self, points: Points, scores: Tensor) -> tuple[Tensor, Statistics]:
        """The predicted class of each of `points`, and the inputs of the image model."""
        predictions = (scores + self.assignment.bias).argmax(dim=1)
        class_inputs = {
            name: self.class_statistics[name] for name in ("log_size", "member_score", "inverse_shot_count")
        }
        inputs = {name: values[predictions] for name, values in (class_inputs | {"presence": self.presence}).items()}
        return predictions, self.evidence.describe_images(
            points, scores, predictions
        ) | inputs | self.pool_probabilities

    def predict_classes(self, points: Points, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted class of each of `points`, and the probability that it is correct."""
        predictions, statistics = self.describe_images(points, scores)
        return predictions, self._evaluate("correct", statistics)

    def _evaluate(self, model_name: str, statistics: Statistics) -> Tensor:
        weights = self.coefficients[model_name]
        terms = [weights[name] * values for name, values in statistics.items()]
        return (sum(terms[1:], terms[0]) + weights["intercept"]).sigmoid()
