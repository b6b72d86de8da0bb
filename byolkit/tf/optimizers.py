"""Keras optimizers by name, and a quicker AdamW."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from byolkit.errors import UserError, suggestion


def build_optimizer(model: keras.Model, options: Any) -> keras.optimizers.Optimizer:
    """Any Keras optimizer by name, without decay on biases and norms. Call it in the scope."""
    classes: dict[str, Any] = {
        name.lower(): value
        for name, value in vars(keras.optimizers).items()
        if inspect.isclass(value) and name not in ("Optimizer", "LossScaleOptimizer")
    }
    if (chosen := classes.get(options.optimizer.lower())) is None:
        hint = suggestion(options.optimizer.lower(), classes) or f" There are {', '.join(classes)}."
        raise UserError(f"--optimizer: Keras has no {options.optimizer!r}.{hint}")
    settings = {"learning_rate": options.learning_rate, "weight_decay": options.weight_decay}
    if chosen.__name__ in ("Adam", "AdamW", "Adamax", "Nadam", "Lamb"):
        settings |= {"beta_1": options.adam_beta1, "beta_2": options.adam_beta2}
        settings["epsilon"] = options.adam_epsilon
    optimizer = (FusedAdamW if chosen is keras.optimizers.AdamW else chosen)(**settings)
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if v.ndim < 2])
    optimizer.build(model.trainable_variables)
    return optimizer


class FusedAdamW(keras.optimizers.AdamW):
    """Keras' formula in one kernel. Keras itself passes over each weight a dozen times."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, tf.float32),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )
