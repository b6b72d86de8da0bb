"""Make a text encoder better on your own unlabelled texts, with masked LM + BYOL.

    accelerate launch scripts/pretrain_roberta_byol.py                    # a short demo
    accelerate launch scripts/pretrain_roberta_byol.py --config configs/text_adapt.yaml \\
        --train_file corpus.txt --labels_file labelled.csv --output_dir runs/a

The target, a slowly moving copy of the encoder, keeps a bank of the training texts' embeddings.
The online network sees a damaged text. It fills in the masks, and must pick that text's nearest
neighbours out of the bank. With --num_neighbors 0 it predicts instead, from each of two views,
what the target makes of the other. Labels are only scored. Run the same command again to resume.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from byolkit.options import (
    AdamOptions,
    ProofOptions,
    TextDataOptions,
    TorchOptions,
    UserError,
    check_files,
    option,
    parse_options,
)

TWO_VIEW_OPTIONS = {"byol_weight", "contrastive_weight", "contrastive_temperature", "head_norm"}
TWO_VIEW_OPTIONS |= {"projection_size", "head_hidden_size", "head_learning_rate"}
share = partial(option, at_least=0, at_most=1)


@dataclass
class Options(TextDataOptions, ProofOptions, AdamOptions, TorchOptions):
    """Masked LM + BYOL."""

    model_name_or_path: str = option(
        "roberta-base",
        "An encoder on the Hub or in a folder.",
        when={"demo": "sentence-transformers/all-MiniLM-L6-v2"},
    )
    config_name: str | None = option(None, "A config.json: start from random weights of its shape.")
    tokenizer_name: str | None = option(None, "Default: the tokenizer of --model_name_or_path.")
    max_seq_length: int = option(
        128,
        "Longer texts are split. Default: a sentence encoder's own, else 128.",
        at_least=3,
        when={"two_view_demo": 64},
    )
    pooling: Literal["mean", "first"] | None = option(
        None, "Default: the model's own, else mean.", inferred=True
    )
    prompt: str = option("", "Put before each text. Default: the model's own.", before="")
    dropout: float | None = option(
        None, "Default: the model's own.", at_least=0, below=1, when={"neighbors": 0.0}
    )
    quick_dropout: bool = option(True, "On a CPU, swap in our own. false keeps torch's.")
    label_column: str | None = option(None, "In --labels_file.", may_change=True)
    sts_file: str | None = option(
        None, "Sentence pairs with similarity scores, for eval_sts_spearman.", may_change=True
    )

    mlm_weight: float = option(1.0, "Default: 1, or 0 without that head.", at_least=0, before=1.0)
    mlm_probability: float = option(
        0.15, "The share of tokens to mask, or without masked LM to delete.", above=0, at_most=1
    )
    noise_probability: float = share(0.0, "A view's share of noisy words.")
    noise_kinds: tuple[Literal["delete", "swap", "typo"], ...] = option(
        ("delete", "swap", "typo"), "What may happen to such a word."
    )
    byol_weight: float = option(1.0, "0 leaves BYOL out.", at_least=0, when={"scoring": 0.0})
    ema_decay: float = share(
        0.99, "The target's inertia.", when={"neighbors": 0.995, "masked_lm": 0.9}
    )
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")

    # A sentence encoder's neighbours are good. A masked LM's are poor, so its bank is whitened and
    # shared words help to choose them. Long documents are for searching, and must stay apart: a
    # crop as short as a query must find a longer one of its own document.
    num_neighbors: int = option(
        50,
        "Keep it under the size of a small class. Default: 50, or one for each 200 texts.",
        at_least=0,
        when={"two_views": 0, "documents": 1},
        before=0,
    )
    neighbor_temperature: float = option(
        0.12, "Lower keeps finer differences.", above=0, when={"documents": 0.05, "masked_lm": 0.1}
    )
    crop_length: int = option(
        64, "The views of a longer text are two crops.", at_least=1, when={"documents": 96}
    )
    online_crop_share: float = option(
        1.0, "View 1's crop, as a share of that.", above=0, at_most=1, when={"documents": 0.25}
    )
    bank_size: int = option(16_384, "The most texts in the bank.", at_least=2)
    int8: bool = option(False, "On a CPU, fill the bank in 8 bits.")
    bank_centering: bool = option(True, "Subtract the bank's mean.", when={"documents": False})
    bank_whitening: float = share(
        0.0, "Evens out the bank's directions.", when={"documents": 0.2, "masked_lm": 0.5}
    )
    bank_word_weight: float = share(0.0, "TF-IDF's say in the neighbours.", when={"masked_lm": 0.5})

    contrastive_weight: float = option(
        0.0, "For picking each view's partner from the batch.", at_least=0
    )
    contrastive_temperature: float = option(0.05, "Divides that term's cosines.", above=0)
    head_hidden_size: int = option(1024, "Inside two views' projector and predictor.", at_least=1)
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    head_norm: Literal["layer", "batch"] = option(
        "layer", "With batch, accumulation no longer equals one large batch."
    )
    head_learning_rate: float = option(1e-3, "The heads are new, so they learn faster.", above=0)

    learning_rate: float = option(3e-5, when={"neighbors": 3e-4, "documents": 4e-5})
    num_train_epochs: float = option(3.0, when={"two_view_demo": 1})
    per_device_train_batch_size: int = option(32, when={"demo": 64, "two_view_demo": 16})
    max_train_samples: int | None = option(None, when={"two_view_demo": 640})
    max_eval_samples: int | None = option(
        None, when={"demo": 400, "two_view_demo": 96, "scoring": 128}
    )
    logging_steps: int = option(10, when={"two_view_demo": 5})
    save_total_limit: int = option(2, when={"demo": 1})
    gradient_checkpointing: bool = option(False, "Less memory, more time.", may_change=True)
    pad_to_max_length: bool = option(False, "Fixed shapes, as TPUs need. Slow.", may_change=True)

    def cases(self) -> dict[str, bool]:
        """`train` adds those that the model and the texts decide."""
        is_demo = super().cases()["demo"]
        has_no_target = not (self.do_train or self.resume_from_checkpoint)
        return {
            "two_views": has_no_target or bool(self.settled & TWO_VIEW_OPTIONS),
            "scoring": has_no_target and bool(self.labels_file),
            "demo": is_demo and self.num_neighbors > 0,
            "two_view_demo": is_demo and self.num_neighbors == 0,
        }

    def check(self) -> None:
        super().check()
        check_files(self, "sts_file")
        if self.do_train and not (self.mlm_weight or self.byol_weight or self.contrastive_weight):
            raise UserError("every loss has weight 0. Raise --mlm_weight or --byol_weight.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    parse_options(Options, description=__doc__)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from byolkit import Evaluator, byol_loss, encoders, pt, text, update_ema
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy, warn_of_collapse
from byolkit.runs import Run, ema_schedule, learning_rate_schedule


class Batch(NamedTuple):
    texts: encoders.PackedTexts  # every example's view 1, then any view 2
    masks: text.Masks
    clean: text.CleanTexts | None  # view 2, for the bank


def make_batch(
    examples: list[dict[str, Any]],
    seeds: Any,
    start: text.TextEncoder,
    bank: text.TextBank | None,
    options: Options,
    two_views: bool = True,
) -> Batch:
    first = [example["first"] for example in examples]
    second = [example["second"] or example["first"] for example in examples]
    noise = text.WordNoise(start.tokenize, options.noise_probability, options.noise_kinds)
    if bank is None:
        clean, second = None, noise(second, seeds)
    else:
        clean, second = bank.clean_texts(second, seeds), bank.crop(second, seeds, view=2)
        first = noise(bank.crop(first, seeds, view=1), seeds)
    first, masks = start.damage(first, seeds)
    return Batch(start.packer(first + second if two_views else first), masks, clean)


class Online(nn.Module):
    def __init__(self, start: text.TextEncoder, options: Options) -> None:
        super().__init__()
        self.masked_lm = start.model if options.mlm_weight else None
        self.encoder, self.pooler = start.encoder, start.pooler
        self.projector, self.predictor = nn.Sequential(), nn.Sequential()
        self.has_heads = options.byol_weight > 0 and not options.num_neighbors
        if not options.num_neighbors:
            sizes = options.head_hidden_size, options.projection_size, options.head_norm
            self.projector = pt.mlp_head(start.pooler.size, *sizes)
            self.predictor = pt.mlp_head(options.projection_size, *sizes)
        for head in (self.projector, self.predictor):
            head.requires_grad_(self.has_heads)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each masked token's loss, each text's embedding, and each view's predictions."""
        if self.masked_lm is None:
            states = encoders.encode(self.encoder, batch.texts)
            token_losses = states.new_zeros(0)
        else:
            positions = batch.texts.starts[batch.masks.texts] + batch.masks.offsets
            states, logits = text.predict_masked(self.masked_lm, batch.texts, positions)
            token_losses = cross_entropy(logits.float(), batch.masks.labels, reduction="none")
        embeddings = self.pooler(states, batch.texts)
        views = embeddings.chunk(2) if self.has_heads else ()  # apart, for BatchNorm
        return token_losses, embeddings, [self.predictor(self.projector(view)) for view in views]


