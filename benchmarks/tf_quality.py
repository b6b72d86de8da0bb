"""train_tf.py beside transformers' Trainer, with the same model, sequences, settings and scorer.

    python benchmarks/tf_quality.py --config configs/tf_cpu.yaml --output_dir runs/mrpc \\
        --train_file mrpc/train.tsv --eval_file mrpc/dev.tsv

It takes train_tf.py's flags, and --paired. Both sides are scored at their last step.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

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

    paired: bool = option(False, "The Trainer gets our starting head and our batches: less noise.")


def as_features(window: Window, task: str, is_regression: bool) -> dict[str, Any]:
    features: dict[str, Any] = {"input_ids": window.ids, "token_type_ids": window.type_ids}
    labels = [
        int(label) if weight else -100
        for label, weight in zip(window.labels, window.weights, strict=True)
    ]
    if task == "question-answering":
        return features | {"start_positions": labels[0], "end_positions": labels[1]}
    if task == "token-classification":
        return features | {"labels": labels}
    return features | {"labels": window.labels[0] if is_regression else labels[0]}


def trainer_metrics(options: Options, folder: Path) -> dict[str, float]:
    filled, data = train_tf.load_data(options)
    options, pretrained, name = cast(Options, filled), data.pretrained, data.pretrained.name
    if options.paired:
        name = str(folder / "start")
        Path(name).mkdir(parents=True, exist_ok=True)
        start = load_task_model(pretrained, options.task, data.task.labels, seed=options.seed)
        export_model(Path(name), start, pretrained, pretrained.name)
    transformers.set_seed(options.seed)
    auto_class = getattr(transformers, f"AutoModelFor{HEAD_CLASSES[options.task]}")
    model = auto_class.from_pretrained(name, num_labels=len(data.task.labels))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and options.dropout is not None:
            module.p = options.dropout
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    is_tagging = options.task == "token-classification"
    collator: Any = (
        transformers.DataCollatorForTokenClassification
        if is_tagging
        else transformers.DataCollatorWithPadding
    )
    shared = (
        "learning_rate weight_decay num_train_epochs per_device_train_batch_size max_grad_norm seed"
    )
    arguments = transformers.TrainingArguments(
        str(folder),
        **{setting: getattr(options, setting) for setting in shared.split()},
        warmup_steps=options.warmup_ratio,
        train_sampling_strategy="group_by_length" if options.group_by_length else "random",
        save_strategy="no",
        disable_tqdm=True,
    )
    train, held_out = (
        [as_features(window, options.task, data.task.is_regression) for window in split.windows]
        for split in (data.train, data.evaluation)
    )
    if options.paired:
        alone = StrategyProcesses(tf.distribute.OneDeviceStrategy("CPU"))
        pad, by_length = (
            Padding(pretrained.pad_id, options.max_seq_length),
            options.group_by_length,
        )
        order = StepLoader(data.train, pad, options, alone, by_length=by_length).order
        train = [train[row] for _, _, rows in order.global_batches(0) for row in rows]
        arguments.train_sampling_strategy, arguments.num_train_epochs = "sequential", 1
    transformers.Trainer(model, arguments, collator(tokenizer), train).train()

    logits = []
    with torch.no_grad():
        for first in range(0, len(held_out), 16):
            output = model.eval()(
                **collator(tokenizer)(held_out[first : first + 16]).to(model.device)
            )
            values = output.logits if "logits" in output else torch.stack(output[1:3], 1)
            logits += [np.atleast_2d(row) for row in values.cpu().numpy()]
    return data.task.metrics(data.evaluation.examples, data.evaluation.predictions(logits))


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    FOLDER = Path(OPTIONS.output_dir or "runs/tf_quality")
    began = time.monotonic()
    SETTINGS = {name: getattr(OPTIONS, name) for name in specs_of(train_tf.Options)}
    CONFIG = FOLDER.with_name(f"{FOLDER.name}.yaml")
    write_whole(CONFIG, dump_config(SETTINGS))
    run_script("train_tf.py", config=CONFIG, output_dir=FOLDER)
    halfway = time.monotonic()
    theirs = trainer_metrics(OPTIONS, FOLDER / "trainer")
    ours = json.loads((FOLDER / "results.json").read_text())
    rows = [[name, f"{ours[f'eval_{name}']:.3f}", f"{value:.3f}"] for name, value in theirs.items()]
    minutes = [f"{seconds / 60:.1f}" for seconds in (halfway - began, time.monotonic() - halfway)]
    print(format_table([["", "train_tf.py", "Trainer"], *rows, ["minutes", *minutes]]))
