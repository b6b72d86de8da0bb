"""Parts for TensorFlow loops. Nothing here imports torch."""

from byolkit.tf.batches import Padding, Predictor, StepLoader
from byolkit.tf.encoder import dropout
from byolkit.tf.export import export_model, export_saved_model, saved_model_of
from byolkit.tf.launching import launch, trace_graph
from byolkit.tf.model import TaskModel, load_task_model
from byolkit.tf.pretrained import Pretrained
from byolkit.tf.state import Gradients, TrainingState, build_optimizer, loss_function
from byolkit.tf.tasks import Split, TaskData, load_task_data, write_predictions
