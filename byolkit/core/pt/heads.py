"""BYOL's projector and predictor, and BatchNorm over all processes."""

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.pt.collectives import gather_with_gradients


def mlp_head(input_size: int, hidden_size: int, output_size: int, norm: str) -> nn.Sequential:
    """Linear, norm, ReLU, Linear. `norm` is "batch" or "layer"."""
    norms = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
    return nn.Sequential(
        # BatchNorm would subtract a bias again, and leave Adam to amplify its rounding errors.
        nn.Linear(input_size, hidden_size, bias=norm != "batch"),
        norms[norm](hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, output_size),
    )


def sync_batch_norm(model: nn.Module, accelerator: Accelerator, per_device_batch: int) -> None:
    """Make torch's own BatchNorms in `model` take their statistics over all processes.

    A subclass may do more than normalise, so it is left as it is, and named.
    """
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if accelerator.num_processes == 1:
        if per_device_batch == 1 and any(norm.training for norm in norms):
            raise UserError(
                "BatchNorm cannot normalise one example. Raise --per_device_train_batch_size, "
                "and lower --gradient_accumulation_steps to match."
            )
        return
    for norm in norms:
        if type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            norm.__class__ = _SyncBatchNorm
    training = {type(norm) for norm in norms if norm.training}
    for kind in training - {_SyncBatchNorm, nn.SyncBatchNorm}:
        warn(f"{kind.__name__} takes its statistics from each process's own batch.")


class _SyncBatchNorm(_BatchNorm):
    """As torch's SyncBatchNorm, but it runs on any device and never waits for it.

    Every process's batch must have the same size.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        features = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.ndim)]
        local = torch.stack(torch.var_mean(features, others, correction=0))
        variances, means = gather_with_gradients(local[None]).unbind(1)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        self._track(mean, variance, count=len(means) * input.numel() // input.shape[1])

        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        shift = (self.bias if self.affine else 0) - mean * scale
        shape = [1, -1] + [1] * (input.ndim - 2)
        return torch.addcmul(shift.view(shape), features, scale.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if not self.track_running_stats:
            return
        running_mean, running_variance, batches = self.buffers()
        batches += 1
        momentum = 1 / batches if self.momentum is None else self.momentum
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * count / (count - 1), momentum)
