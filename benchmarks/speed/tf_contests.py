"""The TensorFlow step, beside Keras' `fit` and transformers' Trainer on the same batches."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from report import Settings, speed_row
from text_contests import train_with_trainer
from turns import Clock, run_script, script_options, take_turns

if TYPE_CHECKING:
    import tensorflow as tf
    import train_tf

    from byolkit.jobs.tf.batches import Arrays
    from byolkit.jobs.tf.data import TaskData

_STEPS = 4  # in a turn


def training(settings: Settings) -> Iterator[list[str]]:
    options = {
        "model_name_or_path": settings.small_model,
        "train_file": settings.data("mrpc/train.tsv"),
    }
    steps = _STEPS * (settings.turns + 2)
    contenders = {
        "ours": partial(run_script, "train_tf.py", options, work=tokens),
        "fit": partial(keras_fit, options, steps),
        "trainer": partial(trainer, options, steps),
    }
    records = take_turns(contenders, settings.turns, _STEPS)
    yield speed_row("TensorFlow step", "Keras fit", records["ours"], records["fit"], 1.2)
    yield speed_row("TensorFlow step", "Trainer", records["ours"], records["trainer"], None)


def tokens(batch: Arrays) -> float:
    return float(batch["attention_mask"].sum())


def keras_fit(flags: Mapping[str, object], steps: int, clock: Clock) -> None:
    """Our Keras model, with Keras' own AdamW and clipping. Its batches are made beforehand."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf

    from byolkit.jobs.tf.model import load_task_model

    options, data, batches = _our_batches(flags, steps)
    model = load_task_model(data.pretrained, options.task, data.task.labels, seed=options.seed)

    class WithDropout(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def call(self, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
            return self.model(batch, seed=batch["seed"])

    def on_train_batch_begin(step: int, logs: object) -> None:
        clock.tick()
        clock.work += tokens(batches[step])

    optimizer = keras.optimizers.AdamW(
        options.learning_rate, options.weight_decay, global_clipnorm=options.max_grad_norm
    )
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if v.ndim < 2])
    fitted = WithDropout()
    fitted.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    specs = {name: tf.TensorSpec([None] * v.ndim, v.dtype) for name, v in batches[0].items()}
    specs["seed"] = tf.TensorSpec([2], tf.int64)
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
    timing = keras.callbacks.LambdaCallback(on_train_batch_begin=on_train_batch_begin)
    pairs = dataset.map(lambda batch: (batch, batch["labels"])).prefetch(2)
    fitted.fit(pairs, callbacks=[timing], verbose=0, shuffle=False)


def trainer(flags: Mapping[str, object], steps: int, clock: Clock) -> None:
    import transformers

    options, data, batches = _our_batches(flags, steps)
    rows = [
        {name: batch[name][row, :length].tolist() for name in ("input_ids", "token_type_ids")}
        | {"labels": int(batch["labels"][row, 0])}
        for batch in batches
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]
    name = options.model_name_or_path
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(data.task.labels)
    )
    collator = transformers.DataCollatorWithPadding(
        transformers.AutoTokenizer.from_pretrained(name)
    )
    train_with_trainer(model, collator, rows, options.per_device_train_batch_size, clock)


def _our_batches(
    flags: Mapping[str, object], steps: int
) -> tuple[train_tf.Options, TaskData, list[Arrays]]:
    """The first batches of train_tf.py, without their axis of replicas."""
    import tensorflow as tf
    import train_tf

    from byolkit.jobs.tf.batches import Padding, StepLoader
    from byolkit.jobs.tf.workers import StrategyProcesses

    options, data = train_tf.load_data(script_options(train_tf, flags))
    for gpu in tf.config.list_physical_devices("GPU"):  # the other contenders need room too
        tf.config.experimental.set_memory_growth(gpu, True)
    alone = StrategyProcesses(tf.distribute.OneDeviceStrategy("CPU"))
    pad = Padding(data.pretrained.pad_id, options.max_seq_length)
    loaded = StepLoader(data.train, pad, options, alone, by_length=options.group_by_length).after(0)
    batches = [
        {name: values[0] for name, values in batch.items()}
        for _, _, [batch] in itertools.islice(loaded, steps)
    ]
    return options, data, batches
