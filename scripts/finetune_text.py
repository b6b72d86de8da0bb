"""Fine-tune a text encoder on a few labels of any kind: topics, sentiment, emotion or grammar.

    accelerate launch scripts/finetune_text.py                            # a short demo
    accelerate launch scripts/finetune_text.py --labels_file seen/to_label.csv \\
        --unlabelled_file corpus.csv --output_dir runs/b

Texts of one class are drawn together, and those of different classes apart. With a corpus, a moving
average of the encoder gives its texts pseudo-labels, and the confident ones are trained on too.
Check rows, or else an eighth of the labelled rows, are held out for a verdict.

The result is an encoder: give the run to classify.py as --model, with the same labels. Run the same
command again to resume.
"""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from byolkit.core.options import fill, option, parse_options
from byolkit.jobs.finetune.options import FinetuningOptions


@dataclass(frozen=True)
class Options(FinetuningOptions):
    """The method."""

    temperature: float = option(0.2, "Divides the cosines to the class vectors.", above=0)
    head_learning_rate: float = option(3e-3, "Peak learning rate of the class vectors.", above=0)
    token_dropout: float = option(
        0.05, "Fraction of a labelled text's tokens that is deleted.", at_least=0, below=1
    )
    unlabelled_token_dropout: float = option(
        0.15,
        "The same for a pseudo-labelled text, which the target sees whole.",
        at_least=0,
        below=1,
    )
    pseudo_label_fraction: float = option(
        0.7, "Train on this fraction of each class's pseudo-labels, the surest.", above=0, at_most=1
    )
    ema_decay: float = option(0.98, "Decay of the target's moving average.", at_least=0, at_most=1)


DEMO = {"max_steps": 40}

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, one_hot

from byolkit import encoders, update_ema
from byolkit.core import pt
from byolkit.core.data.cache import digest
from byolkit.core.data.randomness import Seeds, mix, uniform
from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.encoders import PackedTexts, Packer
from byolkit.jobs.finetune.data import Example, FinetuningData, multi_hot
from byolkit.jobs.finetune.recipe import with_defaults
from byolkit.jobs.finetune.rows import read_rows, sample_corpus, split_rows
from byolkit.jobs.finetune.scoring import HeldOutScores
from byolkit.text.base_model import load_base_model
from byolkit.text.encoder import TextEncoder
from byolkit.text.export import check_export, export_encoder
from byolkit.text.views import TokenDeleter, crop
from byolkit.tokens.tokenizing import TextTokenizer

ANCHOR_REFRESH_STEPS = 40  # the target moves slowly, and embedding all labelled rows takes time
RECENT_TEXTS = 192  # the pseudo-labels among which a new one is ranked
TIE = 1e-5  # a repeated text's confidence differs by less, from the rounding in its batch


class Batch(NamedTuple):
    texts: PackedTexts  # the labelled texts, and then as many unlabelled ones, if there is a corpus
    targets: Tensor  # (labelled texts, classes)
    unlabelled: PackedTexts | None  # those again, with no token deleted, for the target


@dataclass(frozen=True)
class BatchMaker:
    """Runs in the data loader. Each labelled example brings one random text of the corpus."""

    data: FinetuningData
    tokenize: TextTokenizer
    pack: Packer
    options: Options

    def __call__(self, examples: list[Example], seeds: Seeds) -> Batch:
        options = self.options
        targets = multi_hot(examples, len(self.data.classes))
        texts = crop(
            [row.ids for row in examples], seeds, self.tokenize, options.crop_length, view=1
        )
        texts, _ = TokenDeleter(self.tokenize, options.token_dropout)(texts, seeds)
        corpus = self.data.corpus
        if not corpus:
            return Batch(self.pack(texts), targets, None)

        seeds = mix(seeds)  # draws of their own
        drawn = [corpus[int(draw * len(corpus))] for draw in uniform(seeds)]
        whole = crop(drawn, seeds, self.tokenize, options.crop_length, view=1)
        corrupted, _ = TokenDeleter(self.tokenize, options.unlabelled_token_dropout)(whole, seeds)
        return Batch(self.pack(texts + corrupted), targets, self.pack(whole))


class Online(nn.Module):
    def __init__(self, base_model: TextEncoder, head: "Head") -> None:
        super().__init__()
        self.encoder = base_model.encoder
        self.pooler = base_model.pooler
        self.head = head
        # A few labels would move only their own words, away from all the others.
        self.encoder.get_input_embeddings().requires_grad_(False)

    def forward(self, texts: PackedTexts) -> Tensor:
        """(texts, size)"""
        return self.pooler(encoders.encode(self.encoder, texts), texts)


