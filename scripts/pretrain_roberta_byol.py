"""Make a text encoder better on your own unlabelled texts, with masked LM + BYOL.

    accelerate launch scripts/pretrain_roberta_byol.py                    # a short demo
    accelerate launch scripts/pretrain_roberta_byol.py --config configs/text_adapt.yaml \\
        --train_file corpus.txt --labels_file labelled.csv --output_dir runs/a

The online network sees a damaged text. It fills in the masks, if it is a masked LM, and must pick
that text's neighbours out of a bank of the target's embeddings. With --num_neighbors 0 it predicts
instead, from each of two views, what the target makes of the other. Labels are only scored. Run
the same command again to resume.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    fill,
    option,
    parse_options,
    refuse_changed,
)
from byolkit.text.options import TextOptions

Recipe = Literal["sentences", "documents", "passages", "adapted", "masked_lm", "two_views"]
share = partial(option, at_least=0, at_most=1)


@dataclass(frozen=True)
class NeighborOptions:
    """BYOL towards neighbours."""

    neighbor_temperature: float = option(None, "Lower keeps finer differences.", above=0)
    crop_length: int = option(None, "The target sees so much of a longer text.", at_least=1)
    online_crop_share: float = option(None, "View 1's share of that.", above=0, at_most=1)
    bank_size: int = option(None, "Its most texts. Default: 16,384, or fewer.", at_least=2)
    bank_centering: bool = option(None, "Subtract the bank's mean.")
    bank_whitening: float = share(None, "Evens out the bank's directions.")
    bank_word_weight: float = share(None, "TF-IDF's say in the neighbours.")
    bank_smoothing: int = option(None, "Rounds in which neighbours draw together.", at_least=0)
    pull_weight: float = option(None, "Draws view 1 to its own row, in wide groups.", at_least=0)
    target_share: float = share(None, "Of the final weights; more if the corpus has no groups.")
    freeze_tokens: bool = option(None, "Leave the table of token embeddings as it is.")
    int8: bool = option(False, "On a CPU, fill the bank in 8 bits.")


@dataclass(frozen=True)
class TwoViewOptions:
    """BYOL between two views."""

    head_hidden_size: int = option(1024, "Inside the projector and the predictor.", at_least=1)
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    head_norm: Literal["layer", "batch"] = option("layer", "With batch, accumulation is inexact.")
    head_learning_rate: float = option(1e-3, "The heads are new, so they learn faster.", above=0)


@dataclass(frozen=True)
class Options(TextOptions, AdamOptions, TorchOptions, NeighborOptions, TwoViewOptions):
    """Masked LM + BYOL. What is None comes from the model, or from a recipe."""

    recipe: Recipe | None = option(None, "Sets the defaults in brackets. Default: what suits.")
    num_neighbors: int = option(None, "0 is two views. Default: by the corpus.", at_least=0)
    mlm_weight: float = option(None, "Default: 1, or 0 without that head.", at_least=0)
    byol_weight: float = option(None, "0 leaves BYOL out. Default: 1, or less.", at_least=0)
    contrastive_weight: float = option(0.0, "For picking each view's partner.", at_least=0)
    contrastive_temperature: float = option(0.05, "Divides that term's cosines.", above=0)
    mlm_probability: float = option(0.15, "The share to mask, or to delete.", above=0, at_most=1)
    noise_probability: float = share(0.0, "A view's share of noisy words.")
    noise_kinds: tuple[Literal["delete", "swap", "typo"], ...] = option(
        ("delete", "swap", "typo"), "What may happen to such a word."
    )
    ema_decay: float = share(None, "The target's inertia. At 1 it stays the start.")
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")

    learning_rate: float = option(None)
    num_train_epochs: float = option(None)

    @property
    def uses_neighbors(self) -> bool:
        return not (0 in (self.num_neighbors, self.byol_weight) or self.recipe == "two_views")

    def check(self) -> None:
        super().check()
        if self.do_train and self.mlm_weight == self.byol_weight == self.contrastive_weight == 0:
            raise UserError("every loss has weight 0. Raise --mlm_weight or --byol_weight.")
        if self.recipe == "two_views" and self.num_neighbors:
            raise UserError("--recipe two_views has no neighbours. Leave --num_neighbors out.")
        if not self.uses_neighbors:
            refuse_changed(self, NeighborOptions, "is for neighbours, which are off. Leave it out.")
            return
        refuse_changed(self, TwoViewOptions, "is for two views. Add --num_neighbors 0.")
        if self.contrastive_weight and not self.num_neighbors:
            raise UserError("--contrastive_weight needs --num_neighbors: 0 for two views, or more.")
        if self.bank_smoothing and self.ema_decay not in (None, 1):
            raise UserError("--bank_smoothing needs a target that stays. Leave --ema_decay out.")


DEMO = {"default_model": "sentence-transformers/all-MiniLM-L6-v2", "max_eval_samples": 400}
DEMO |= {"per_device_train_batch_size": 64, "save_total_limit": 1}

# A sentence encoder's neighbours are good. Smoothed, they show the corpus's groups, of any size.
SENTENCES = {
    "learning_rate": 4e-4, "dropout": 0.0, "freeze_tokens": True, "ema_decay": 1.0,
    "target_share": 0.2, "neighbor_temperature": 0.1, "pull_weight": 2.0,
    "crop_length": 64, "online_crop_share": 1.0,
    "bank_centering": True, "bank_whitening": 0.0, "bank_word_weight": 0.3, "bank_smoothing": 20,
}  # fmt: skip
MOVING_TARGET = SENTENCES | {
    "num_train_epochs": 3, "freeze_tokens": False, "target_share": 0.0, "pull_weight": 0.0,
    "bank_smoothing": 0,
}  # fmt: skip
RECIPES: dict[str, dict[str, Any]] = {
    "sentences": SENTENCES,
    # Longer texts show their topic plainly, so small steps on a short crop learn it.
    "documents": SENTENCES | {
        "learning_rate": 1e-4, "target_share": 0.6, "pull_weight": 10.0,
        "crop_length": 128, "online_crop_share": 0.25,
    },
    # An adapted encoder's groups are tight already, and drawing them tighter would merge them.
    "adapted": SENTENCES | {
        "target_share": 0.6, "neighbor_temperature": 0.07, "pull_weight": 0.0, "bank_smoothing": 2,
    },
    # For search, texts stay apart: a crop as short as a query must find a longer one of its own.
    "passages": MOVING_TARGET | {
        "learning_rate": 4e-5, "ema_decay": 0.995, "num_neighbors": 1, "neighbor_temperature": 0.05,
        "crop_length": 96, "online_crop_share": 0.25,
        "bank_centering": False, "bank_whitening": 0.2, "bank_word_weight": 0.0,
    },
    # A masked LM's neighbours are poor at first, so the target follows, and shared words help.
    "masked_lm": MOVING_TARGET | {
        "learning_rate": 3e-4, "ema_decay": 0.9, "bank_whitening": 0.5, "bank_word_weight": 0.5,
    },
    # As published, and masked LM alone.
    "two_views": {
        "learning_rate": 3e-5, "num_train_epochs": 3, "ema_decay": 0.99, "num_neighbors": 0,
    },
}  # fmt: skip

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from byolkit import encoders, update_ema
from byolkit.core import pt
from byolkit.core.runs import Run, ema_schedule, learning_rate_schedule
from byolkit.jobs.text.bank import CleanTexts, TextBank
from byolkit.jobs.text.scoring import EncoderScores
from byolkit.losses import contrastive_loss, symmetric_byol_loss
from byolkit.metrics.embeddings import warn_of_collapse
from byolkit.text.base_model import load_base_model
from byolkit.text.corpus import Corpus, TextData
from byolkit.text.encoder import TextEncoder
from byolkit.text.export import export_encoder
from byolkit.text.masked_lm import predict_masked
from byolkit.text.masking import Masks
from byolkit.text.noise import WordNoise
from byolkit.text.views import crop


class Batch(NamedTuple):
    texts: encoders.PackedTexts  # every example's view 1, then any view 2
    masks: Masks
    clean: CleanTexts | None  # view 2, for the bank


class Online(nn.Module):
    def __init__(self, start: TextEncoder, fills_masks: bool) -> None:
        super().__init__()
        self.masked_lm = start.model if fills_masks else None
        self.encoder, self.pooler = start.encoder, start.pooler

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each masked token's loss, and each text's embedding."""
        if self.masked_lm is None:
            states = encoders.encode(self.encoder, batch.texts)
            token_losses = states.new_zeros(0)
        else:
            positions = batch.texts.starts[batch.masks.texts] + batch.masks.offsets
            states, logits = predict_masked(self.masked_lm, batch.texts, positions)
            token_losses = cross_entropy(logits.float(), batch.masks.labels, reduction="none")
        return token_losses, self.pooler(states, batch.texts)


