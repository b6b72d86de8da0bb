"""Make a text encoder better on your own unlabelled texts, with masked LM + BYOL.

    accelerate launch scripts/pretrain_roberta_byol.py                    # a short demo
    accelerate launch scripts/pretrain_roberta_byol.py --config configs/text_adapt.yaml \\
        --train_file corpus.txt --labels_file labelled.csv --output_dir runs/a

The online network sees a corrupted text. A masked LM predicts its masked tokens, and one of two
methods trains its embedding:

- Two views (--num_neighbors 0) is BYOL as published. From each view of a text, the online network
  predicts what its moving average, the target, makes of the other.
- Neighbours (the default) is nearest-neighbour self-distillation. The embedding must pick the
  text's neighbours out of a memory bank of the target's embeddings, into which those of any
  --teacher are blended.

Labels are only scored, before and after. Run the same command again to resume.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

from byolkit.core.options import UserError, fill, option, parse_options, refuse_changed
from byolkit.jobs.text.options import RecipeOptions
from byolkit.jobs.text.recipes import DEMO, RECIPES, warn_if_adapted, with_recipe


@dataclass(frozen=True)
class TwoViewOptions:
    """BYOL between two views."""

    head_hidden_size: int = option(1024, "Width of the projector and the predictor.", at_least=1)
    projection_size: int = option(256, "Size of their output, which the loss compares.", at_least=1)
    head_norm: Literal["layer", "batch"] = option(
        "layer", "Their normalisation. With batch, accumulation no longer equals one large batch."
    )
    head_learning_rate: float = option(1e-3, "Peak learning rate of the two heads.", above=0)


@dataclass(frozen=True)
class Options(RecipeOptions, TwoViewOptions):
    """The views and the target."""

    mlm_probability: float = option(
        0.15,
        "Fraction of view 1's tokens to mask, or without masked LM to delete.",
        above=0,
        at_most=1,
    )
    noise_probability: float = option(
        0.0, "Fraction of a view's words that get noise.", at_least=0, at_most=1
    )
    noise_kinds: tuple[Literal["delete", "swap", "typo"], ...] = option(
        ("delete", "swap", "typo"), "What may happen to such a word."
    )
    ema_schedule: Literal["cosine", "constant"] = option(
        "cosine", "With cosine, the target's decay rises from --ema_decay to 1 during the run."
    )

    def check(self) -> None:
        super().check()
        if self.do_train and self.mlm_weight == self.byol_weight == self.contrastive_weight == 0:
            raise UserError("every loss has weight 0. Raise --mlm_weight or --byol_weight.")
        if self.uses_neighbors:
            refuse_changed(self, TwoViewOptions, "is for two views. Add --num_neighbors 0.")
            if self.contrastive_weight and not self.num_neighbors:
                raise UserError(
                    "--contrastive_weight needs --num_neighbors: 0 for two views, or more."
                )


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from byolkit import encoders, update_ema
from byolkit.core import pt
from byolkit.core.data.randomness import Seeds
from byolkit.core.runs import Run, ema_schedule, learning_rate_schedule
from byolkit.encoders import PackedTexts, Packer
from byolkit.jobs.text.bank import BankQueries, QueryMaker, TextBank
from byolkit.jobs.text.scoring import EncoderScores
from byolkit.jobs.text.teachers import choose_teachers, rows_seen_by
from byolkit.losses import contrastive_loss, symmetric_byol_loss
from byolkit.neighbors.bank import Entries
from byolkit.text.base_model import load_base_model
from byolkit.text.corpus import Corpus, TextData, TextExample
from byolkit.text.encoder import TextEncoder
from byolkit.text.export import check_export, export_encoder
from byolkit.text.masked_lm import predict_masked
from byolkit.text.masking import Masks
from byolkit.text.noise import WordNoise
from byolkit.text.views import Corruption, crop

T = TypeVar("T")
TokenIds = list[list[int]]  # one sequence for each text

# A neighbour weighs rank ** -RANK_DECAY, since farther ones are more often of another class.
RANK_DECAY = 0.7


# Batches. This runs in the data loader, and holds no weights, since each worker gets a copy.


class Views(NamedTuple):
    first: TokenIds
    second: TokenIds
    queries: BankQueries | None = None


MakeViews = Callable[[TokenIds, TokenIds, Seeds], Views]


class Batch(NamedTuple):
    texts: PackedTexts  # every example's view 1, and then, if it is needed, every view 2
    masks: Masks  # of view 1
    queries: BankQueries | None


def noisy_views(first: TokenIds, second: TokenIds, seeds: Seeds, *, noise: WordNoise) -> Views:
    return Views(first, noise(second, seeds))


def cropped_views(
    first: TokenIds,
    second: TokenIds,
    seeds: Seeds,
    *,
    noise: WordNoise,
    make_queries: QueryMaker,
    options: Options,
) -> Views:
    """Two random crops of a long text. A short text stays whole."""
    online_length = math.ceil(options.online_crop_share * options.crop_length)
    first_crops = crop(first, seeds, make_queries.tokenize, online_length, view=1)
    second_crops = crop(second, seeds, make_queries.tokenize, options.crop_length, view=2)
    return Views(noise(first_crops, seeds), second_crops, make_queries(second, seeds))


@dataclass(frozen=True)
class BatchMaker:
    make_views: MakeViews
    corrupt: Corruption
    pack: Packer
    packs_second_view: bool

    def __call__(self, examples: list[TextExample], seeds: Seeds) -> Batch:
        first = [example["first"] for example in examples]
        second = [example["second"] or example["first"] for example in examples]
        views = self.make_views(first, second, seeds)
        sequences, masks = self.corrupt(views.first, seeds)
        if self.packs_second_view:
            sequences += views.second
        return Batch(self.pack(sequences), masks, views.queries)


# The two networks.


class Online(nn.Module):
    def __init__(self, base_model: TextEncoder, options: Options) -> None:
        super().__init__()
        self.masked_lm = base_model.model if options.mlm_weight else None
        self.encoder = base_model.encoder
        self.pooler = base_model.pooler

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss of each masked token, and the embeddings, of shape (texts, size)."""
        if self.masked_lm is None:
            states = encoders.encode(self.encoder, batch.texts)
            token_losses = states.new_zeros(0)
        else:
            positions = batch.texts.starts[batch.masks.texts] + batch.masks.offsets
            states, logits = predict_masked(self.masked_lm, batch.texts, positions)
            token_losses = cross_entropy(logits.float(), batch.masks.labels, reduction="none")
        return token_losses, self.pooler(states, batch.texts)


