"""Distil a text encoder into a static model: a table of a few megabytes, with no transformer.

    python scripts/train_static.py                                        # a short demo
    python scripts/train_static.py --teacher runs/a --train_file corpus.csv \\
        --output_dir runs/small --labels_file labelled.csv

The student has a row for each of the teacher's tokens. A text's vector is the mean of its tokens'
rows, so it ignores their order. The frozen teacher embeds each text once. The student sees the
text with some tokens dropped, and must give the teacher's vector and find the same neighbours.
Labels are only scored. model/ loads in model2vec and sentence-transformers. Run it again to resume.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    adjustable,
    fill,
    option,
    parse_options,
)
from byolkit.text.options import TextDataOptions
from byolkit.tokens.default_models import SENTENCE_ENCODER


@dataclass(frozen=True)
class Options(TextDataOptions, AdamOptions, TorchOptions):
    """The student."""

    teacher: str = option(
        None,
        f"The encoder to distil, best one adapted to these texts. Default: {SENTENCE_ENCODER}.",
    )
    prompt: str = option(None, "Put before each text for the teacher. Default: the teacher's own.")
    int8: bool = option(False, "On a CPU, run the teacher in 8 bits, which is quicker.")
    dim: int = option(128, "The length of a vector. The table grows with it.", at_least=2)
    token_dropout: float = option(
        0.1, "The fraction of tokens that the student does not see.", at_least=0, below=1
    )
    temperature: float = option(
        0.1, "The temperature of the neighbour loss. Lower stresses the nearest ones.", above=0
    )
    num_lone_words: int = option(
        3000,
        "The number of tokens that the teacher embeds alone, to teach words beyond the corpus.",
        at_least=0,
    )

    num_train_epochs: float = adjustable(10.0, "The number of passes over the data.", above=0)
    per_device_train_batch_size: int = adjustable(
        128, "The number of texts in one forward pass.", at_least=1
    )
    learning_rate: float = option(1e-2, "The peak learning rate.", above=0)

    usual_options = ("teacher", "train_file", "text_column", "labels_file", "output_dir", "dim")

    def check(self) -> None:
        super().check()
        if self.streaming or self.pair_column or self.torch_compile:
            raise UserError("--streaming, --pair_column and --torch_compile have no use here.")


DEMO = {"num_lone_words": 500, "max_train_samples": 2000}

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO)

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import kl_div, normalize

from byolkit import Evaluator, byol_loss, encoders
from byolkit.checkpoints import list_checkpoints
from byolkit.core import pt
from byolkit.core.console import say
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import Stream, iterate
from byolkit.core.data.randomness import Seeds, uniform
from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.jobs.static import comparison
from byolkit.jobs.static import student as static
from byolkit.jobs.static.student import Example
from byolkit.metrics.before_after import BeforeAfter
from byolkit.metrics.embeddings import describe_collapse
from byolkit.metrics.labelled import LEADING
from byolkit.text.corpus import Corpus, TextData
from byolkit.text.encoder import TextEncoder

PCA_TEXTS = 20_000  # enough to find the main directions of the teacher's vectors
LANDMARKS = 2048  # the texts among which each text's neighbours are compared


class Bags(NamedTuple):
    """Texts as bags of tokens."""

    ids: Tensor  # (tokens,): all the texts' tokens, end to end
    owners: Tensor  # (tokens,): the text that each belongs to
    lengths: Tensor  # (texts,)


class Batch(NamedTuple):
    texts: Bags
    teacher_vectors: Tensor  # (texts, teacher's size)


def bags_of(texts: list[list[int]]) -> Bags:
    lengths = torch.tensor([len(words) for words in texts])
    ids = torch.tensor(list(itertools.chain.from_iterable(texts)), dtype=torch.int64)
    return Bags(ids, torch.arange(len(texts)).repeat_interleave(lengths), lengths)


def make_batch(examples: list[Example], seeds: Seeds, dropout: float = 0.0) -> Batch:
    """Drop each token with the probability `dropout`, unless that leaves its text empty."""
    ids, owners, lengths = bags_of([example["words"] for example in examples])
    places = torch.arange(len(ids)) - (lengths.cumsum(0) - lengths)[owners]  # within their texts
    is_kept = torch.from_numpy(uniform(seeds[owners.numpy()], places.numpy()) >= dropout)
    is_emptied = owners[is_kept].bincount(minlength=len(examples)) == 0
    is_kept |= is_emptied[owners]
    texts = Bags(ids[is_kept], owners[is_kept], owners[is_kept].bincount(minlength=len(examples)))
    return Batch(texts, static.teacher_vectors(examples))


class Student(nn.Module):
    """A token's row is a shared linear map of the teacher's input embedding, plus a residual.

    Only the corpus's tokens have a residual, and the map gives all others a meaning. A row's last
    number is the logarithm of its weight, so that a keyword can soon outweigh the rest of its text.
    """

    inputs: Tensor  # (vocabulary, teacher's hidden size), standardised
    has_text: Tensor  # (vocabulary,): special tokens and white space have rows of zeros
    residual_rows: Tensor  # (vocabulary,): each token's row of `own`; row 0 stays zero

    def __init__(
        self, teacher: TextEncoder, has_text: Tensor, corpus_tokens: list[int], size: int
    ) -> None:
        super().__init__()
        inputs = static.input_embeddings(teacher)[: len(has_text)]
        inputs = (inputs - inputs.mean(0)) / inputs.norm(dim=1).mean()
        residual_rows = torch.zeros(len(inputs), dtype=torch.int64)
        residual_rows[corpus_tokens] = torch.arange(1, len(corpus_tokens) + 1)
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("has_text", has_text, persistent=False)
        self.register_buffer("residual_rows", residual_rows, persistent=False)
        self.shared = nn.Linear(inputs.shape[1], size + 1)
        self.own = nn.Embedding(len(corpus_tokens) + 1, size + 1, padding_idx=0)  # the residuals
        nn.init.zeros_(self.own.weight)
        nn.init.zeros_(self.shared.bias)

    def rows(self, ids: Tensor) -> Tensor:
        """The table's rows for these token ids, of shape (tokens, size)."""
        rows = self.shared(self.inputs[ids]).float() + self.own(self.residual_rows[ids])
        return rows[:, :-1] * rows[:, -1:].exp() * self.has_text[ids, None]

    def forward(self, texts: Bags) -> Tensor:
        """Unit vectors of shape (texts, size)."""
        distinct, places = texts.ids.unique(return_inverse=True)
        rows = self.rows(distinct).index_select(0, places)
        sums = rows.new_zeros(len(texts.lengths), rows.shape[1]).index_add(0, texts.owners, rows)
        return normalize(sums)


