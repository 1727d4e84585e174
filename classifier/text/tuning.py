"""Selects the hyperparameters and the stacking weights by log loss on validation firms.

`logits` maps each component's name to an array of shape (n_samples, n_classes).
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from classifier.text._numba import Array
from classifier.text.hyperparameters import (
    DEFAULT_LINEAR_WEIGHTS,
    DEFAULT_WEIGHTS,
    LONG_TEXT_DEFAULTS,
    TextHyperparameters,
)
from classifier.text.model import MIN_SCALED_ODDS
from classifier.text.tokenizer import has_both_fields
from classifier.text.training import (
    MAX_FULL_RATE_SAMPLES,
    ComponentModels,
    TextDataset,
    TextTrainer,
)

_LARGE_FIRM_COUNT = 100_000  # From here the validation firms are too few to justify a refit.
_MIN_FIRMS_TO_STACK, _MIN_FIRMS_TO_SEARCH = 25, 500
_FOLD_COUNT, _MAX_FOLDS_USED = 5, 3
_MAX_FOLD_SIZE, _TARGET_VALIDATION_SIZE = 3_000, 500
_MIN_GAIN, _MIN_MLP_GAIN = 0.003, 0.03  # in log loss

_L2_PENALTY = 10.0  # on the distance from the defaults, so that a few firms cannot move them far
_MAX_ITERATIONS = 20
_BLOCK_SIZE = 32  # samples; small enough to stay in the CPU cache


def tune_and_fit(
    trainer: TextTrainer, dataset: TextDataset, settings: Mapping[str, Any] | None
) -> tuple[TextHyperparameters, ComponentModels]:
    """Return the selected hyperparameters and their components. With `settings`, fit only once.

    A large register fits its stacking weights even then, which needs no second fit. Its linear
    model merits more weight than the defaults give it, or than weights tuned on a subsample.
    """
    firms = np.random.default_rng(trainer.seed).permutation(np.flatnonzero(~dataset.is_phrase))
    defaults = LONG_TEXT_DEFAULTS if dataset.has_long_texts else TextHyperparameters()
    params = defaults.apply_settings(settings or {})
    if not trainer.word_vectors:
        params = replace(params, stacking_weights={})
    is_large = len(firms) >= _LARGE_FIRM_COUNT
    if not is_large and (settings is not None or len(firms) < _MIN_FIRMS_TO_STACK):
        return params, trainer.fit_components(dataset, params)

    fold_size = min(len(firms) // _FOLD_COUNT, _MAX_FOLD_SIZE)
    if settings is None and len(firms) >= _MIN_FIRMS_TO_SEARCH:
        search_firms = firms[: fold_size + MAX_FULL_RATE_SAMPLES]
        subset_trainer, subset = _select_subset(trainer, dataset, search_firms)
        params = _search_params(subset_trainer, subset[fold_size:], subset[:fold_size], params)

    fold_count = min(_MAX_FOLDS_USED, -(-_TARGET_VALIDATION_SIZE // fold_size))
    validation_firms = firms[: fold_size * fold_count]
    fold_logits = []
    for fold in validation_firms.reshape(-1, fold_size):
        training_set = dataset[np.delete(np.arange(len(dataset)), fold)]
        components = trainer.fit_components(training_set, params)
        fold_logits.append(components.predict_logits(dataset[fold]))
    logits = {name: np.concatenate([fold[name] for fold in fold_logits]) for name in fold_logits[0]}
    params = _fit_stacking(params, logits, dataset.labels[validation_firms])
    return params, components if is_large else trainer.fit_components(dataset, params)


def _drop_mlp(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: weight for name, weight in weights.items() if name != "network"}


def _fit_stacking(
    params: TextHyperparameters, logits: Mapping[str, Array], labels: Array
) -> TextHyperparameters:
    """Fit the weights and temperature. The MLP slows prediction, so it must gain enough to stay."""
    linear_weights = _fit_stacking_weights(logits, labels, DEFAULT_LINEAR_WEIGHTS)
    weights: dict[str, float] = {}
    if "firms" in logits:
        weights = _fit_stacking_weights(logits, labels, _drop_mlp(DEFAULT_WEIGHTS))
        mlp_weights = _fit_stacking_weights(logits, labels, DEFAULT_WEIGHTS)
        loss, mlp_loss = (
            _compute_log_losses(logits, labels, w).mean() for w in (weights, mlp_weights)
        )
        if mlp_loss < loss - _MIN_MLP_GAIN:
            weights = mlp_weights
    inverse_temperature = _fit_inverse_temperature(
        logits, labels, weights or linear_weights, TextHyperparameters.inverse_temperature
    )
    return replace(
        params,
        stacking_weights=weights,
        linear_weights=linear_weights,
        inverse_temperature=inverse_temperature,
    )


def _select_subset(
    trainer: TextTrainer, dataset: TextDataset, firms: Array
) -> tuple[TextTrainer, TextDataset]:
    """Keep `firms`, then the phrases of their classes. Other classes would only slow the search."""
    classes = np.unique(dataset.labels[firms])
    phrases = np.flatnonzero(dataset.is_phrase & np.isin(dataset.labels, classes))
    subset = dataset[np.append(firms, phrases)]
    levels = [np.unique(level[classes], return_inverse=True)[1] for level in trainer.prefix_groups]
    prefix_groups = np.array(levels, np.uint32).reshape(-1, len(classes))
    labels = np.searchsorted(classes, subset.labels)
    return replace(trainer, prefix_groups=prefix_groups), replace(subset, labels=labels)


def _search_params(
    trainer: TextTrainer,
    training_set: TextDataset,
    validation_set: TextDataset,
    params: TextHyperparameters,
) -> TextHyperparameters:
    """Search by coordinate descent, keeping a change that gains more than its standard error."""

    def compute_losses(candidate: TextHyperparameters) -> Array:
        defaults, labels = _drop_mlp(candidate.stacking_weights), validation_set.labels
        without_mlp = replace(candidate, stacking_weights=defaults)
        logits = trainer.fit_components(training_set, without_mlp).predict_logits(validation_set)
        weights = _fit_stacking_weights(logits, labels, defaults or candidate.linear_weights)
        return _compute_log_losses(logits, labels, weights)

    best_losses = compute_losses(params)
    for name, directions in _list_directions(training_set, params, trainer.prefix_groups):
        for values in directions:
            previous = params
            for value in values:
                candidate = replace(params, **{name: value})
                gains = best_losses - (losses := compute_losses(candidate))
                if gains.mean() < max(_MIN_GAIN, gains.std() / np.sqrt(len(gains))):
                    break
                params, best_losses = candidate, losses
            if params is not previous:
                break
    return params


def _list_directions(
    dataset: TextDataset, initial: TextHyperparameters, prefix_groups: Array
) -> Iterator[tuple[str, list[list]]]:
    """Yield each hyperparameter that affects `dataset`, with its values in each direction."""
    yield "epoch_multiplier", [[0.5]]
    rate = initial.learning_rate
    yield "learning_rate", [[round(rate * factor**n, 2) for n in (1, 2)] for factor in (0.4, 2.3)]
    yield "margin", [[5.0]]
    yield "use_ngram_idf", [[False]]
    if len(prefix_groups):
        yield "prefix_sharing", [[0.15, 0.0]]
    if initial.position_decay:
        yield "position_decay", [[20.0], [0.0]]
    if any(map(has_both_fields, dataset.lines)):
        yield "name_weight", [[round(initial.name_weight * factor, 2)] for factor in (0.3, 3)]
    if dataset.is_phrase.any():
        yield "phrase_weight", [[0.3, 0.1]]


def _fit_stacking_weights(
    logits: Mapping[str, Array], labels: Array, defaults: Mapping[str, float]
) -> dict[str, float]:
    """Return a weight for each component in both `logits` and `defaults`, by Newton's method."""
    names = [name for name in defaults if name in logits]
    initial = np.array([defaults[name] for name in names])

    def evaluate_loss(weights: Array) -> tuple[float, Array, Array]:
        loss = _L2_PENALTY * np.sum((weights - initial) ** 2) / 2
        gradient, hessian = _L2_PENALTY * (weights - initial), _L2_PENALTY * np.eye(len(names))
        for start in range(0, len(labels), _BLOCK_SIZE):
            block = np.array([logits[name][start : start + _BLOCK_SIZE] for name in names])
            true_logits = block[:, np.arange(block.shape[1]), labels[start : start + _BLOCK_SIZE]]
            block -= true_logits[:, :, None]
            stacked = np.tensordot(weights.astype(np.float32), block, 1)
            # Not `softmax`: the loss needs the normalizing constants too.
            maxima = stacked.max(axis=1, keepdims=True)
            exponentials = np.exp(np.maximum(stacked - maxima, -40))
            totals = exponentials.sum(axis=1, keepdims=True)
            weighted = block * (exponentials / totals)
            means = weighted.sum(axis=2, dtype=np.float32)
            loss += float(np.sum(maxima + np.log(totals)))
            gradient += means.sum(axis=1)
            hessian += np.tensordot(weighted, block, ([1, 2], [1, 2])) - means @ means.T
        return loss, gradient, hessian

    weights = initial
    loss, gradient, hessian = evaluate_loss(weights)
    step = np.linalg.solve(hessian, gradient)
    for _ in range(_MAX_ITERATIONS):
        if gradient @ step < 5e-4 * len(labels):
            break
        candidate = evaluate_loss(weights - step)
        if candidate[0] < loss:
            weights, (loss, gradient, hessian) = weights - step, candidate
            step = np.linalg.solve(hessian, gradient)
        else:
            step /= 2
    return dict(zip(names, weights.round(4).tolist(), strict=True))


