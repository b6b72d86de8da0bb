"""Teach a text encoder from your own text, with masked LM + BYOL.

    accelerate launch scripts/pretrain_roberta_byol.py                    # a short demo
    accelerate launch scripts/pretrain_roberta_byol.py --train_file corpus.txt --output_dir runs/a
    accelerate launch --mixed_precision bf16 scripts/pretrain_roberta_byol.py --config my.yaml

View 1 of an example is its masked text; view 2 is the text or its pair, with optional noise. The
online network fills in the masks, and predicts from each view what a slowly moving copy of itself,
the target, makes of the other. Run the same command again to resume.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from byolkit.options import (
    AdamOptions,
    RunOptions,
    TextDataOptions,
    TorchOptions,
    check_files,
    option,
    parse_options,
)

# Sized for two CPU cores. These apply only when no data is given.
DEMO = {
    "max_train_samples": 640,
    "max_eval_samples": 96,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 16,
    "max_seq_length": 64,
    "logging_steps": 5,
}


@dataclass
class Options(TextDataOptions, RunOptions, AdamOptions, TorchOptions):
    """Masked LM + BYOL."""

    model_name_or_path: str = option("roberta-base", "A masked LM on the Hub or in a folder.")
    config_name: str | None = option(None, "A config.json: start from random weights of its shape.")
    tokenizer_name: str | None = option(None, "Default: the tokenizer of --model_name_or_path.")

    mlm_probability: float = option(0.15, "The share of tokens to mask.", above=0, at_most=1)
    noise_probability: float = option(0.0, "View 2's share of noisy words.", at_least=0, at_most=1)
    noise_kinds: tuple[Literal["delete", "swap", "typo"], ...] = option(
        ("delete", "swap", "typo"), "What may happen to such a word."
    )
    contrastive_weight: float = option(
        0.0, "For picking each view's partner from the batch, which makes embeddings.", at_least=0
    )
    contrastive_temperature: float = option(0.05, "Divides that term's cosines.", above=0)
    byol_weight: float = option(1.0, "0 leaves BYOL and its target out.", at_least=0)
    pooling: Literal["mean", "first"] = option("mean", "How token states become one embedding.")
    ema_decay: float = option(
        0.99, "The target's inertia; 0.996 for long runs.", at_least=0, at_most=1
    )
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")
    head_hidden_size: int = option(1024, "Inside the projector and the predictor.", at_least=1)
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    head_norm: Literal["layer", "batch"] = option(
        "layer", "With batch, accumulation no longer equals one large batch."
    )
    head_learning_rate: float = option(1e-3, "The heads are new, so they learn faster.", above=0)

    sts_file: str | None = option(
        None, "Sentence pairs with similarity scores, for eval_sts_spearman.", may_change=True
    )
    gradient_checkpointing: bool = option(False, "Less memory, more time.", may_change=True)
    pad_to_max_length: bool = option(False, "Fixed shapes, as TPUs need. Slow.", may_change=True)

    learning_rate: float = 3e-5
    metric_for_best_model: tuple[str, ...] = ("eval_mlm_loss",)

    def fallbacks(self) -> dict[str, Any]:
        return ({} if self.has_data else DEMO) | super().fallbacks()

    def check(self) -> None:
        super().check()
        check_files(self, "sts_file")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from byolkit import Evaluator, byol_loss, pt, text, update_ema
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy, warn_of_collapse
from byolkit.pt import encoders
from byolkit.runs import Run
from byolkit.schedules import ema_schedule, learning_rate_schedule


class Batch(NamedTuple):
    texts: encoders.PackedTexts  # every example's view 1, then every example's view 2
    masks: text.Masks


def make_batch(
    examples: list[dict[str, Any]],
    seeds: Any,
    masker: text.Masker,
    noise: text.WordNoise,
    packer: encoders.Packer,
    two_views: bool = True,
) -> Batch:
    views, masks = masker([example["first"] for example in examples], seeds)
    if two_views:
        views += noise([example["second"] or example["first"] for example in examples], seeds)
    return Batch(packer(views), masks)


class Online(nn.Module):
    def __init__(self, masked_lm: Any, options: Options) -> None:
        super().__init__()
        self.masked_lm, self.encoder = masked_lm, masked_lm.base_model
        self.pooling = options.pooling
        sizes = options.head_hidden_size, options.projection_size, options.head_norm
        self.projector = pt.mlp_head(masked_lm.config.hidden_size, *sizes)
        self.predictor = pt.mlp_head(options.projection_size, *sizes)
        for head in (self.projector, self.predictor):
            head.requires_grad_(options.byol_weight > 0)

    def forward(self, batch: Batch, byol: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each masked token's loss, each text's embedding, and each view's predictions."""
        positions = batch.texts.starts[batch.masks.texts] + batch.masks.offsets
        states, logits = text.predict_masked(self.masked_lm, batch.texts, positions)
        token_losses = cross_entropy(logits.float(), batch.masks.labels, reduction="none")
        embeddings = encoders.pool(states, batch.texts, self.pooling)
        views = embeddings.chunk(2) if byol else ()  # apart, in case the heads use BatchNorm
        return token_losses, embeddings, [self.predictor(self.projector(view)) for view in views]


class Target(nn.Module):
    """The online encoder and projector, averaged over time. It has no dropout and no gradient."""

    def __init__(self, online: Online) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(online.encoder).eval()
        self.projector = copy.deepcopy(online.projector)
        self.pooling = online.pooling
        self.requires_grad_(False)

    def forward(self, texts: encoders.PackedTexts) -> list[Tensor]:
        embeddings = encoders.pool(encoders.encode(self.encoder, texts), texts, self.pooling)
        return [self.projector(view) for view in embeddings.chunk(2)]


