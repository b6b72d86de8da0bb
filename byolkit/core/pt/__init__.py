"""Parts for PyTorch loops under Accelerate."""

from byolkit.core.pt.collectives import gather_with_gradients, mean_over_processes
from byolkit.core.pt.devices import full_precision, to_device
from byolkit.core.pt.gradient_cache import GradientCache
from byolkit.core.pt.heads import mlp_head, sync_batch_norm
from byolkit.core.pt.launching import launch, launch_job
from byolkit.core.pt.loaders import MicroBatches, StepLoader, accumulate, collate, evaluation_loader
from byolkit.core.pt.optimizers import (
    LARS,
    adamw,
    clip_gradients,
    parameter_groups,
    set_learning_rate,
)
from byolkit.core.pt.state import Stateful, TrainingState
from byolkit.evaluator import evaluation_mode
