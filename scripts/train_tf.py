"""Fine-tune BERT, RoBERTa or DistilBERT in TensorFlow: for texts, for tokens or for answers.

    python scripts/train_tf.py                                            # a short demo
    python scripts/train_tf.py --train_file train.csv --predict_file new.csv --output_dir runs/e
    python scripts/train_tf.py --task token-classification --train_file train.conll
    accelerate launch --mixed_precision bf16 scripts/train_tf.py --task question-answering ...

The model may come from the Hub or be a run of pretrain_roberta_byol.py. Run the same command again
to resume. This script imports no torch.
"""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from byolkit.core.console import muted_stderr
from byolkit.core.options import AdamOptions, UserError, adjustable, fill, option, parse_options
from byolkit.formats.models import model_folder, stored_task_settings
from byolkit.jobs.tf.options import LabelledDataOptions

USUAL_MODEL = "distilbert-base-uncased"
DEMO = {
    "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
    "max_eval_samples": 150,
    "cut_texts": True,  # its few long ones are code
}
RECIPES = {  # by --task
    "text-classification": {"max_seq_length": 128},  # most texts are shorter
    "token-classification": {"max_seq_length": 128},  # and most sentences
    "question-answering": {"max_seq_length": 384},  # room for a paragraph
}


@dataclass(frozen=True)
class Options(LabelledDataOptions, AdamOptions):
    """Fine-tuning in TensorFlow."""

    model_name_or_path: str = option(
        None, f"A run, a folder or a Hub name. Default: {USUAL_MODEL}, if it reads your language."
    )
    group_by_length: bool = option(True, "Batch sequences of like length, which is faster.")
    dropout: float | None = option(None, "Default: the model's.", at_least=0, below=1)

    optimizer: str = option("adamw", "Any Keras optimizer.")
    loss: str | None = option(None, "Any Keras loss. Default: cross-entropy, or squared error.")
    end_learning_rate: float = option(0.0, "The rate falls towards this.", at_least=0)
    max_grad_value: float = option(0.0, "Clip each element to this; 0 does not.", at_least=0)

    xla: bool = adjustable(False, "Compile with XLA, for a few padded lengths.")
    logical_cpus: int = adjustable(1, "Split the CPU, to try mirroring.", at_least=1)
    tpu: str | None = adjustable(None, "A TPU's name, or local. Untested.")
    trace_graph: bool = adjustable(False, "Show the step's graph in TensorBoard.")

    per_device_train_batch_size: int = 16
    per_device_eval_batch_size: int = 32

    def check(self) -> None:
        super().check()
        if importlib.util.find_spec("tensorflow") is None:
            raise UserError("TensorFlow is not installed. Run: pip install tensorflow")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)
    os.environ["KERAS_BACKEND"] = "tensorflow"

# Set this to 0 to see TensorFlow's own notices. Those at import heed no level.
is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
with muted_stderr() if is_quiet else nullcontext():
    import tensorflow as tf

from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.jobs.tf.batches import Padding, Predictor, StepLoader
from byolkit.jobs.tf.encoder import dropout
from byolkit.jobs.tf.export import export_model, export_saved_model
from byolkit.jobs.tf.launching import launch, trace_graph
from byolkit.jobs.tf.model import TaskModel, load_task_model
from byolkit.jobs.tf.pretrained import Pretrained
from byolkit.jobs.tf.state import Gradients, TrainingState, build_optimizer, loss_function
from byolkit.jobs.tf.tasks import Split, TaskData, load_task_data, write_predictions

Batch = dict[str, tf.Tensor]


class Model(TaskModel):
    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        """Logits (batch, choices, classes). A text makes one choice, and tagging one a token."""
        states = self.encoder(inputs, seed=seed)
        if self.hidden_layer is not None:  # for texts, on the first token
            states = self.hidden_layer(states[:, :1])
        logits = self.output_layer(dropout(states, self.head_dropout, seed, 1))
        if self.task != "question-answering":
            return logits
        # Two choices, the answer's start and end, among the tokens that are no padding.
        is_token = inputs["attention_mask"][:, None] > 0
        return tf.where(is_token, tf.transpose(logits, [0, 2, 1]), -1e4)


def compute_metrics(split: Split, predictions: list[dict[str, Any]]) -> dict[str, float]:
    """There is one prediction for each of `split.examples`, whose `label` is the truth."""
    return split.task.metrics(split.examples, predictions)


def load_data(options: Options, checkpoint: Path | None = None) -> tuple[Options, TaskData]:
    """The examples, tokenized for their model, and the options with nothing left open."""
    name = options.model_name_or_path
    start = checkpoint or model_folder(name or USUAL_MODEL, "--model_name_or_path", "train")
    is_new = options.do_train and not checkpoint
    if not is_new:  # a fine-tuned model knows its own task
        options = fill(options, **stored_task_settings(Path(start)))
    is_conll = Path(options.train_file or "").suffix.lower() in (".conll", ".iob", ".bio")
    options = fill(options, task="token-classification" if is_conll else "text-classification")
    options = fill(options, cut_texts=False, **RECIPES[options.task])
    data = load_task_data(options, Pretrained(start, is_our_choice=not name), is_new=is_new)
    return fill(options, model_name_or_path=data.pretrained.name), data