class Target(nn.Module):
    """The online encoder, averaged over time. It has no dropout and no gradient."""

    def __init__(self, online: Online, projector: nn.Module) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(online.encoder).eval()
        self.pooler, self.projector = copy.deepcopy((online.pooler, projector))
        self.requires_grad_(False)

    def forward(self, texts: encoders.PackedTexts) -> Tensor:
        return self.pooler(encoders.encode(self.encoder, texts), texts)


class Plain:
    """No target: masked LM alone, or with the contrastive term. The two methods build on it."""

    name = ""
    target: Any = None
    bank: Any = None
    module_rates: Any = None  # of its heads

    def __init__(self, start: TextEncoder, options: Options) -> None:
        self.start, self.options = start, options
        self.damage = start.damage(options.mlm_probability, masks=options.mlm_weight > 0)
        self.noise = WordNoise(start.tokenize, options.noise_probability, options.noise_kinds)

    def set_up(self, model: Online, data: TextData, accelerator: Accelerator) -> None:
        """Add any heads to the online network, and make the target."""

    def views(self, first: Any, second: Any, seeds: Any) -> tuple[Any, Any, Any]:
        return first, self.noise(second, seeds), None

    def make_batch(self, examples: list[dict[str, Any]], seeds: Any, both: bool = True) -> Batch:
        first = [example["first"] for example in examples]
        second = [example["second"] or example["first"] for example in examples]
        first, second, clean = self.views(first, second, seeds)
        first, masks = self.damage(first, seeds)
        return Batch(self.start.packer(first + second if both else first), masks, clean)