class Target(nn.Module):
    """A moving average of the online network. It has no dropout and no gradient."""

    def __init__(self, online: Online, projector: nn.Module) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(online.encoder).eval()
        self.pooler = copy.deepcopy(online.pooler)
        self.projector = copy.deepcopy(projector)
        self.requires_grad_(False)

    def forward(self, texts: PackedTexts) -> Tensor:
        return self.pooler(encoders.encode(self.encoder, texts), texts)


# The methods. To add one, write a class with these members, and name it in choose_method.


State = Mapping[str, pt.Stateful]
HeadRates = Mapping[nn.Module, float]


class Method(Protocol[T]):
    """A way to train embeddings without labels. T is one micro-batch's targets."""

    name: str
    state: State  # what a checkpoint holds beside the online network
    head_rates: HeadRates  # the peak learning rates of any heads that it adds
    make_views: MakeViews
    needs_second_view: bool  # whether the online network embeds view 2 in training

    def before_first_step(self) -> None: ...

    def targets(self, batches: Sequence[Batch], step: int | None) -> list[T]:
        """For all micro-batches of a step. In an evaluation, `step` is None."""

    def losses(self, embeddings: Tensor, targets: T) -> dict[str, Tensor]:
        """Named losses of shape (examples,). --byol_weight weighs each."""

    def after_step(self, online: Online, ema_decay: float) -> None: ...

    def after_last_step(self, online: Online) -> None: ...


