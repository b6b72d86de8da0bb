"""train_tf.py beside transformers' Trainer, with the same model, sequences, settings and scorer.

    python benchmarks/tf_quality.py --config configs/tf_cpu.yaml --output_dir runs/mrpc \\
        --train_file mrpc/train.tsv --eval_file mrpc/dev.tsv

It takes train_tf.py's flags, and --paired. Both sides are scored at their last step.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch
import transformers
from equal_time import ROOT, run_script

from byolkit.core.atomic import write_whole
from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.core.options.config_file import dump_config
from byolkit.core.options.fields import specs_of
from byolkit.jobs.tf.batches import Padding, StepLoader
from byolkit.jobs.tf.data import Split, TaskData
from byolkit.jobs.tf.export import export_model
from byolkit.jobs.tf.model import load_task_model
from byolkit.jobs.tf.pretrained import HEAD_CLASSES
from byolkit.jobs.tf.tasks.base import Window
from byolkit.jobs.tf.workers import StrategyProcesses

sys.path.insert(0, str(ROOT / "scripts"))
import train_tf


@dataclass(frozen=True)
class Options(train_tf.Options):
    """The benchmark."""

    paired: bool = option(
        False, "Give the Trainer our random head and our batches, for less noise."
    )


Features = dict[str, list[int] | float]  # one sequence, as the Trainer takes it

IGNORED = -100  # transformers' label for a token that has none
EVAL_BATCH_SIZE = 16


def as_features(window: Window, task: str, is_regression: bool) -> Features:
    features: Features = {"input_ids": window.ids, "token_type_ids": window.type_ids}
    labels = [
        int(label) if weight else IGNORED
        for label, weight in zip(window.labels, window.weights, strict=True)
    ]
    if task == "question-answering":
        return features | {"start_positions": labels[0], "end_positions": labels[1]}
    if task == "token-classification":
        return features | {"labels": labels}
    return features | {"labels": window.labels[0] if is_regression else labels[0]}


def with_our_head(options: train_tf.Options, data: TaskData, folder: Path) -> str:
    """Save the base model with the random head that train_tf.py starts from."""
    folder.mkdir(parents=True, exist_ok=True)
    model = load_task_model(data.pretrained, options.task, data.task.labels, seed=options.seed)
    export_model(folder, model, data.pretrained, data.pretrained.name)
    return str(folder)


def our_order(options: train_tf.Options, data: TaskData) -> list[int]:
    """The training windows in the order in which train_tf.py sees them, over all epochs."""
    alone = StrategyProcesses(tf.distribute.OneDeviceStrategy("CPU"))
    pad = Padding(data.pretrained.pad_id, options.max_seq_length)
    order = StepLoader(data.train, pad, options, alone, by_length=options.group_by_length).order
    return [row for _, _, rows in order.global_batches(0) for row in rows]


def trainer_metrics(given: Options, folder: Path) -> dict[str, float]:
    """Train with transformers' Trainer, and score its model as train_tf.py scores its own."""
    options, data = train_tf.load_data(given)
    name = with_our_head(options, data, folder / "base") if given.paired else data.pretrained.name
    transformers.set_seed(options.seed)
    auto_class = getattr(transformers, f"AutoModelFor{HEAD_CLASSES[options.task]}")
    model = auto_class.from_pretrained(name, num_labels=len(data.task.labels))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and options.dropout is not None:
            module.p = options.dropout
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    collate: Callable[[list[Features]], Mapping[str, torch.Tensor]]
    if options.task == "token-classification":
        collate = transformers.DataCollatorForTokenClassification(tokenizer)
    else:
        collate = transformers.DataCollatorWithPadding(tokenizer)
    arguments = transformers.TrainingArguments(
        str(folder),
        learning_rate=options.learning_rate,
        weight_decay=options.weight_decay,
        num_train_epochs=options.num_train_epochs,
        per_device_train_batch_size=options.per_device_train_batch_size,
        max_grad_norm=options.max_grad_norm,
        seed=options.seed,
        warmup_steps=options.warmup_ratio,
        train_sampling_strategy="group_by_length" if options.group_by_length else "random",
        save_strategy="no",
        disable_tqdm=True,
    )

    def features_of(split: Split) -> list[Features]:
        return [as_features(w, options.task, data.task.is_regression) for w in split.windows]

    train = features_of(data.train)
    if given.paired:
        train = [train[row] for row in our_order(options, data)]
        arguments.train_sampling_strategy = "sequential"
        arguments.num_train_epochs = 1
    transformers.Trainer(model, arguments, collate, train).train()

    held_out = features_of(data.evaluation)
    logits = []
    model.eval()
    with torch.no_grad():
        for first in range(0, len(held_out), EVAL_BATCH_SIZE):
            batch = collate(held_out[first : first + EVAL_BATCH_SIZE])
            output = model(**{key: value.to(model.device) for key, value in batch.items()})
            if "logits" in output:
                values = output.logits
            else:
                values = torch.stack([output.start_logits, output.end_logits], 1)
            logits += [np.atleast_2d(row) for row in values.cpu().numpy()]
    return data.task.metrics(data.evaluation.examples, data.evaluation.predictions(logits))


def main(options: Options) -> None:
    folder = Path(options.output_dir or "runs/tf_quality")
    config = folder.with_name(f"{folder.name}.yaml")
    settings = {name: getattr(options, name) for name in specs_of(train_tf.Options)}
    write_whole(config, dump_config(settings))

    began = time.monotonic()
    run_script("train_tf.py", config=config, output_dir=folder)
    halfway = time.monotonic()
    theirs = trainer_metrics(options, folder / "trainer")
    minutes = [f"{seconds / 60:.1f}" for seconds in (halfway - began, time.monotonic() - halfway)]

    ours = json.loads((folder / "results.json").read_text())
    rows = [[name, f"{ours[f'eval_{name}']:.3f}", f"{value:.3f}"] for name, value in theirs.items()]
    print(format_table([["", "train_tf.py", "Trainer"], *rows, ["minutes", *minutes]]))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
