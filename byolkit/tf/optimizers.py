"""Keras optimizers by name, and a quicker AdamW."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from byolkit.base.errors import UserError, suggestion


def build_optimizer(model: keras.Model, name: str, **settings: float) -> keras.optimizers.Optimizer:
    """Any Keras optimizer by name, without decay on biases and norms. Call it in the scope.

    `beta_1`, `beta_2` and `epsilon` are passed on only to Adam and its kin.
    """
    classes: dict[str, Any] = {
        own.lower(): value
        for own, value in vars(keras.optimizers).items()
        if inspect.isclass(value) and own not in ("Optimizer", "LossScaleOptimizer")
    }
    if (chosen := classes.get(name.lower())) is None:
        hint = suggestion(name.lower(), classes) or f" There are {', '.join(classes)}."
        raise UserError(f"--optimizer: Keras has no {name!r}.{hint}")
    if chosen.__name__ not in ("Adam", "AdamW", "Adamax", "Nadam", "Lamb"):
        settings = {key: settings[key] for key in settings.keys() - {"beta_1", "beta_2", "epsilon"}}
    optimizer = (FusedAdamW if chosen is keras.optimizers.AdamW else chosen)(**settings)
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if v.ndim < 2])
    optimizer.build(model.trainable_variables)
    return optimizer


class FusedAdamW(keras.optimizers.AdamW):
    """Keras' formula in one kernel. Keras itself passes over each weight a dozen times."""

    def build(self, variables: Any) -> None:
        super().build(variables)
        self._places = {_identity(variable.value): n for n, variable in enumerate(variables)}

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        momentum, velocity = (
            [v for v in self.variables if v.name.endswith(kind)][self._places[_identity(variable)]]
            for kind in ("momentum", "velocity")
        )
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