class Target(nn.Module):
    """The teacher's vector after PCA on a `sample` of the corpus's, at unit length."""

    centre: Tensor  # (teacher's size,)
    axes: Tensor  # (teacher's size, size)
    landmarks: Tensor  # (landmarks, size): the targets of some of the corpus's texts

    def __init__(self, sample: Tensor, dim: int) -> None:
        super().__init__()
        self.size = min(dim, sample.shape[1])
        centred = (sample - sample.mean(0)).double()
        eigenvectors = torch.linalg.eigh(centred.T @ centred).eigenvectors  # the largest last
        self.register_buffer("centre", sample.mean(0))
        self.register_buffer("axes", eigenvectors[:, -dim:].float())
        self.register_buffer("landmarks", self(sample[:: len(sample) // LANDMARKS + 1]))

    def forward(self, vectors: Tensor) -> Tensor:
        return normalize((vectors - self.centre) @ self.axes)


def train(
    options: Options, teacher: TextEncoder, data: TextData, accelerator: Accelerator, run: Run
) -> Callable[[Path], None]:
    """Returns the function that exports the student."""
    corpus = data.train
    assert not isinstance(corpus, Stream)  # the options refuse --streaming
    has_text = static.tokens_with_text(teacher)
    shuffled_tokens = np.random.default_rng(0).permutation(np.flatnonzero(has_text))
    lone_words = shuffled_tokens[: options.num_lone_words, None].tolist()
    batch_size = options.per_device_eval_batch_size
    embedded = partial(
        static.embedded_by,
        teacher,
        accelerator=accelerator,
        int8=options.int8,
        batch_size=batch_size,
        cache_dir=options.cache_dir,
    )
    training = run.processes.main_first(lambda: embedded(corpus, lone_words))
    held_out = run.processes.main_first(lambda: embedded(data.evaluation, []))

    make_views = partial(make_batch, dropout=options.token_dropout)
    loader = pt.StepLoader(training, make_views, options, accelerator)
    whole_texts = pt.evaluation_loader(held_out, make_batch, accelerator, batch_size=batch_size)
    evaluator = Evaluator(whole_texts, accelerator=accelerator)
    held_out_texts = comparison.held_out_words(teacher, data)
    labelled_texts = [text for text, _ in data.labelled]
    before_after = BeforeAfter([label for _, label in data.labelled], 0, "texts", labelled_texts)

    sample = training.take(range(0, len(corpus), len(corpus) // PCA_TEXTS + 1))
    target = Target(static.teacher_vectors(sample), options.dim).to(accelerator.device)
    corpus_tokens = sorted({token for example in iterate(corpus) for token in example["first"]})
    student = Student(teacher, has_text, corpus_tokens, target.size).to(accelerator.device)
    online, optimizer = accelerator.prepare(student, pt.adamw(student, options))
    state = pt.TrainingState(accelerator, online=online, target=target, optimizer=optimizer)
    state.load(run.checkpoint)

    def losses(model: nn.Module, batch: Batch) -> Tensor:
        """For each text: the distance to its target, plus the KL divergence of their neighbours."""
        vectors = model(batch.texts)
        targets = target(batch.teacher_vectors)
        divergence = kl_div(
            neighbor_log_probabilities(vectors),
            neighbor_log_probabilities(targets),
            reduction="none",
            log_target=True,
        )
        return byol_loss(vectors, targets, reduction="none") + divergence.sum(1)

    def neighbor_log_probabilities(vectors: Tensor) -> Tensor:
        return (vectors @ target.landmarks.T / options.temperature).float().log_softmax(1)

    def embed(texts: list[list[int]]) -> Tensor:
        return student(pt.to_device(bags_of(texts), accelerator.device)).cpu()

    @torch.no_grad()
    def export(folder: Path) -> None:
        every_token = torch.arange(len(student.inputs), device=accelerator.device)
        static.export_student(folder, student.rows(every_token), teacher, run)

    @torch.no_grad()
    def evaluate(step: int) -> None:
        metrics = evaluator.evaluate(online, losses)
        metrics |= comparison.spread_metrics(embed(held_out_texts))
        if labelled_texts:
            metrics |= before_after.score(embed(teacher.tokenize.words(labelled_texts)))
        # At step 0 the student is random, so the run must never stand for it.
        is_usable = step > 0 and not describe_collapse(metrics, run.first_evaluation)
        if run.log_evaluation(step, metrics, may_be_best=is_usable):
            run.save_best(export)

    table_bytes = 2 * len(student.inputs) * target.size  # it is exported in 16 bits
    teacher_precision = ", with --int8" if options.int8 else ""
    run.start(
        loader,
        summary={"teacher": teacher.describe() + teacher_precision} | data.summary,
        evaluation_data=digest(held_out.fingerprint, data.labelled),
        checkpoint_bytes=state.size_in_bytes() + table_bytes,
        default_metric=LEADING if labelled_texts else "eval_loss",
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        for batch in pt.accumulate(batches, online):
            loss = losses(online, batch).mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # on every process
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    return export


def main(options: Options, accelerator: Accelerator, run: Run) -> None:
    """Train unless `--do_train false`, and then compare the stored student with its teacher."""
    if not (options.do_train or run.checkpoint):
        raise UserError("--do_train false scores a student. Give its run to --output_dir.")
    corpus = run.processes.main_first(partial(Corpus, options))
    texts = corpus.first_texts()
    name = options.teacher or encoders.choose_model(SENTENCE_ENCODER, texts)
    teacher = static.load_teacher(
        name, options.prompt, texts, accelerator.device, is_resumed=bool(run.checkpoint)
    )
    options = fill(options, teacher=name, prompt=teacher.modules.prompt)
    data = run.processes.main_first(
        partial(corpus.load, teacher.tokenize, label_demo=True, trained_rows=teacher.trained_rows)
    )

    if options.do_train:
        exports = [train(options, teacher, data, accelerator, run)]
        checkpoint = list_checkpoints(run.folder)[-1]
    else:
        exports = []
        checkpoint = Path(run.checkpoint or "")
    compared = comparison.compare(checkpoint, teacher, data, run)
    run.conclude(compared.conclusion)
    run.finish(*exports, **compared.scores)
    say(f"\n{compared.table}")


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        main(OPTIONS, accelerator, run)
