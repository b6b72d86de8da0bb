"""A loss over a whole step's examples, in the memory of one micro-batch.

(Gao et al. 2021, arXiv 2101.06983.)
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from byolkit.core.pt.loaders import MicroBatches, accumulate
from byolkit.core.pt.state import running_statistics

Batch = TypeVar("Batch")
Outputs = TypeVar("Outputs", bound=Tensor | Sequence[Tensor])


class GradientCache(Generic[Outputs]):
    """`loss` takes a list with what `forward` gives for each micro-batch.

    Make it before the `accumulate` loop. Inside, add `cache.surrogate_loss(outputs)` to each
    micro-batch's loss. Their values and gradients add up to those of one large batch. With several
    micro-batches, that costs one more forward for each, without activations.
    """

    def __init__(
        self,
        batches: MicroBatches[Batch],
        model: nn.Module,
        forward: Callable[[Batch], Outputs],
        loss: Callable[[list[Outputs]], Tensor],
    ) -> None:
        self._loss = loss
        self._number = 0  # of the next micro-batch
        self._earlier: list[Outputs] = []  # of all micro-batches but the last
        self._gradients: list[Sequence[Tensor]] = []
        if len(batches) == 1:
            return
        statistics = [(buffer, buffer.clone()) for buffer in running_statistics(model)]
        # MPS has no attention dropout under no_grad.
        with torch.set_grad_enabled(next(model.parameters()).is_mps):
            *self._earlier, last = (_leaves(forward(b)) for b in accumulate(batches, model))
        for buffer, before in statistics:
            buffer.copy_(before)
        leaves = [leaf for outputs in self._earlier for leaf in _tensors(outputs)]
        total = loss([*self._earlier, last])
        gradients = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
        self._gradients = [[next(gradients) for _ in _tensors(o)] for o in self._earlier]

    def surrogate_loss(self, outputs: Outputs) -> Tensor:
        """Zero, with the loss's gradient for these outputs.

        The last micro-batch gets the loss itself, which also trains any weights that it has.
        """
        number = self._number
        self._number += 1
        if number == len(self._earlier):
            return self._loss([*self._earlier, outputs])
        pairs = zip(_tensors(outputs), self._gradients[number], strict=True)
        surrogate = torch.stack([(output * gradient).sum() for output, gradient in pairs]).sum()
        return surrogate - surrogate.detach()


def _tensors(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _leaves(outputs: Outputs) -> Outputs:
    leaves = [tensor.detach().requires_grad_() for tensor in _tensors(outputs)]
    return leaves[0] if isinstance(outputs, Tensor) else leaves  # type: ignore[return-value]
