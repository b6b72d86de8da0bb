"""Parts for TensorFlow loops. Nothing here imports torch."""

from byolkit.tf.batches import Padding, Predictor, StepLoader
from byolkit.tf.encoder import dropout
from byolkit.tf.export import export_model, export_saved_model, saved_model_of
from byolkit.tf.launching import launch, trace_graph
from byolkit.tf.model import TaskModel, load_task_model
from byolkit.tf.optimizers import build_optimizer
from byolkit.tf.pretrained import Pretrained
from byolkit.tf.state import Gradients, TrainingState, loss_function
from byolkit.tf.tasks import Split, TaskData, load_task_data, write_predictions

__all__ = [
    "Gradients",
    "Padding",
    "Predictor",
    "Pretrained",
    "Split",
    "StepLoader",
    "TaskData",
    "TaskModel",
    "TrainingState",
    "build_optimizer",
    "dropout",
    "export_model",
    "export_saved_model",
    "launch",
    "load_task_data",
    "load_task_model",
    "loss_function",
    "saved_model_of",
    "trace_graph",
    "write_predictions",
]