def train(options: Options, strategy: tf.distribute.Strategy, run: Run) -> None:
    options, data = load_data(options, run.checkpoint)
    pretrained, labels = data.pretrained, data.task.labels
    loss_of = loss_function(options.loss, data.task.is_regression)
    with strategy.scope():
        model = load_task_model(
            pretrained, options.task, labels, Model, dropout=options.dropout, seed=options.seed
        )
        optimizer = build_optimizer(
            model,
            options.optimizer,
            learning_rate=options.learning_rate,
            weight_decay=options.weight_decay,
            beta_1=options.adam_beta1,
            beta_2=options.adam_beta2,
            epsilon=options.adam_epsilon,
        )
        gradients = Gradients(model.trainable_variables)
    state = TrainingState(model, optimizer, gradients)
    state.load(run.checkpoint)

    def export(folder: Path) -> None:
        reading = {"max_seq_length": options.max_seq_length, "cut_texts": options.cut_texts}
        export_model(folder, model, pretrained, options.model_name_or_path, **reading)

    compiled = (
        partial(tf.function, jit_compile=True, autograph=False) if options.xla else lambda f: f
    )

    def forward(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits, and the loss of each choice. Only training batches have a dropout seed."""
        logits = model(batch, seed=batch.get("seed"))
        return logits, loss_of(batch["labels"], logits)

    @compiled
    def loss_and_gradients(batch: Batch) -> tuple[tf.Tensor, list[Any]]:
        with tf.GradientTape() as tape:
            _, losses = forward(batch)
            # The weights add up to 1 over the whole step, so these parts add up to its mean.
            loss = tf.reduce_sum(losses * batch["weights"]) + batch["share"] * sum(model.losses)
            scaled = loss * gradients.loss_scale
        return loss, tape.gradient(scaled, model.trainable_variables)

    def accumulate(batch: Batch) -> tf.Tensor:
        loss, own = loss_and_gradients(batch)
        gradients.add(own)
        return loss

    def update(summed: list[tf.Tensor], norm: tf.Tensor) -> None:
        if options.max_grad_norm:
            summed, _ = tf.clip_by_global_norm(summed, options.max_grad_norm, norm)
        if limit := options.max_grad_value:
            summed = [tf.clip_by_value(gradient, -limit, limit) for gradient in summed]
        replicas = strategy.num_replicas_in_sync  # Keras sums over them once more
        optimizer.apply([gradient / replicas for gradient in summed], model.trainable_variables)

    reduce_step = tf.function(lambda: strategy.run(gradients.reduce), autograph=False)
    update_step = tf.function(lambda *reduced: strategy.run(update, reduced), autograph=False)
    pad = Padding(pretrained.pad_id, options.max_seq_length, options.xla, bool(options.tpu))
    predictor = Predictor(compiled(forward), pad, options.per_device_eval_batch_size, run.processes)
    loader = StepLoader(data.train, pad, options, run.processes, by_length=options.group_by_length)
    accumulate_step = loader.on_replicas(accumulate)

    def predict(split: Split, prefix: str) -> tuple[list[dict[str, Any]], dict[str, float]]:
        logits, loss = predictor(split)
        predictions = split.predictions(logits)
        metrics = {"loss": loss, **compute_metrics(split, predictions)} if split.is_labelled else {}
        return predictions, {prefix + name: value for name, value in metrics.items()}

    def evaluate(step: int) -> None:
        if run.log_evaluation(step, predict(data.evaluation, "eval_")[1]):
            run.save_best(export)

    run.start(
        loader,
        summary={
            "model": f"{options.model_name_or_path} ({model.count_params() / 1e6:.1f}M weights)",
            **data.summary,
        },
        evaluation_data=data.evaluation.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric=data.task.leading_metric,
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps, end=options.end_learning_rate)
    if options.trace_graph:
        trace_graph(run, accumulate_step)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        for batch in batches:
            run.measure(loss=sum(accumulate_step(batch)) * run.processes.count)
        summed, norm = reduce_step()
        finite = run.all_finite(grad_norm=strategy.experimental_local_results(norm)[0])
        if finite:  # on every worker
            optimizer.learning_rate = learning_rate(step)
            update_step(summed, norm)
        gradients.adjust_loss_scale(step, finite=finite)

        run.log(step, learning_rate=learning_rate(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)

    scores: dict[str, float] = {}
    if data.to_predict:
        predictions, scores = predict(data.to_predict, "predict_")
        write = partial(write_predictions, run.folder, predictions, overwrite=options.do_train)
        run.processes.on_main(write)
    run.finish(export, partial(export_saved_model, model=model, pretrained=pretrained), **scores)


if __name__ == "__main__":
    with launch(OPTIONS, __file__, logical_cpus=OPTIONS.logical_cpus, tpu=OPTIONS.tpu) as started:
        train(OPTIONS, *started)
