"""Teach a table of a few megabytes to give an encoder's vectors for your own texts.

    python scripts/train_static.py                                        # a short demo
    python scripts/train_static.py --teacher runs/a --train_file pile.csv --output_dir runs/small \\
        --labels_file labelled.csv

The student has a row for each of the teacher's tokens, and a text's vector is the mean of its
tokens' rows, so it ignores their order. The frozen teacher embeds each text once. The student sees
the text with some tokens dropped, and must give that vector and find the same neighbours. Labels
are only scored. model/ loads in model2vec and sentence-transformers. Run it again to resume.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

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


@dataclass(frozen=True)
class Options(TextDataOptions, AdamOptions, TorchOptions):
    """The student."""

    teacher: str = option(None, "An encoder, best one adapted to these texts. Default: MiniLM.")
    dim: int = option(128, "The length of a vector. The table grows with it.", at_least=2)
    token_dropout: float = option(0.1, "The share of tokens left out.", at_least=0, below=1)
    temperature: float = option(0.1, "Lower makes the nearest neighbours count more.", above=0)
    num_lone_words: int = option(
        3000, "Tokens that the teacher embeds alone, to teach words beyond the corpus.", at_least=0
    )

    num_train_epochs: float = adjustable(10.0, "Passes over the data.", above=0)
    per_device_train_batch_size: int = adjustable(128, "Texts in one forward.", at_least=1)
    learning_rate: float = option(1e-2, "The peak rate.", above=0)

    def check(self) -> None:
        super().check()
        if self.streaming or self.pair_column or self.torch_compile:
            raise UserError("--streaming, --pair_column and --torch_compile have no use here.")


DEMO = {"num_lone_words": 500, "max_train_samples": 2000}
USUAL_TEACHER = "sentence-transformers/all-MiniLM-L6-v2"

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
from byolkit.core.data.examples import iterate
from byolkit.core.data.randomness import uniform
from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.jobs.static import student as static
from byolkit.metrics.before_after import BeforeAfter
from byolkit.metrics.labelled import LEADING
from byolkit.text.corpus import Corpus
from byolkit.text.encoder import TextEncoder


class Bags(NamedTuple):
    ids: Tensor  # all texts' tokens, end to end
    owners: Tensor  # which text each belongs to
    lengths: Tensor


def bags_of(texts: list[list[int]]) -> Bags:
    lengths = torch.tensor([len(words) for words in texts])
    ids = torch.tensor(list(itertools.chain.from_iterable(texts)), dtype=torch.int64)
    return Bags(ids, torch.arange(len(texts)).repeat_interleave(lengths), lengths)


def make_batch(examples: list[Any], seeds: Any, dropout: float = 0.0) -> tuple[Bags, Tensor]:
    texts = []
    for example, seed in zip(examples, seeds, strict=True):
        words = example["words"]
        is_kept = uniform(seed, np.arange(len(words))) >= dropout
        texts.append(list(itertools.compress(words, is_kept)) or words)
    return bags_of(texts), static.targets_of(examples)


class Student(nn.Module):
    """A token's row is a shared map of the teacher's input embedding, plus a row of its own.

    Only the corpus's tokens have their own. The map gives all the others a meaning. One more number
    in each row scales it, so that a telling word can soon outweigh the rest.
    """

    inputs: Tensor
    is_telling: Tensor
    places: Tensor

    def __init__(
        self, teacher: TextEncoder, is_telling: Tensor, pile: list[int], size: int
    ) -> None:
        super().__init__()
        inputs = teacher.encoder.get_input_embeddings().weight.detach().cpu()[: len(is_telling)]
        inputs = (inputs - inputs.mean(0)) / inputs.norm(dim=1).mean()
        places = torch.zeros(len(inputs), dtype=torch.int64)  # 0 is a row that stays zero
        places[pile] = torch.arange(1, len(pile) + 1)
        for name, value in {"inputs": inputs, "is_telling": is_telling, "places": places}.items():
            self.register_buffer(name, value, persistent=False)
        self.shared = nn.Linear(inputs.shape[1], size + 1)
        self.own = nn.Embedding(len(pile) + 1, size + 1, padding_idx=0)
        nn.init.zeros_(self.own.weight)
        nn.init.zeros_(self.shared.bias)

    def rows(self, ids: Tensor) -> Tensor:
        rows = self.shared(self.inputs[ids]).float() + self.own(self.places[ids])
        return rows[:, :-1] * rows[:, -1:].exp() * self.is_telling[ids, None]

    def forward(self, texts: Bags) -> Tensor:
        distinct, places = texts.ids.unique(return_inverse=True)
        rows = self.rows(distinct).index_select(0, places)
        sums = rows.new_zeros(len(texts.lengths), rows.shape[1]).index_add(0, texts.owners, rows)
        return normalize(sums)


class Target(nn.Module):
    """The teacher's vector, centred, along the directions in which the corpus's vary most."""

    centre: Tensor
    axes: Tensor
    landmarks: Tensor  # some of the corpus's, among which a text has its neighbours

    def __init__(self, sample: Tensor, dim: int) -> None:
        super().__init__()
        centred, self.size = (sample - sample.mean(0)).double(), min(dim, sample.shape[1])
        self.register_buffer("centre", sample.mean(0))
        self.register_buffer("axes", torch.linalg.eigh(centred.T @ centred)[1][:, -dim:].float())
        self.register_buffer("landmarks", self(sample[:: len(sample) // 2048 + 1]))

    def forward(self, vectors: Tensor) -> Tensor:
        return normalize((vectors - self.centre) @ self.axes)


def train(
    options: Options, teacher: TextEncoder, data: Any, accelerator: Accelerator, run: Run
) -> Callable[[Path], None]:
    """Returns the function that exports the student."""
    is_telling, size = static.telling_tokens(teacher), options.per_device_eval_batch_size
    words = np.random.default_rng(0).permutation(np.flatnonzero(is_telling))
    lone_words = words[: options.num_lone_words, None].tolist()
    taught = partial(static.with_targets, teacher=teacher, cache_dir=options.cache_dir, batch=size)
    training = run.processes.main_first(lambda: taught(data.train, lone_words))
    held_out = run.processes.main_first(lambda: taught(data.evaluation, []))
    make_views = partial(make_batch, dropout=options.token_dropout)
    loader = pt.StepLoader(training, make_views, options, accelerator)
    whole_texts = pt.evaluation_loader(held_out, make_batch, accelerator, batch_size=size)
    evaluator = Evaluator(whole_texts, accelerator=accelerator)
    labelled = [row for row, _ in data.labelled]
    before_after = BeforeAfter([label for _, label in data.labelled], 0, "texts", labelled)

    sample = training.take(range(0, len(data.train), len(data.train) // 20_000 + 1))
    target = Target(static.targets_of(sample), options.dim).to(accelerator.device)
    pile = sorted({token for example in iterate(data.train) for token in example["first"]})
    student = Student(teacher, is_telling, pile, target.size).to(accelerator.device)
    online, optimizer = accelerator.prepare(student, pt.adamw(student, options))
    parts = {"online": online, "target": target, "optimizer": optimizer}
    state = pt.TrainingState(accelerator, exported=nn.Module(), **parts)  # model/ is in 16 bits
    state.load(run.checkpoint)

    def losses(model: nn.Module, batch: tuple[Bags, Tensor]) -> Tensor:
        vectors = model(batch[0]), target(batch[1])
        cosines = (own @ target.landmarks.T for own in vectors)
        found, wanted = ((own / options.temperature).float().log_softmax(1) for own in cosines)
        neighbors = kl_div(found, wanted, reduction="none", log_target=True).sum(1)
        return byol_loss(*vectors, reduction="none") + neighbors

    @torch.no_grad()
    def export(folder: Path) -> None:
        every_token = torch.arange(len(student.inputs), device=accelerator.device)
        static.export_student(folder, student.rows(every_token), teacher, run)

    @torch.no_grad()
    def evaluate(step: int) -> None:
        metrics = evaluator.evaluate(online, losses)
        if labelled:
            bags = pt.to_device(bags_of(teacher.tokenize.words(labelled)), accelerator.device)
            metrics |= before_after.score(student(bags).cpu())
        if run.log_evaluation(step, metrics):
            run.save_best(export)

    run.start(
        loader,
        summary={"teacher": teacher.describe()} | data.summary,
        evaluation_data=digest(held_out.fingerprint, data.labelled),
        checkpoint_bytes=state.size_in_bytes() + 2 * len(student.inputs) * target.size,
        default_metric=LEADING if labelled else "eval_loss",
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        for batch in pt.accumulate(batches, online):
            loss = losses(online, batch).mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # finite, on every process
            pt.set_learning_rate(optimizer, learning_rate(step))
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
    if not (options.do_train or run.checkpoint):
        raise UserError("--do_train false scores a student. Give its run to --output_dir.")
    corpus = run.processes.main_first(partial(Corpus, options))
    texts = corpus.first_texts()
    options = fill(options, teacher=options.teacher or encoders.choose_model(USUAL_TEACHER, texts))
    teacher = static.load_teacher(options.teacher, texts, accelerator.device)
    data = run.processes.main_first(partial(corpus.load, teacher.tokenize, label_demo=True))
    exports = [train(options, teacher, data, accelerator, run)] if options.do_train else []

    last = list_checkpoints(run.folder)[-1] if options.do_train else Path(run.checkpoint or "")
    conclusion, scores, table = static.beside_teacher(
        last, teacher, data, has_trained=options.do_train
    )
    run.conclude(conclusion)
    run.finish(*exports, **scores)
    say(f"\n{table}")


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        main(OPTIONS, accelerator, run)
