"""Refitting the classifier head of an early exit, by logistic regression on its input features."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from repmaf.data.images import ImageArray
from repmaf.data.preprocessing import Preprocessing, choose_batch_size
from repmaf.data.splits import Splits
from repmaf.ensembles.model import Ensemble, sum_paths
from repmaf.evaluation.intervals import ProportionEstimate
from repmaf.evaluation.metrics import TOP1, resolve_targets
from repmaf.progress import Progress

_MAX_TRAIN_IMAGES = 10_000
_L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
_MAX_ITERATIONS = 60
# The floor of a feature's standard deviation, as a fraction of the features' RMS. An early class
# token is nearly constant, and standardizing it would amplify its rounding error.
_MIN_RELATIVE_STD = 0.3


@dataclass(frozen=True)
class FittedHead:
    weight: Tensor
    bias: Tensor
    top1: ProportionEstimate  # On the test set. Without labels, the agreement with the full model.


@dataclass(frozen=True)
class _FeatureSet:
    features: Tensor  # [exits, images, width]
    targets: Tensor  # Without labels, the full model's predictions.
    full_predictions: Tensor


def refit_heads(
    ensemble: Ensemble,
    exits: Sequence[int],
    splits: Splits,
    preprocessing: Preprocessing,
    class_count: int,
    progress: Progress,
) -> tuple[list[FittedHead], ProportionEstimate]:
    """Return a head for each block number in `exits`, and the full model's top-1 on the test set.

    Each head is fitted on the training set, with the L2 penalty of the lowest validation loss.
    """
    batch_size = 4 * choose_batch_size(preprocessing.size)

    def extract_feature_set(
        batches: Iterable[ImageArray], image_count: int, description: str
    ) -> _FeatureSet:
        parts = []
        for start, images in zip(range(0, image_count, batch_size), batches, strict=False):
            progress.update(description, start / image_count)
            if len(images):
                parts.append(_extract_features(ensemble, exits, images, preprocessing))
        return _FeatureSet(
            torch.cat([part.features for part in parts], 1),
            torch.cat([part.targets for part in parts]),
            torch.cat([part.full_predictions for part in parts]),
        )

    train_count = min(splits.train_count, _MAX_TRAIN_IMAGES)
    train = extract_feature_set(
        splits.iterate_training_batches(batch_size), train_count, "Extracting training features"
    )
    validation, test = (
        extract_feature_set(_iterate_batches(images, batch_size), len(images), "Scoring")
        for images in (splits.validation, splits.test)
    )
    test_targets = test.targets.numpy()
    heads = []
    for index in range(len(exits)):
        progress.update("Refitting the head", index / len(exits))
        weight, bias = min(
            fit_regularization_path(train.features[index], train.targets, class_count),
            key=lambda head: functional.cross_entropy(
                functional.linear(validation.features[index], *head), validation.targets
            ).item(),
        )
        logits = functional.linear(test.features[index], weight, bias)
        top1 = TOP1.estimate_score(TOP1.predict_classes(logits.numpy()), test_targets)
        heads.append(FittedHead(weight, bias, top1))
    return heads, TOP1.estimate_score(test.full_predictions.numpy(), test_targets)


def fit_regularization_path(
    features: Tensor, targets: Tensor, class_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the weight and bias for each L2 penalty, warm-started from the previous solution."""
    min_std = 1e-6 + _MIN_RELATIVE_STD * features.square().mean().sqrt()
    mean = features.mean(0)
    std = features.std(0, correction=0).clamp_min(min_std)
    standardized = (features - mean) / std
    weight = torch.zeros(class_count, features.shape[1], requires_grad=True)
    bias = torch.zeros(class_count, requires_grad=True)

    def compute_loss_and_gradients(penalty: float) -> Tensor:
        weight.grad = bias.grad = None
        loss = functional.cross_entropy(functional.linear(standardized, weight, bias), targets)
        loss = loss + penalty / 2 * weight.square().sum()
        torch.autograd.backward(loss)
        return loss.detach()

    for penalty in _L2_PENALTIES:
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
        )
        optimizer.step(partial(compute_loss_and_gradients, penalty))  # type: ignore[no-untyped-call]
        folded_weight = weight.detach() / std  # The standardization is folded into the layer.
        yield folded_weight, bias.detach() - folded_weight @ mean


def _iterate_batches(images: ImageArray, batch_size: int) -> Iterator[ImageArray]:
    return (images[start : start + batch_size] for start in range(0, len(images), batch_size))


@torch.no_grad()
def _extract_features(
    ensemble: Ensemble, exits: Sequence[int], images: ImageArray, preprocessing: Preprocessing
) -> _FeatureSet:
    inputs = torch.from_numpy(preprocessing.normalize_pixels(images.pixels))
    features = []
    for block_number, paths in enumerate(ensemble.iterate_exit_paths(inputs), 1):
        if block_number in exits:
            features.append(ensemble.apply_head(sum_paths(paths), pre_logits=True))
    predictions = TOP1.predict_classes(ensemble.apply_head(sum_paths(paths)).numpy())
    # The prediction for non-finite logits is -1, which cross-entropy rejects as a target.
    targets = resolve_targets(images.targets, predictions.clip(min=0))
    return _FeatureSet(torch.stack(features), torch.tensor(targets), torch.tensor(predictions))
