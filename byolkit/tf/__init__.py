"""Parts for TensorFlow loops. Nothing here imports torch."""

from byolkit.tf.batches import Padding as Padding
from byolkit.tf.batches import Predictor as Predictor
from byolkit.tf.batches import StepLoader as StepLoader
from byolkit.tf.encoder import dropout as dropout
from byolkit.tf.export import export_model as export_model
from byolkit.tf.export import export_saved_model as export_saved_model
from byolkit.tf.export import saved_model_of as saved_model_of
from byolkit.tf.launching import launch as launch
from byolkit.tf.launching import trace_graph as trace_graph
from byolkit.tf.model import TaskModel as TaskModel
from byolkit.tf.model import load_task_model as load_task_model
from byolkit.tf.pretrained import Pretrained as Pretrained
from byolkit.tf.state import Gradients as Gradients
from byolkit.tf.state import TrainingState as TrainingState
from byolkit.tf.state import build_optimizer as build_optimizer
from byolkit.tf.state import loss_function as loss_function
from byolkit.tf.tasks import Split as Split
from byolkit.tf.tasks import TaskData as TaskData
from byolkit.tf.tasks import load_task_data as load_task_data
from byolkit.tf.tasks import write_predictions as write_predictions