class TwoViews:
    """BYOL as published (Grill et al. 2020): each view predicts the target's other view."""

    name = "BYOL"
    needs_second_view = True

    def __init__(
        self, online: Online, noise: WordNoise, options: Options, accelerator: Accelerator
    ) -> None:
        head = partial(
            pt.mlp_head,
            hidden_size=options.head_hidden_size,
            output_size=options.projection_size,
            norm=options.head_norm,
        )
        # As parts of the online network, the heads are trained, saved and resumed with it.
        self.projector = online.projector = head(online.pooler.size).to(accelerator.device)
        self.predictor = online.predictor = head(options.projection_size).to(accelerator.device)
        pt.sync_batch_norm(online, accelerator, options.per_device_train_batch_size)
        self.target = Target(online, self.projector)
        self.autocast = accelerator.autocast
        self.state: State = {"target": self.target}
        self.head_rates: HeadRates = dict.fromkeys(
            [self.projector, self.predictor], options.head_learning_rate
        )
        self.make_views: MakeViews = partial(noisy_views, noise=noise)

    def before_first_step(self) -> None:
        pass

    def targets(self, batches: Sequence[Batch], step: int | None) -> list[list[Tensor]]:
        """Each view's projections. A head sees one view at a time, for BatchNorm's sake."""
        return [
            [self.target.projector(view) for view in self.target(batch.texts).chunk(2)]
            for batch in batches
        ]

    def losses(self, embeddings: Tensor, targets: list[Tensor]) -> dict[str, Tensor]:
        with self.autocast():
            predictions = [self.predictor(self.projector(view)) for view in embeddings.chunk(2)]
        return {"byol": symmetric_byol_loss(predictions, targets, reduction="none")}

    def after_step(self, online: Online, ema_decay: float) -> None:
        update_ema(self.target, online, decay=ema_decay)

    def after_last_step(self, online: Online) -> None:
        pass


class Neighbors:
    """View 1 must pick its text's neighbours out of a memory bank, the nearer the more surely."""

    name = "nearest-neighbour self-distillation"
    needs_second_view = False

    def __init__(self, online: Online, noise: WordNoise, bank: TextBank, options: Options) -> None:
        if options.freeze_tokens:
            online.encoder.get_input_embeddings().requires_grad_(False)
        self.options = options
        self.target = Target(online, nn.Identity())
        self.bank = bank
        self.state: State = {"target": self.target, "bank": bank}
        self.head_rates: HeadRates = {}
        self.make_views: MakeViews = partial(
            cropped_views, noise=noise, make_queries=bank.make_queries, options=options
        )

    def before_first_step(self) -> None:
        self.bank.fill_with(self.target)

    def targets(self, batches: Sequence[Batch], step: int | None) -> list[Tensor]:
        """The bank's rows that are nearest to each text, of shape (examples, neighbours)."""
        entries: list[Entries] = []
        for batch in batches:
            assert batch.queries is not None
            entries.append(self.bank.look_up(batch.queries, self.target))
        if step is not None:  # for the whole step at once, so that accumulation changes nothing
            self.bank.refresh(entries, step)
        return [self.bank.neighbors(part, self.options.num_neighbors) for part in entries]

    def losses(self, embeddings: Tensor, targets: Tensor) -> dict[str, Tensor]:
        cosines = normalize(embeddings[: len(targets)]) @ self.bank.vectors.T  # (examples, rows)
        log_probabilities = (cosines / self.options.neighbor_temperature).float().log_softmax(1)
        weights = torch.arange(1, targets.shape[1] + 1, device=cosines.device) ** -RANK_DECAY
        info_nce = -(log_probabilities.gather(1, targets) * weights).sum(1) / weights.sum()
        # InfoNCE alone would split a wide cluster, so each text is also aligned with its own row.
        # That would merge tight clusters, and fades out for them.
        alignment = 1 - cosines.gather(1, targets[:, :1])[:, 0]
        return {"byol": info_nce + self.options.pull_weight * self.bank.looseness * alignment}

    def after_step(self, online: Online, ema_decay: float) -> None:
        if self.options.ema_decay < 1:
            update_ema(self.target, online, decay=ema_decay)

    def after_last_step(self, online: Online) -> None:
        """Interpolate with the target, which if frozen is the base model, as in WiSE-FT."""
        if self.options.target_share:
            kept = (1 - self.options.target_share) * self.bank.cluster_strength
            update_ema(online.encoder, self.target.encoder, decay=kept)