class Target(nn.Module):
    """The online encoder and projector, averaged over time. It has no dropout and no gradient."""

    def __init__(self, online: Online) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(online.encoder).eval()
        self.pooler, self.projector = copy.deepcopy((online.pooler, online.projector))
        self.requires_grad_(False)

    def forward(self, texts: encoders.PackedTexts) -> Tensor:
        return self.pooler(encoders.encode(self.encoder, texts), texts)

    def wanted(self, batch: Batch) -> Any:
        """What the online network is held to: entries for the bank, or each view's projections."""
        if batch.clean is not None:
            return batch.clean.entries(self)
        return [self.projector(view) for view in self(batch.texts).chunk(2)]


def neighbor_loss(embeddings: Tensor, wanted: Any, bank: text.TextBank, options: Options) -> Tensor:
    """For each example: view 1 must pick the target's neighbours, the nearer the more surely."""
    neighbors = bank.neighbors(wanted, options.num_neighbors)
    logits = normalize(embeddings[: len(neighbors)]) @ bank.vectors.T / options.neighbor_temperature
    weights = torch.arange(1, neighbors.shape[1] + 1, device=logits.device) ** -0.7
    return -(logits.float().log_softmax(1).gather(1, neighbors) * weights).sum(1) / weights.sum()


def two_view_loss(predictions: list[Tensor], projections: list[Tensor]) -> Tensor:
    """For each example: each view's prediction against the target's projection of the other."""
    forward = byol_loss(predictions[0], projections[1], reduction="none")
    return forward + byol_loss(predictions[1], projections[0], reduction="none")


