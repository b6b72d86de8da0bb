"""How well frozen features tell classes apart."""

import torch
from torch import Tensor
from torch.nn import functional

from byolkit.metrics.labelled import folds, vote

_PENALTY = 1e-3  # on the squared weights, beside the mean loss


def probe_metrics(
    evaluation: dict[str, Tensor], fitting: dict[str, Tensor] | None
) -> dict[str, float]:
    """`eval_knn_accuracy` and `eval_linear_accuracy`, from dicts of `features` and `labels`.

    Without `fitting`, each fifth of the evaluation data is classified from the other four.
    """
    labelled = evaluation["labels"] >= 0
    features, labels = evaluation["features"][labelled].float(), evaluation["labels"][labelled]
    if fitting is not None:
        trials = [(fitting["features"].float(), fitting["labels"], features, labels)]
    else:
        parts = map(torch.from_numpy, folds(labels.numpy()))
        trials = [(features[~p], labels[~p], features[p], labels[p]) for p in parts]
    metrics = {}
    for name, classify in {"knn": nearest_neighbour_classes, "linear": linear_classes}.items():
        correct = sum(int((classify(*trial[:3]) == trial[3]).sum()) for trial in trials)
        metrics[f"eval_{name}_accuracy"] = correct / len(labels)
    return metrics


def nearest_neighbour_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    known, queries = functional.normalize(known), functional.normalize(queries)
    return torch.from_numpy(vote(known.numpy(), labels.numpy(), queries.numpy()))


@torch.enable_grad()
def linear_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features. It is convex, so there is nothing to tune."""
    std, mean = torch.std_mean(known, 0, correction=0)
    known, queries = ((features - mean) / std.clamp(min=1e-6) for features in (known, queries))
    weight = torch.zeros(known.shape[1], int(labels.max()) + 1, requires_grad=True)
    bias = torch.zeros(weight.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(known @ weight + bias, labels)
        loss = loss + _PENALTY / 2 * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return (queries @ weight + bias).argmax(1)