def symmetric_byol_loss(predictions: list[Tensor], projections: list[Tensor]) -> Tensor:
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
    accelerator: Accelerator,
    run: Run,
    options: Options,
) -> None:
    """One step's gradient. Every masked token of the global batch weighs the same in it."""
    masked_tokens = torch.stack([batch.masks.counts.sum() for batch in batches]).sum()
    masked_tokens = pt.mean_over_processes(accelerator, masked_tokens).clamp(min=1e-6)
    cached = []  # accumulated micro-batches are each other's negatives, for one more forward each
    if options.contrastive_weight and len(batches) > 1:
        with torch.no_grad():
            cached = [online(batch, byol=False)[1] for batch in pt.accumulate(batches, online)]
    for number, batch in enumerate(pt.accumulate(batches, online)):
        token_losses, embeddings, predictions = online(batch, byol=target is not None)
        loss = mlm_loss = token_losses.sum() / masked_tokens
        if target is not None:
            with torch.no_grad(), accelerator.autocast():
                projections = target(batch.texts)
            byol = symmetric_byol_loss(predictions, projections).mean() / len(batches)
            loss = mlm_loss + options.byol_weight * byol
            run.measure(byol_loss=byol)
        if options.contrastive_weight:
            everything = [*cached[:number], embeddings, *cached[number + 1 :]]
            contrast = contrastive_loss(everything, options.contrastive_temperature)
            # This is the whole step's loss: keep its gradient, but count only a share of its value.
            contrast = contrast - contrast.detach() * (1 - 1 / len(batches))
            loss = loss + options.contrastive_weight * contrast
            run.measure(contrastive_loss=contrast)
        accelerator.backward(loss)
        run.measure(loss=loss, mlm_loss=mlm_loss, tokens=batch.texts.lengths.sum())


def predict(online: nn.Module, batch: Batch, target: Target | None) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out example."""
    token_losses, embeddings, predictions = online(batch, byol=target is not None)
    counts = batch.masks.counts
    sums = token_losses.new_zeros(len(counts)).index_add(0, batch.masks.texts, token_losses)
    outputs = {"mlm_loss": sums / counts.clamp(min=1), "mlm_loss_weight": counts}
    outputs["view_1"], outputs["view_2"] = embeddings.chunk(2)
    if target is not None:
        with pt.evaluation_mode(target):
            outputs["byol_loss"] = symmetric_byol_loss(predictions, target(batch.texts))
    return outputs


def compute_metrics(outputs: dict[str, Tensor]) -> dict[str, float]:
    weights = outputs["mlm_loss_weight"]
    return {
        "perplexity": float(((outputs["mlm_loss"] * weights).sum() / weights.sum()).exp()),
        "view_accuracy": match_accuracy(outputs["view_1"], outputs["view_2"]),
        **collapse_metrics(outputs["view_2"]),
    }


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    masked_lm, tokenizer = text.load_masked_lm(
        options.model_name_or_path,
        config_name=options.config_name,
        tokenizer_name=options.tokenizer_name,
        checkpoint=run.checkpoint,
    )
    encoder = masked_lm.base_model
    tokenize = encoders.text_tokenizer(tokenizer, encoder, options.max_seq_length)
    data = run.processes.main_first(lambda: text.load_texts(options, tokenize))

    fixed_length = options.max_seq_length if options.pad_to_max_length else None
    packer = encoders.Packer.for_encoder(encoder, tokenizer.pad_token_id, fixed_width=fixed_length)
    masker = text.Masker(tokenizer, options.mlm_probability, fixed_length)
    noise = text.WordNoise(tokenize, options.noise_probability, options.noise_kinds)
    make_views = partial(make_batch, masker=masker, noise=noise, packer=packer)
    paired = options.byol_weight > 0 or options.contrastive_weight > 0
    loader = pt.StepLoader(data.train, partial(make_views, two_views=paired), options, accelerator)
    held_out = pt.evaluation_loader(data.evaluation, make_views, options, accelerator)
    evaluator = Evaluator(held_out, compute_metrics=compute_metrics, accelerator=accelerator)
    robustness = text.RobustnessEvaluator(data.evaluation, tokenize, packer, options, accelerator)
    similarity = options.sts_file and text.SimilarityEvaluator(
        options.sts_file, tokenize, packer, options, accelerator
    )

    model = Online(masked_lm, options).to(accelerator.device)
    pt.share_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target = Target(model) if options.byol_weight > 0 else None
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(masked_lm)
    if options.torch_compile:
        encoders.compile_layers(model, target)
    head_rates = dict.fromkeys([model.projector, model.predictor], options.head_learning_rate)
    online, optimizer = accelerator.prepare(model, pt.adamw(model, options, own_rates=head_rates))
    state = pt.TrainingState(
        accelerator, exported=masked_lm, online=online, target=target, optimizer=optimizer
    )
    state.load(run.checkpoint)

    export = partial(
        text.export_text_model, masked_lm=masked_lm, tokenizer=tokenizer, options=options
    )

    def evaluate(step: int) -> None:
        metrics = evaluator.evaluate(online, partial(predict, target=target))
        metrics |= robustness.evaluate(encoder, options.pooling)
        if similarity:
            metrics |= similarity.evaluate(encoder, options.pooling)
        if run.log_evaluation(step, metrics):
            run.save_best(export)
        warn_of_collapse(metrics, run.first_evaluation)

    weights = f"{masked_lm.config.model_type}, {masked_lm.num_parameters() / 1e6:.1f}M weights"
    run.start(
        loader,
        summary={
            "model": f"{options.config_name or options.model_name_or_path} ({weights})",
            **data.summary,
        },
        evaluation_data=data.evaluation.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.mark()
        backward_pass(batches, online, target, accelerator, run, options)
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
    run.finish(export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
