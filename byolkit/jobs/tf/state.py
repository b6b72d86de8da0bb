"""The loss, the optimizer, accumulated gradients, and what a checkpoint stores."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from byolkit.core.errors import MISFIT_ADVICE, NOT_FINITE, UserError, refusing, suggestion

_FIRST_LOSS_SCALE = 2.0**15
_STEPS_BETWEEN_DOUBLINGS = 2000  # both as in Keras' LossScaleOptimizer
_ADAM_FAMILY = ("Adam", "AdamW", "Adamax", "Nadam", "Lamb")
_ADAM_SETTINGS = ("beta_1", "beta_2", "epsilon")

LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
# An embedding's is sparse, and an unused weight has none.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


def loss_function(name: str | None, is_regression: bool) -> LossFunction:
    """From labels (batch, choices) and logits (batch, choices, classes) to each choice's loss.

    A Keras loss gets probabilities, and one-hot labels unless its name has `sparse` in it.
    """
    if name is None and not is_regression:
        return lambda labels, logits: tf.nn.sparse_softmax_cross_entropy_with_logits(
            tf.cast(labels, tf.int32), logits
        )
    name = name or "mean_squared_error"
    try:
        found = keras.losses.get(name)
    except ValueError:
        hint = suggestion(name, dir(keras.losses)) or " Name one of keras.losses."
        raise UserError(f"--loss: Keras has no {name!r}.{hint}") from None
    function = found.call if isinstance(found, keras.losses.Loss) else found

    def losses(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        if is_regression:
            return function(labels[..., None], logits)
        labels = tf.cast(labels, tf.int32)
        targets = labels if "sparse" in name.lower() else tf.one_hot(labels, tf.shape(logits)[-1])
        return function(targets, tf.nn.softmax(logits))

    return losses


class Gradients:
    """Each replica's sum of gradients over a step's micro-batches, and fp16's loss scale.

    Keras' own accumulation and loss scaling branch inside the graph, which a strategy cannot run,
    and its clipping comes before the sum over replicas. Make this in the strategy's scope.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        local = {
            "synchronization": tf.VariableSynchronization.ON_READ,
            "aggregation": tf.VariableAggregation.SUM,
        }
        self._sums = [tf.Variable(tf.zeros(v.shape), trainable=False, **local) for v in variables]
        self._is_scaled = keras.config.dtype_policy().name == "mixed_float16"
        scale = _FIRST_LOSS_SCALE if self._is_scaled else 1.0
        self.loss_scale = tf.Variable(scale, trainable=False)
        self.saved = {"loss_scale": self.loss_scale} if self._is_scaled else {}

    def add(self, gradients: Sequence[Gradient]) -> None:
        """On a replica: add a micro-batch's gradients of the scaled loss."""
        for total, gradient in zip(self._sums, gradients, strict=True):
            if gradient is not None:
                total.assign_add(tf.convert_to_tensor(gradient))

    def reduce(self) -> tuple[list[tf.Tensor], tf.Tensor]:
        """On a replica: the step's gradient over all replicas, and its norm. Clears the sums."""
        local = [total.read_value() for total in self._sums]
        if self._is_scaled:
            local = [total / self.loss_scale for total in local]
        summed = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, local)
        with tf.control_dependencies(summed):
            for total in self._sums:
                total.assign(tf.zeros_like(total))
        return summed, tf.linalg.global_norm(summed)

    def adjust_loss_scale(self, step: int, *, finite: bool) -> None:
        """In fp16, halve the scale after an overflow, and double it at regular steps."""
        if self._is_scaled and (not finite or step % _STEPS_BETWEEN_DOUBLINGS == 0):
            self.loss_scale.assign(self.loss_scale.numpy() * (2 if finite else 0.5))


class TrainingState:
    """The model's and the optimizer's variables and the loss scale, as a tf.train.Checkpoint."""

    def __init__(
        self, model: keras.Model, optimizer: keras.optimizers.Optimizer, gradients: Gradients
    ) -> None:
        # As lists: tracking the Keras objects themselves leaves some of their state out.
        self._lists = {
            "model": [variable.value for variable in model.variables],
            "optimizer": [variable.value for variable in optimizer.variables],
        }
        self._extra = gradients.saved

    def size_in_bytes(self) -> int:
        """About what a checkpoint takes, with its copy of the model for transformers."""
        variables = 2 * self._lists["model"] + self._lists["optimizer"]
        return sum(4 * variable.shape.num_elements() for variable in variables)

    def save(self, folder: Path) -> None:
        if not all(np.isfinite(v.numpy()).all() for values in self._lists.values() for v in values):
            raise UserError(NOT_FINITE)
        tf.train.Checkpoint(**self._lists, **self._extra).write(str(folder / "variables"))

    def load(self, folder: Path | None) -> None:
        """Restore a checkpoint. With None there is nothing to do."""
        if folder is None:
            return
        path = str(folder / "variables")
        fault = f"{folder} does not fit this script's model"
        with refusing(fault, MISFIT_ADVICE, AssertionError, ValueError):
            status = tf.train.Checkpoint(**self._lists).read(path)
            status.expect_partial().assert_existing_objects_matched()
        # The precision may have changed, and with it whether there is a loss scale.
        tf.train.Checkpoint(**self._extra).read(path).expect_partial()


def build_optimizer(model: keras.Model, name: str, **settings: float) -> keras.optimizers.Optimizer:
    """Any Keras optimizer by name, without decay on biases and norms. Call it in the scope.

    `beta_1`, `beta_2` and `epsilon` are passed on only to Adam and its variants.
    """
    classes: dict[str, type[keras.optimizers.Optimizer]] = {
        key.lower(): value
        for key, value in vars(keras.optimizers).items()
        if inspect.isclass(value) and key not in ("Optimizer", "LossScaleOptimizer")
    }
    if (chosen := classes.get(name.lower())) is None:
        hint = suggestion(name.lower(), classes) or f" There are {', '.join(classes)}."
        raise UserError(f"--optimizer: Keras has no {name!r}.{hint}")
    if chosen.__name__ not in _ADAM_FAMILY:
        settings = {key: value for key, value in settings.items() if key not in _ADAM_SETTINGS}
    if chosen is keras.optimizers.AdamW:
        chosen = FusedAdamW
    optimizer = chosen(**settings)
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if v.ndim < 2])
    optimizer.build(model.trainable_variables)
    return optimizer


class FusedAdamW(keras.optimizers.AdamW):
    """Keras' formula in one kernel. Keras itself passes over each weight a dozen times."""

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._indices = {_identity(variable.value): n for n, variable in enumerate(variables)}

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        index = self._indices[_identity(variable)]
        momentum = [slot for slot in self.variables if slot.name.endswith("momentum")][index]
        velocity = [slot for slot in self.variables if slot.name.endswith("velocity")][index]
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, tf.float32),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


def _identity(variable: tf.Variable) -> int:
    """The same for each replica's copy."""
    return id(tf.distribute.get_strategy().extended.value_container(variable))