def contrastive_loss(embeddings: list[Tensor], temperature: float) -> Tensor:
    """Each view must pick its partner from the other views of all micro-batches and processes."""
    views = torch.cat([torch.stack(normalize(part).chunk(2), 1) for part in embeddings])
    first, second = pt.gather_with_gradients(views).unbind(1)
    logits = first @ second.T / temperature
    partners = torch.arange(len(logits), device=logits.device)
    return (cross_entropy(logits, partners) + cross_entropy(logits.T, partners)) / 2


def backward_pass(
    batches: Any,
    online: nn.Module,
    target: Target | None,
    bank: text.TextBank | None,
    accelerator: Accelerator,
    run: Run,
    options: Options,
) -> None:
    """One step's gradient. Every masked token of the global batch weighs the same in it."""
    parts = len(batches)
    masked_tokens = torch.stack([batch.masks.counts.sum() for batch in batches]).sum()
    masked_tokens = pt.mean_over_processes(accelerator, masked_tokens).clamp(min=1e-6)
    with accelerator.autocast():
        wanted = [target.wanted(batch) for batch in batches] if target else []
    if bank:  # before any loss, so that accumulation equals one large batch
        bank.refresh(wanted, run.step)
    if options.contrastive_weight:  # micro-batches are each other's negatives
        whole = partial(contrastive_loss, temperature=options.contrastive_temperature)
        contrast = pt.GradientCache(batches, online, lambda batch: online(batch)[1], whole)

    for number, batch in enumerate(pt.accumulate(batches, online)):
        token_losses, embeddings, predictions = online(batch)
        terms = {}
        if options.mlm_weight:
            terms["mlm"] = token_losses.sum() / masked_tokens
        if bank:
            terms["byol"] = neighbor_loss(embeddings, wanted[number], bank, options).mean() / parts
        elif target:
            terms["byol"] = two_view_loss(predictions, wanted[number]).mean() / parts
        if options.contrastive_weight:
            terms["contrastive"] = contrast.share(embeddings)
        loss = sum(getattr(options, f"{name}_weight") * term for name, term in terms.items())
        accelerator.backward(loss)
        run.measure(loss=loss, tokens=batch.texts.lengths.sum())
        run.measure(**{f"{name}_loss": term for name, term in terms.items()})


