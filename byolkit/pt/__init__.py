"""Parts for PyTorch loops under Accelerate."""

from byolkit.evaluator import evaluation_mode
from byolkit.pt.collectives import gather_with_gradients, mean_over_processes
from byolkit.pt.devices import full_precision, to_device
from byolkit.pt.gradient_cache import GradientCache
from byolkit.pt.heads import mlp_head, share_batch_norm
from byolkit.pt.launching import launch, launch_job
from byolkit.pt.loaders import StepLoader, accumulate, evaluation_loader
from byolkit.pt.optimizers import LARS, adamw, clip_gradients, parameter_groups, set_learning_rate
from byolkit.pt.state import TrainingState