class Head(nn.Module):
    """The two losses, and a vector for each class. It serves training, and is not exported."""

    def __init__(self, num_classes: int, size: int, options: Options) -> None:
        super().__init__()
        self.options = options
        self.class_vectors = nn.Parameter(torch.zeros(num_classes, size))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    @torch.no_grad()
    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        """Begin at the class means, since a random head would scramble the encoder at first."""
        self.class_vectors.copy_(normalize(targets.T @ centred(vectors)))
        if self.options.multi_label:
            self.bias.copy_(targets.mean(0).clamp(1e-3, 0.9).logit())

    def forward(self, embeddings: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The loss of a global batch. Shapes: (texts, size), (texts, classes) and (texts,)."""
        vectors = centred(embeddings)

        # All pairs: two texts' cosine should be that of their labels, which is mostly 0 or 1.
        # Pairs of one class are the fewer, and count as much as all the others.
        label_cosines = normalize(targets) @ normalize(targets).T
        errors = (vectors @ vectors.T - label_cosines).square()
        pair_weights = torch.outer(weights, weights).fill_diagonal_(0)
        pair_loss = weighted_mean(errors, pair_weights * (label_cosines > 0))
        pair_loss += weighted_mean(errors, pair_weights * (label_cosines == 0))

        # Cross-entropy, which needs no second text of a class in the batch.
        logits = vectors @ normalize(self.class_vectors).T / self.options.temperature + self.bias
        if self.options.multi_label:
            losses = binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1) / 2
        else:
            losses = -(logits.log_softmax(1) * targets).sum(1)
        return pair_loss + weighted_mean(losses, weights)


def centred(embeddings: Tensor) -> Tensor:
    """Unit vectors around their mean. Those of E5 lie in a narrow cone otherwise."""
    vectors = normalize(embeddings)
    return normalize(vectors - vectors.mean(0))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


class PseudoLabeller(nn.Module):
    """The target: a moving average of the encoder, with classify.py's classifier on top."""

    anchors: Tensor  # (labelled rows, size): the classifier's support set, as the target embeds it
    recent: Tensor  # (RECENT_TEXTS, classes): the latest probabilities, and zeros at first

    def __init__(self, base_model: TextEncoder, scores: HeldOutScores, options: Options) -> None:
        super().__init__()
        self.text_encoder = copy.deepcopy(base_model)
        self.encoder = self.text_encoder.encoder.eval().requires_grad_(False)
        self.scores = scores
        self.options = options
        rows, num_classes = scores.anchor_targets.shape
        self.register_buffer("anchors", torch.zeros(rows, base_model.embed(["a"]).shape[1]))
        self.register_buffer("recent", torch.zeros(RECENT_TEXTS, num_classes))

    @torch.no_grad()
    def forward(self, batches: list[Batch], accelerator: Accelerator) -> tuple[Tensor, Tensor]:
        """One-hot labels for the global batch's unlabelled texts, and whether each is kept."""
        with accelerator.autocast():
            parts = [self.text_encoder.vectors(b.unlabelled) for b in batches if b.unlabelled]
        vectors = pt.gather_with_gradients(torch.cat(parts)).nan_to_num(0, 0, 0)
        classifier = self.scores.fit_classifier(self.anchors).to(vectors.device)
        self.recent.copy_(torch.cat([self.recent, classifier(vectors)])[-RECENT_TEXTS:])

        # Distribution alignment (Berthelot et al. 2020): a class should be as frequent among the
        # pseudo-labels as among the labels. Otherwise the easiest class takes over.
        prior = self.scores.anchor_targets.sum(0).to(vectors.device) + 1
        factors = prior / (normalize(self.recent.sum(0), p=1, dim=0) + 1e-4)
        confidence, classes = normalize(classifier(vectors) * factors, p=1).max(1)
        recent_confidence, recent_classes = normalize(self.recent * factors, p=1).max(1)

        # Each class keeps its surest texts, since one threshold would keep only easy classes.
        is_peer = (classes[:, None] == recent_classes) & (recent_confidence > 0)
        surer_peers = (is_peer & (recent_confidence > confidence[:, None] + TIE)).sum(1)
        is_kept = surer_peers < self.options.pseudo_label_fraction * is_peer.sum(1)
        return one_hot(classes, len(prior)).float(), is_kept.float()


def backward_pass(
    batches: pt.MicroBatches[Batch],
    online: nn.Module,
    head: Head,
    target: PseudoLabeller | None,
    accelerator: Accelerator,
    run: Run,
) -> None:
    """One step's gradient. The loss sees the whole global batch, however that is divided."""
    targets = pt.gather_with_gradients(torch.cat([batch.targets for batch in batches]))
    weights = targets.new_ones(len(targets))
    if target is not None:
        pseudo_labels, is_kept = target(batches, accelerator)
        targets = torch.cat([targets, pseudo_labels])
        weights = torch.cat([weights, is_kept])

    def embed(batch: Batch) -> Tensor:
        """(examples, 1 or 2, size): each example's labelled text, and any unlabelled one."""
        return torch.stack(online(batch.texts).split(len(batch.targets)), dim=1)

    def global_loss(parts: list[Tensor]) -> Tensor:
        embeddings = pt.gather_with_gradients(torch.cat(parts))
        return head(torch.cat(embeddings.unbind(1)), targets, weights)

    cache = pt.GradientCache(batches, online, embed, global_loss)
    for batch in pt.accumulate(batches, online):
        loss = cache.surrogate_loss(embed(batch))
        accelerator.backward(loss)
        run.add_up(loss=loss, tokens=batch.texts.lengths.sum())


def load(options: Options, run: Run) -> tuple[TextEncoder, FinetuningData, Options]:
    """The base model and the data, and the options with the values that those give them."""
    rows, corpus = read_rows(options)
    texts = [row.text for row in rows] + corpus
    base_model = load_base_model(options, texts, run.checkpoint, mlm_head=False)
    train_rows, held_out = split_rows(rows, base_model.trained_rows, options)
    corpus = sample_corpus(corpus, train_rows, options)
    data = FinetuningData(train_rows, held_out, corpus, base_model.tokenize, options.crop_length)
    base_model.add_trained_rows(data.train_keys)  # so that classify.py takes them for no evidence
    options = fill(options, **base_model.settings)
    return base_model, data, with_defaults(options, base_model, data, run.processes.count)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    base_model, data, options = load(options, run)
    head = Head(len(data.classes), base_model.pooler.size, options)
    model = Online(base_model, head).to(accelerator.device)
    encoders.set_dropout(model, options.dropout)
    if options.quick_dropout and accelerator.device.type == "cpu":
        encoders.use_quick_dropout(base_model.model)
    base_weights = copy.deepcopy(model.encoder).requires_grad_(False)
    scores = HeldOutScores(base_model, data, options, accelerator, run)
    target = None
    if data.corpus:
        target = PseudoLabeller(base_model, scores, options).to(accelerator.device)
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(base_model.model)
    if options.torch_compile:
        encoders.compile_layers(model)
    optimizer = pt.adamw(model, options, module_rates={head: options.head_learning_rate})
    online, optimizer = accelerator.prepare(model, optimizer)

    make_batch = BatchMaker(data, base_model.tokenize, base_model.packer, options)
    loader = pt.StepLoader(data.balanced, make_batch, options, accelerator)
    state = pt.TrainingState(
        accelerator,
        exported=base_model.model,
        online=online,
        target=target,
        base_weights=base_weights,
        optimizer=optimizer,
        scores=scores.comparison,
    )
    if options.do_train:
        state.load(run.checkpoint)
    amount = f"{len(data.train):,} labelled texts"
    export = partial(export_encoder, encoder=base_model, run=run, method="labels", data=amount)

    def evaluate(step: int) -> None:
        anchors = scores.embed(data.anchors)
        if step == 0:
            head.initialise(anchors, scores.anchor_targets)
            if target is not None:
                target.anchors.copy_(anchors)
        if run.log_evaluation(step, scores.evaluate(anchors, step), may_be_best=scores.may_be_best):
            run.save_best(export)

    @torch.no_grad()
    def check(folder: Path) -> None:
        """What is exported must be what was trained, however the forward has been edited."""
        texts = base_model.packer([example.ids for example in data.train[:4]])
        texts = pt.to_device(texts, accelerator.device)
        with pt.evaluation_mode(model):
            check_export(folder, texts, Online.forward(model, texts))  # in fp32

    run.start(
        loader,
        summary={"model": base_model.describe(), **data.summary()},
        evaluation_data=digest(data.held_out),
        checkpoint_bytes=state.size_in_bytes(),
        # Few rows cannot rank the steps, so best/ is the latest that is not clearly worse.
        default_metric="eval_step:max",
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        if target is not None and step % ANCHOR_REFRESH_STEPS == 0:
            target.anchors.copy_(scores.embed(data.anchors, target.text_encoder))
        backward_pass(batches, online, head, target, accelerator, run)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # otherwise all processes skip the step
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
            if target is not None:
                update_ema(target.encoder, model.encoder, decay=options.ema_decay)
        else:
            state.roll_back()
        optimizer.zero_grad()
        if step == run.total_steps:  # interpolate with the base model (WiSE-FT)
            update_ema(model.encoder, base_weights, decay=1 - options.target_share)

        run.log(step, learning_rate=learning_rate(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.conclude(scores.conclusion())
    run.finish(export, check)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