def predict(
    target: Target | None, bank: text.TextBank | None, options: Options, online: Any, batch: Batch
) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out example."""
    token_losses, embeddings, predictions = online(batch)
    outputs = dict(zip(("view_1", "view_2"), embeddings.chunk(2), strict=True))
    if options.mlm_weight:
        counts = batch.masks.counts
        sums = token_losses.new_zeros(len(counts)).index_add(0, batch.masks.texts, token_losses)
        outputs |= {"mlm_loss": sums / counts.clamp(min=1), "mlm_loss_weight": counts}
    if target and bank:
        outputs["byol_loss"] = neighbor_loss(embeddings, target.wanted(batch), bank, options)
    elif target:
        with pt.evaluation_mode(target):
            outputs["byol_loss"] = two_view_loss(predictions, target.wanted(batch))
    return outputs


def compute_metrics(outputs: dict[str, Tensor]) -> dict[str, float]:
    metrics = {}
    if (weights := outputs.get("mlm_loss_weight")) is not None:
        metrics["perplexity"] = float(((outputs["mlm_loss"] * weights).sum() / weights.sum()).exp())
    metrics["view_accuracy"] = match_accuracy(outputs["view_1"], outputs["view_2"])
    return metrics | collapse_metrics(outputs["view_2"])


def suit_the_start(options: Options, start: text.TextEncoder, bank: text.TextBank) -> None:
    documents = start.embeds_sentences and bank.holds_long_texts
    options.suit(neighbors=True, documents=documents, masked_lm=not start.embeds_sentences)
    size = start.model.config.hidden_size * start.model.config.num_hidden_layers
    options.settle(
        learning_rate=options.learning_rate * min(1, 8 * 384 / size),
        num_neighbors=min(options.num_neighbors, max(2, round(bank.rows / 200))),
    )


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    start = text.load_encoder(options, run.checkpoint)
    data = run.processes.main_first(lambda: text.load_texts(options, start.tokenize))
    bank = None
    if options.num_neighbors and options.byol_weight:
        bank = text.TextBank(data.train, start, options, accelerator)
        suit_the_start(options, start, bank)

    make_views = partial(make_batch, start=start, bank=bank, options=options)
    paired = options.contrastive_weight > 0 or (options.byol_weight > 0 and bank is None)
    loader = pt.StepLoader(data.train, partial(make_views, two_views=paired), options, accelerator)
    held_out = pt.evaluation_loader(data.evaluation, make_views, options, accelerator)
    evaluator = Evaluator(held_out, compute_metrics=compute_metrics, accelerator=accelerator)
    scores = text.EncoderScores(data, loader.order, start, options, accelerator)

    model = Online(start, options).to(accelerator.device)
    encoders.set_dropout(model, options.dropout)
    if options.quick_dropout and accelerator.device.type == "cpu":
        encoders.use_quick_dropout(start.model)
    pt.share_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target = Target(model) if options.byol_weight > 0 else None
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(start.model)
    if options.torch_compile:
        encoders.compile_layers(model, target)
    head_rates = dict.fromkeys([model.projector, model.predictor], options.head_learning_rate)
    online, optimizer = accelerator.prepare(model, pt.adamw(model, options, own_rates=head_rates))
    parts = {"online": online, "target": target, "optimizer": optimizer, "bank": bank}
    state = pt.TrainingState(accelerator, exported=start.model, scores=scores.state, **parts)
    state.load(run.checkpoint)
    export = partial(text.export_encoder, encoder=start, options=options, run=run)

    def evaluate(step: int) -> None:
        metrics = evaluator.evaluate(online, partial(predict, target, bank, options))
        metrics |= scores.evaluate(step)
        if run.log_evaluation(step, metrics):
            run.save_best(export)
        warn_of_collapse(metrics, run.first_evaluation)

    run.start(
        loader,
        summary=start.summary(options) | scores.summary,
        evaluation_data=scores.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric=scores.default_metric,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if bank and target and not run.checkpoint:
        bank.fill_with(target)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.mark()
        backward_pass(batches, online, target, bank, accelerator, run, options)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.agree(grad_norm=grad_norm):  # finite, on every process
            pt.set_learning_rate(optimizer, learning_rate(step))
            optimizer.step()
            if target is not None:
                update_ema(target, online, decay=ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.conclude(scores.conclusion())
    run.finish(export)


def main() -> None:
    options = parse_options(Options)
    with pt.launch(options, __file__) as (accelerator, run):
        train(options, accelerator, run)


if __name__ == "__main__":
    main()