class NoTarget:
    """For masked LM or the contrastive loss alone, and for a model that is only scored."""

    name = ""
    needs_second_view = False

    def __init__(self, noise: WordNoise) -> None:
        self.state: State = {}
        self.head_rates: HeadRates = {}
        self.make_views: MakeViews = partial(noisy_views, noise=noise)

    def before_first_step(self) -> None:
        pass

    def targets(self, batches: Sequence[Batch], step: int | None) -> list[None]:
        return [None for _ in batches]

    def losses(self, embeddings: Tensor, targets: None) -> dict[str, Tensor]:
        return {}

    def after_step(self, online: Online, ema_decay: float) -> None:
        pass

    def after_last_step(self, online: Online) -> None:
        pass


def choose_method(
    online: Online,
    base_model: TextEncoder,
    data: TextData,
    options: Options,
    accelerator: Accelerator,
) -> Method:
    noise = WordNoise(base_model.tokenize, options.noise_probability, options.noise_kinds)
    is_plain_model = not (options.do_train or options.resume_from_checkpoint)
    if options.byol_weight == 0 or is_plain_model:
        return NoTarget(noise)
    if options.uses_neighbors:
        return Neighbors(online, noise, TextBank(data, base_model, options, accelerator), options)
    return TwoViews(online, noise, options, accelerator)


# One step, and one held-out batch.


def backward_pass(
    batches: pt.MicroBatches[Batch],
    online: nn.Module,
    method: Method[T],
    options: Options,
    accelerator: Accelerator,
    run: Run,
) -> None:
    """One step's gradient. It equals that of one large batch, however that is divided."""
    # Every masked token of the global batch weighs the same.
    masked_tokens = torch.stack([batch.masks.counts.sum() for batch in batches]).sum()
    masked_tokens = pt.mean_over_processes(accelerator, masked_tokens).clamp(min=1e-6)
    with accelerator.autocast():
        targets = method.targets(batches, run.step)

    def contrast(embeddings: list[Tensor]) -> Tensor:
        """All micro-batches and processes are each other's negatives."""
        pairs = torch.cat([torch.stack(part.chunk(2), 1) for part in embeddings])
        first, second = pt.gather_with_gradients(pairs).unbind(1)
        return contrastive_loss(first, second, temperature=options.contrastive_temperature)

    if options.contrastive_weight:
        cache = pt.GradientCache(batches, online, lambda batch: online(batch)[1], contrast)
    for number, batch in enumerate(pt.accumulate(batches, online)):
        token_losses, embeddings = online(batch)
        terms = []  # each has a name, a weight and a value
        if options.mlm_weight:
            terms.append(("mlm", options.mlm_weight, token_losses.sum() / masked_tokens))
        for name, losses in method.losses(embeddings, targets[number]).items():
            terms.append((name, options.byol_weight, losses.mean() / len(batches)))
        if options.contrastive_weight:
            terms.append(
                ("contrastive", options.contrastive_weight, cache.surrogate_loss(embeddings))
            )
        loss = sum(weight * value for _, weight, value in terms)
        accelerator.backward(loss)
        run.add_up(loss=loss, tokens=batch.texts.lengths.sum())
        run.add_up(**{f"{name}_loss": value for name, _, value in terms})


