"""Fine-tune BERT, RoBERTa or DistilBERT in TensorFlow: classify texts, tag words, find answers.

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

from byolkit.core.console import muted_stderr
from byolkit.core.options import AdamOptions, UserError, adjustable, fill, option, parse_options
from byolkit.formats.models import model_folder, stored_task_settings
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.tokens.default_models import SENTENCE_ENCODER, TF_ENCODER

DEMO = {
    "model_name_or_path": SENTENCE_ENCODER,
    "max_eval_samples": 150,
    "cut_texts": True,  # its few long texts are code
}
RECIPES = {  # by --task
    "text-classification": {"max_seq_length": 128},  # most texts are shorter
    "token-classification": {"max_seq_length": 128},  # and so are most sentences
    "question-answering": {"max_seq_length": 384},  # room for a paragraph
}


@dataclass(frozen=True)
class Options(LabelledDataOptions, AdamOptions):
    """Fine-tuning in TensorFlow."""

    model_name_or_path: str = option(
        None,
        f"The base model: a run, a folder or a Hub name. Default: {TF_ENCODER}, or a "
        "multilingual model for texts that are not in English.",
    )
    group_by_length: bool = option(True, "Batch sequences of similar length, which is faster.")
    dropout: float | None = option(
        None, "The rate of every dropout layer. Default: the model's own.", at_least=0, below=1
    )

    optimizer: str = option("adamw", "The name of any Keras optimizer.")
    loss: str | None = option(
        None, "The name of any Keras loss. Default: cross-entropy, or squared error for regression."
    )
    end_learning_rate: float = option(0.0, "The learning rate decays towards this.", at_least=0)
    max_grad_value: float = option(
        0.0, "Clip each element of the gradient to this size. 0 turns it off.", at_least=0
    )

    xla: bool = adjustable(False, "Compile with XLA. Batches are then padded to a few lengths.")
    logical_cpus: int = adjustable(
        1, "Split the CPU into this many devices, to try the mirrored strategy.", at_least=1
    )
    tpu: str | None = adjustable(None, "The name of a TPU, or local. This path is untested.")
    trace_graph: bool = adjustable(False, "Show the training step's graph in TensorBoard.")

    per_device_train_batch_size: int = 16
    per_device_eval_batch_size: int = 32

    scored_files = ("predict_file",)
    usual_options = (
        *("task", "train_file", "eval_file", "predict_file", "text_column", "label_column"),
        *("model_name_or_path", "output_dir", "do_train", "num_train_epochs", "learning_rate"),
        *("per_device_train_batch_size", "max_seq_length"),
    )

    def check(self) -> None:
        super().check()
        if importlib.util.find_spec("tensorflow") is None:
            raise UserError("TensorFlow is not installed. Run: pip install tensorflow")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)
    os.environ["KERAS_BACKEND"] = "tensorflow"

# Set this variable to 0 to see TensorFlow's own notices. Those at import ignore the level.
is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
with muted_stderr() if is_quiet else nullcontext():
    import tensorflow as tf

from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.jobs.tf.assessment import assess
from byolkit.jobs.tf.batches import Batch, Padding, Predictor, StepLoader
from byolkit.jobs.tf.data import Split, TaskData, load_task_data, write_predictions
from byolkit.jobs.tf.encoder import MASKED, dropout
from byolkit.jobs.tf.export import export_model, export_saved_model
from byolkit.jobs.tf.launching import launch, trace_graph
from byolkit.jobs.tf.model import TaskModel, load_task_model
from byolkit.jobs.tf.pretrained import Pretrained
from byolkit.jobs.tf.state import Gradient, Gradients, TrainingState, build_optimizer, loss_function
from byolkit.jobs.tf.tasks.base import Prediction
from byolkit.jobs.tf.workers import StrategyProcesses


class Model(TaskModel):
    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        """From token ids (batch, length) to logits (batch, choices, classes).

        A text makes one choice, and tagging makes one for each token. A question makes two, its
        answer's start and end, and their classes are the positions. No `seed` means no dropout.
        """
        states = self.encoder(inputs, seed=seed)  # (batch, length, hidden)
        if self.hidden_layer is not None:  # a text is classified by its first token
            states = self.hidden_layer(states[:, :1])
        logits = self.output_layer(dropout(states, self.head_dropout, seed, offset=1))
        if self.task != "question-answering":
            return logits
        is_token = inputs["attention_mask"][:, None] > 0
        return tf.where(is_token, tf.transpose(logits, [0, 2, 1]), MASKED)


def compute_metrics(split: Split, predictions: list[Prediction]) -> dict[str, float]:
    """There is one prediction for each of `split.examples`, whose `label` is the truth."""
    return split.task.metrics(split.examples, predictions)


def load_data(options: Options, checkpoint: Path | None = None) -> tuple[Options, TaskData]:
    """The options with every default filled in, and the examples, tokenized for their model."""
    name = options.model_name_or_path
    source = checkpoint or model_folder(name or TF_ENCODER, "--model_name_or_path", "train")
    is_new = options.do_train and not checkpoint
    if not is_new:  # a fine-tuned model knows its own task
        options = fill(options, **stored_task_settings(Path(source)))
    is_conll = Path(options.train_file or "").suffix.lower() in (".conll", ".iob", ".bio")
    options = fill(options, task="token-classification" if is_conll else "text-classification")
    options = fill(options, cut_texts=False, **RECIPES[options.task])
    data = load_task_data(options, Pretrained(source, is_default=not name), is_new=is_new)
    return fill(options, model_name_or_path=data.pretrained.name), data


def train(options: Options, processes: StrategyProcesses, run: Run) -> None:
    """Fine-tune, evaluate, predict and export. With `--do_train false` the loop has no steps."""
    strategy = processes.strategy
    options, data = load_data(options, run.checkpoint)
    pretrained = data.pretrained
    loss_of = loss_function(options.loss, data.task.is_regression)
    with strategy.scope():
        model = load_task_model(
            pretrained,
            options.task,
            data.task.labels,
            Model,
            dropout=options.dropout,
            seed=options.seed,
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

    # What each replica computes. All of it runs inside tf.function.

    def forward(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits, and the losses (batch, choices). Only training batches have a seed."""
        logits = model(batch, seed=batch.get("seed"))
        return logits, loss_of(batch["labels"], logits)

    def loss_and_gradients(batch: Batch) -> tuple[tf.Tensor, list[Gradient]]:
        with tf.GradientTape() as tape:
            _, losses = forward(batch)
            # The weights add up to 1 over the whole step, so these parts add up to its mean loss.
            loss = tf.reduce_sum(losses * batch["weights"]) + batch["fraction"] * sum(model.losses)
            scaled = loss * gradients.loss_scale
        return loss, tape.gradient(scaled, model.trainable_variables)

    compile_with_xla = partial(tf.function, jit_compile=True, autograph=False)
    backward = compile_with_xla(loss_and_gradients) if options.xla else loss_and_gradients
    infer = compile_with_xla(forward) if options.xla else forward

    def accumulate(batch: Batch) -> tf.Tensor:
        loss, batch_gradients = backward(batch)
        gradients.add(batch_gradients)
        return loss

    def update(summed: list[tf.Tensor], norm: tf.Tensor) -> None:
        if options.max_grad_norm:
            summed, _ = tf.clip_by_global_norm(summed, options.max_grad_norm, norm)
        if limit := options.max_grad_value:
            summed = [tf.clip_by_value(gradient, -limit, limit) for gradient in summed]
        replicas = strategy.num_replicas_in_sync  # Keras sums over them once more
        optimizer.apply([gradient / replicas for gradient in summed], model.trainable_variables)

    pad = Padding(
        pretrained.pad_id, options.max_seq_length, is_coarse=options.xla, is_fixed=bool(options.tpu)
    )
    loader = StepLoader(data.train, pad, options, processes, by_length=options.group_by_length)
    predictor = Predictor(infer, pad, options.per_device_eval_batch_size, processes)
    accumulate_step = loader.on_replicas(accumulate)
    reduce_step = tf.function(lambda: strategy.run(gradients.reduce), autograph=False)
    update_step = tf.function(lambda *reduced: strategy.run(update, reduced), autograph=False)

    # What the loop calls between steps.

    def export(folder: Path) -> None:
        reading = {"max_seq_length": options.max_seq_length, "cut_texts": options.cut_texts}
        export_model(folder, model, pretrained, options.model_name_or_path, **reading)

    def predict(split: Split, prefix: str = "") -> tuple[list[Prediction], dict[str, float]]:
        """The predictions, and their metrics if the split has labels."""
        logits, loss = predictor(split)
        predictions = split.predictions(logits)
        metrics = {"loss": loss, **compute_metrics(split, predictions)} if split.is_labelled else {}
        return predictions, {prefix + name: value for name, value in metrics.items()}

    def evaluate(step: int) -> None:
        predictions, metrics = predict(data.evaluation, "eval_")
        assessment = assess(options, data, step, predictions, lambda split: predict(split)[0])
        run.conclude(assessment.conclusion)  # a constant model ends the run with an error
        if run.log_evaluation(step, metrics, may_be_best=assessment.may_be_best):
            run.save_best(export, is_judge=assessment.is_judge)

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
            # The log shows the mean over the processes, and the step's loss is their sum.
            run.measure(loss=sum(accumulate_step(batch)) * processes.count)
        summed, norm = reduce_step()
        finite = run.all_finite(grad_norm=strategy.experimental_local_results(norm)[0])
        if finite:  # the same on every worker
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
        processes.on_main(write)
    run.finish(export, partial(export_saved_model, model=model, pretrained=pretrained), **scores)


if __name__ == "__main__":
    with launch(OPTIONS, __file__, logical_cpus=OPTIONS.logical_cpus, tpu=OPTIONS.tpu) as started:
        train(OPTIONS, *started)