class TwoViews(Plain):
    """BYOL as published: each view predicts the target's projection of the other."""

    name = "BYOL"

    def set_up(self, model: Online, data: TextData, accelerator: Accelerator) -> None:
        options, self.autocast = self.options, accelerator.autocast
        sizes = options.head_hidden_size, options.projection_size, options.head_norm
        model.projector = self.projector = pt.mlp_head(model.pooler.size, *sizes)
        model.predictor = self.predictor = pt.mlp_head(options.projection_size, *sizes)
        model.to(accelerator.device)
        pt.sync_batch_norm(model, accelerator, options.per_device_train_batch_size)
        self.module_rates = dict.fromkeys(
            [self.projector, self.predictor], options.head_learning_rate
        )
        self.target = Target(model, self.projector)

    def wanted(self, batch: Batch) -> list[Tensor]:
        return [self.target.projector(view) for view in self.target(batch.texts).chunk(2)]

    def loss(self, embeddings: Tensor, projections: list[Tensor]) -> Tensor:
        with self.autocast():  # each view by itself, for BatchNorm
            predictions = [self.predictor(self.projector(view)) for view in embeddings.chunk(2)]
        return symmetric_byol_loss(predictions, projections, reduction="none")


class Neighbors(Plain):
    """View 1 must pick the target's neighbours out of the bank, the nearer the more surely."""

    name = "BYOL towards neighbours"

    def set_up(self, model: Online, data: TextData, accelerator: Accelerator) -> None:
        options, self.target = self.options, Target(model, nn.Identity())
        model.encoder.get_input_embeddings().requires_grad_(not options.freeze_tokens)
        self.bank = TextBank(
            data.train,
            self.start,
            accelerator,
            size=options.bank_size,
            crop_length=options.crop_length,
            centering=options.bank_centering,
            whitening=options.bank_whitening,
            word_weight=options.bank_word_weight,
            smoothing=options.bank_smoothing,
        )

    def views(self, first: Any, second: Any, seeds: Any) -> tuple[Any, Any, Any]:
        length, tokenize = self.options.crop_length, self.start.tokenize
        shorter = math.ceil(self.options.online_crop_share * length)
        first = self.noise(crop(first, seeds, tokenize, shorter, view=1), seeds)
        clean = self.bank.clean_texts(second, seeds)
        return first, crop(second, seeds, tokenize, length, view=2), clean

    def wanted(self, batch: Batch) -> Any:
        return self.bank.look_up(batch.clean, self.target)

    def loss(self, embeddings: Tensor, entries: Any) -> Tensor:
        neighbors = self.bank.neighbors(entries, self.options.num_neighbors)
        cosines = normalize(embeddings[: len(neighbors)]) @ self.bank.vectors.T
        surprises = -(cosines / self.options.neighbor_temperature).float().log_softmax(1)
        weights = torch.arange(1, neighbors.shape[1] + 1, device=cosines.device) ** -0.7
        picking = (surprises.gather(1, neighbors) * weights).sum(1) / weights.sum()
        # Picking alone would split a wide group, and a pull would merge tight ones.
        pull = self.options.pull_weight * self.bank.looseness
        return picking + pull * (1 - cosines.gather(1, neighbors[:, :1])[:, 0])