def _compute_log_losses(
    logits: Mapping[str, Array], labels: Array, weights: Mapping[str, float]
) -> Array:
    """Return the log loss of `labels` per sample, shape (n_samples,)."""
    stacked = _stack_logits(logits, weights)
    return logsumexp(stacked, axis=1) - stacked[np.arange(len(labels)), labels]


def _fit_inverse_temperature(
    logits: Mapping[str, Array], labels: Array, weights: Mapping[str, float], default: float
) -> float:
    """Return the factor on the top class's log odds above `MIN_SCALED_ODDS`, by grid search."""
    stacked = _stack_logits(logits, weights)
    rows, predicted = np.arange(len(stacked)), stacked.argmax(axis=1)
    top_logits = stacked[rows, predicted]
    stacked[rows, predicted] = top_logits - 40
    excess = top_logits - logsumexp(stacked, axis=1) - np.log(MIN_SCALED_ODDS)
    grid = np.linspace(0.1, 1.2, 56)
    log_odds = np.log(MIN_SCALED_ODDS) + grid[:, None] * excess[excess > 0]
    losses = np.logaddexp(0, np.where((predicted == labels)[excess > 0], -log_odds, log_odds))
    best_index = np.argmin(losses.sum(axis=1) + _L2_PENALTY * (grid - default) ** 2)
    return round(float(grid[best_index]), 2)


def _stack_logits(logits: Mapping[str, Array], weights: Mapping[str, float]) -> Array:
    stacked = np.zeros(logits["words"].shape, np.float32)
    for name, weight in weights.items():
        stacked += weight * logits[name]
    return stacked