def predict(
    online: nn.Module, batch: Batch, *, method: Method[T], options: Options
) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out example."""
    token_losses, embeddings = online(batch)
    first, second = embeddings.chunk(2)
    outputs = {"view_1": first, "view_2": second}
    if options.mlm_weight:
        counts = batch.masks.counts
        sums = token_losses.new_zeros(len(counts)).index_add(0, batch.masks.texts, token_losses)
        outputs["mlm_loss"] = sums / counts.clamp(min=1)
        outputs["mlm_loss_weight"] = counts
    with pt.evaluation_mode(*modules_of(method)):
        [targets] = method.targets([batch], step=None)
    for name, losses in method.losses(embeddings, targets).items():
        outputs[f"{name}_loss"] = losses
    return outputs


def modules_of(method: Method[T]) -> list[nn.Module]:
    return [part for part in method.state.values() if isinstance(part, nn.Module)]


def describe_losses(method: Method[T], options: Options) -> str:
    names = []
    if options.mlm_weight:
        names.append("masked LM")
    if method.name:
        names.append(method.name)
    if options.contrastive_weight:
        names.append("in-batch contrast")
    return " + ".join(names)


# Set-up and the loop.


def load(options: Options, run: Run) -> tuple[TextEncoder, TextData, Options]:
    """The base model and the data, and the options with the values that those give them."""
    main_first = run.processes.main_first  # the main process fills the caches for the others
    corpus = main_first(partial(Corpus, options))
    has_only_mlm = options.do_train and options.byol_weight == options.contrastive_weight == 0
    mlm_head = True if options.mlm_weight or has_only_mlm else None  # None: if the model has one
    texts = corpus.first_texts()
    base_model = load_base_model(options, texts, run.checkpoint, mlm_head=mlm_head)
    options = fill(options, **base_model.settings, mlm_weight=float(base_model.has_mlm_head))
    if not run.checkpoint:  # a resumed run has the options that it began with
        options = replace(options, teacher=choose_teachers(options, base_model, texts))
        base_model.add_trained_rows(rows_seen_by(options.teachers))
        stats = main_first(partial(corpus.measure, base_model.tokenize))
        options = with_recipe(options, base_model, stats, run.processes.count)
        if options.do_train:
            warn_if_adapted(base_model)
    data = main_first(
        partial(
            corpus.load,
            base_model.tokenize,
            held_out=options.max_eval_samples,
            label_demo=options.uses_neighbors,
            trained_rows=base_model.trained_rows,
        )
    )
    return base_model, data, options


def build(
    base_model: TextEncoder, data: TextData, options: Options, accelerator: Accelerator
) -> tuple[Online, Method, BatchMaker]:
    model = Online(base_model, options).to(accelerator.device)
    encoders.set_dropout(model, options.dropout)
    if options.quick_dropout and accelerator.device.type == "cpu":
        encoders.use_quick_dropout(base_model.model)
    method = choose_method(model, base_model, data, options, accelerator)
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(base_model.model)
    if options.torch_compile:
        encoders.compile_layers(model, *modules_of(method))
    make_batch = BatchMaker(
        method.make_views,
        base_model.corruption(options.mlm_probability, masks=options.mlm_weight > 0),
        base_model.packer,
        packs_second_view=method.needs_second_view or options.contrastive_weight > 0,
    )
    return model, method, make_batch


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    base_model, data, options = load(options, run)
    model, method, make_batch = build(base_model, data, options, accelerator)
    optimizer = pt.adamw(model, options, module_rates=method.head_rates)
    online, optimizer = accelerator.prepare(model, optimizer)

    loader = pt.StepLoader(data.train, make_batch, options, accelerator)
    with_both_views = replace(make_batch, packs_second_view=True)
    scores = EncoderScores(
        base_model, data, loader.order, with_both_views, options, accelerator, run
    )
    state = pt.TrainingState(
        accelerator,
        exported=base_model.model,
        online=online,
        optimizer=optimizer,
        scores=scores.state,
        **method.state,
    )
    state.load(run.checkpoint)
    title = describe_losses(method, options)
    export = partial(export_encoder, encoder=base_model, run=run, method=title, data=data.amount)

    def evaluate(step: int) -> None:
        metrics = scores.evaluate(online, partial(predict, method=method, options=options), step)
        if run.log_evaluation(step, metrics, may_be_best=scores.may_be_best(step)):
            run.save_best(partial(export, encoder=scores.encoder_at(step)))

    @torch.no_grad()
    def check(folder: Path) -> None:
        """What is exported must be what was trained, however the forward has been edited."""
        batch = scores.first_batch()
        with pt.evaluation_mode(model):
            _, embeddings = Online.forward(model, batch)  # past Accelerate's mixed precision
        check_export(folder, batch.texts, embeddings)

    summary = {"model": base_model.describe()}
    if options.do_train:
        summary["method"] = f"{title}; recipe {options.recipe}, rate {options.learning_rate:.2g}"
        if options.teachers:
            summary["teachers"] = ", ".join(options.teachers)
    run.start(
        loader,
        summary=summary | scores.summary,
        evaluation_data=scores.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric=scores.default_metric,
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if not run.checkpoint:
        method.before_first_step()

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        backward_pass(batches, online, method, options, accelerator, run)
        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # otherwise all processes skip the step
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
            method.after_step(model, ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()
        if step == run.total_steps:
            method.after_last_step(model)

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.conclude(scores.conclusion())
    run.finish(export, check)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