def backward_pass(
    batches: Any, online: nn.Module, method: Any, accelerator: Accelerator, run: Run
) -> None:
    """One step's gradient. Every masked token of the global batch weighs the same in it."""
    options, parts = method.options, len(batches)
    masked_tokens = torch.stack([batch.masks.counts.sum() for batch in batches]).sum()
    masked_tokens = pt.mean_over_processes(accelerator, masked_tokens).clamp(min=1e-6)
    with accelerator.autocast():
        wanted = [method.wanted(batch) for batch in batches] if method.target else []
    if method.bank:  # before any loss, so that accumulation equals one large batch
        method.bank.refresh(wanted, run.step)

    def contrast(embeddings: list[Tensor]) -> Tensor:
        """All micro-batches and processes are each other's negatives."""
        pairs = torch.cat([torch.stack(part.chunk(2), 1) for part in embeddings])
        first, second = pt.gather_with_gradients(pairs).unbind(1)
        return contrastive_loss(first, second, temperature=options.contrastive_temperature)

    if options.contrastive_weight:
        cache = pt.GradientCache(batches, online, lambda batch: online(batch)[1], contrast)
    for number, batch in enumerate(pt.accumulate(batches, online)):
        token_losses, embeddings = online(batch)
        terms = {}
        if options.mlm_weight:
            terms["mlm"] = token_losses.sum() / masked_tokens
        if method.target:
            terms["byol"] = method.loss(embeddings, wanted[number]).mean() / parts
        if options.contrastive_weight:
            terms["contrastive"] = cache.surrogate_loss(embeddings)
        loss = sum(getattr(options, f"{name}_weight") * term for name, term in terms.items())
        accelerator.backward(loss)
        run.measure(loss=loss, tokens=batch.texts.lengths.sum())
        run.measure(**{f"{name}_loss": term for name, term in terms.items()})


def predict(method: Any, online: Any, batch: Batch) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out example."""
    token_losses, embeddings = online(batch)
    outputs = dict(zip(("view_1", "view_2"), embeddings.chunk(2), strict=True))
    if method.options.mlm_weight:
        counts = batch.masks.counts
        sums = token_losses.new_zeros(len(counts)).index_add(0, batch.masks.texts, token_losses)
        outputs |= {"mlm_loss": sums / counts.clamp(min=1), "mlm_loss_weight": counts}
    if method.target:
        with pt.evaluation_mode(method.target):
            outputs["byol_loss"] = method.loss(embeddings, method.wanted(batch))
    return outputs


def with_recipe(options: Options, start: TextEncoder, size: Any, processes: int) -> Options:
    """The open options, from the model, the corpus and the length of the run."""
    texts, tokens = size
    batch = options.per_device_train_batch_size * options.gradient_accumulation_steps * processes
    seen = options.max_steps * batch if options.max_steps else math.inf
    if not options.eval_file and texts / 20 > (enough := max(32, seen / 8)):
        options = fill(options, max_eval_samples=int(enough))  # a short run is quick
    if not options.uses_neighbors:
        return fill(options, recipe="two_views", byol_weight=1.0, **RECIPES["two_views"])

    kind = "documents" if tokens > 32 else "sentences"
    kind = "adapted" if start.adapted_in else kind
    options = fill(options, recipe=kind if start.embeds_sentences else "masked_lm")
    if options.ema_decay not in (None, 1) or options.bank_smoothing:  # only one of them can hold
        options = fill(options, ema_decay=1.0, bank_smoothing=0)
    config, recipe = start.model.config, RECIPES[str(options.recipe)]
    # Neighbours pull a masked LM away from its task, and it needs many texts to find back.
    firmness = min(1, seen / 2000) if options.mlm_weight else 1
    smallness = min(1, 8 * 384 / (config.hidden_size * config.num_hidden_layers))
    rate = recipe["learning_rate"] * smallness * max(0.2, firmness)
    options = fill(options, learning_rate=rate, byol_weight=firmness**2)
    options = fill(options, **recipe, bank_size=int(min(16_384, max(256, 2 * seen))))
    if options.target_share:  # the steps before the last lack it, and must not become best/
        options = fill(options, eval_steps=10_000)
    # A target that stays has taught what it knows after one pass, or 100 steps, or 32,000 texts.
    texts = min(texts, options.max_train_samples or texts)
    epochs = round(min(5, max(1, 100 * batch / texts), 32_000 / texts), 3)
    part = 0.01 if options.bank_smoothing else 0.005  # smoothing keeps more of them in their class
    neighbors = max(2, round(part * min(texts, options.bank_size, 10_000)))
    return fill(options, num_train_epochs=epochs, num_neighbors=neighbors)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    corpus = run.processes.main_first(partial(Corpus, options))
    is_alone = options.do_train and options.byol_weight == options.contrastive_weight == 0
    start = load_base_model(options, corpus, run.checkpoint, bool(options.mlm_weight or is_alone))
    options = fill(options, **start.settings)
    size = run.processes.main_first(partial(corpus.measure, start.tokenize))
    if not run.checkpoint:  # which has the options that it began with
        options = with_recipe(options, start, size, accelerator.num_processes)
    held_out, has_bank = options.max_eval_samples, options.uses_neighbors
    load = partial(corpus.load, start.tokenize, held_out=held_out, label_demo=has_bank)
    data = run.processes.main_first(load)

    has_target = options.byol_weight > 0 and (options.do_train or run.checkpoint)
    chosen = Plain if not has_target else Neighbors if has_bank else TwoViews
    method: Any = chosen(start, options)
    model = Online(start, options.mlm_weight > 0).to(accelerator.device)
    encoders.set_dropout(model, options.dropout)
    if options.quick_dropout and accelerator.device.type == "cpu":
        encoders.use_quick_dropout(start.model)
    method.set_up(model, data, accelerator)
    target, bank = method.target, method.bank
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(start.model)
    if options.torch_compile:
        encoders.compile_layers(model, target)
    optimizer = pt.adamw(model, options, module_rates=method.module_rates)
    online, optimizer = accelerator.prepare(model, optimizer)

    both = options.contrastive_weight > 0 or (target is not None and bank is None)
    loader = pt.StepLoader(data.train, partial(method.make_batch, both=both), options, accelerator)
    losses = ["masked LM"] * bool(options.mlm_weight) + [method.name] * bool(target)
    losses += ["in-batch contrast"] * bool(options.contrastive_weight)
    title = " + ".join(losses)
    export = partial(export_encoder, encoder=start, run=run, method=title, data=data.amount)
    scores = EncoderScores(
        data, loader.order, method.make_batch, start, options, accelerator, export
    )
    parts = {"online": online, "target": target, "optimizer": optimizer, "bank": bank}
    state = pt.TrainingState(accelerator, exported=start.model, scores=scores.state, **parts)
    state.load(run.checkpoint)

    def evaluate(step: int) -> None:
        metrics = scores.evaluate(online, partial(predict, method), step)
        if run.log_evaluation(step, metrics, may_be_best=not scores.is_worse):
            run.save_best(partial(export, encoder=scores.scored(step)))
        warn_of_collapse(metrics, run.first_evaluation)

    about = f"{title}; recipe {options.recipe}, rate {options.learning_rate:.2g}"
    training = {"method": about} if options.do_train else {}
    # Without labels nothing judges an encoder, but the masked-LM loss judges a masked LM.
    unlabelled = "eval_mlm_loss" if options.mlm_weight and not bank else "eval_step:max"
    run.start(
        loader,
        summary={"model": start.describe(), **training, **scores.summary},
        evaluation_data=scores.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric="eval_map" if scores.before_after else unlabelled,
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if bank and not run.checkpoint:
        bank.fill_with(target, batch_size=options.per_device_eval_batch_size, int8=options.int8)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        backward_pass(batches, online, method, accelerator, run)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # finite, on every process
            pt.set_learning_rate(optimizer, learning_rate(step))
            optimizer.step()
            if target is not None and options.ema_decay < 1:
                update_ema(target, online, decay=ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()
        if step == run.total_steps and options.target_share:
            kept = (1 - options.target_share) * bank.grouping
            update_ema(model.encoder, target.encoder, decay=kept)

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.conclude(scores.conclusion())
    run.finish(export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
