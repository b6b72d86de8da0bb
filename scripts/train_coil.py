"""Train a COIL retriever: exact token matches, weighted in context, plus a dense score.

    accelerate launch scripts/train_coil.py                               # a short demo
    accelerate launch scripts/train_coil.py --train_file faq.csv --output_dir runs/c
    accelerate launch scripts/train_coil.py --config configs/coil_cpu.yaml --output_dir runs/d \\
        --corpus_file corpus.jsonl --queries_file queries.jsonl --qrels_file qrels/train.tsv

The loss is InfoNCE: each query must pick its positive from among its hard negatives and all other
passages of the step. Run the same command again to resume. search_coil.py then indexes and
searches with the result.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    adjustable,
    fill,
    option,
    parse_options,
)
from byolkit.jobs.coil.options import RetrievalDataOptions


@dataclass(frozen=True)
class Options(RetrievalDataOptions, AdamOptions, TorchOptions):
    """The retriever. One that is trained further keeps its values for the defaults in brackets."""

    usual_options = (
        "train_file",
        "beir_dir",
        "output_dir",
        "model_name_or_path",
        "num_train_epochs",
        "learning_rate",
        "per_device_train_batch_size",
        "train_group_size",
        "max_passage_length",
    )

    model_name_or_path: str = option(
        None,
        "The base model: any encoder, or a trained retriever. Default: all-MiniLM-L6-v2, or a "
        "multilingual MiniLM for other languages.",
    )
    query_prompt: str = option(None, "Put this before each query. Default: the model's prompt.")
    passage_prompt: str = option(None, "Put this before each passage. Default: the model's prompt.")
    bm25_weight: float = option(
        None, "The weight of BM25, normalised to between 0 and 1, in the score.", at_least=0
    )
    token_dim: int = option(None, "The size of a token's vector. 0 turns them off.", at_least=0)
    cls_dim: int = option(None, "The size of a text's pooled vector. 0 turns it off.", at_least=0)
    pooling: Literal["first", "mean", "modules"] = option(
        None,
        "How token states are pooled; `modules` keeps a sentence encoder's Pooling and Dense "
        "modules. Default: as the base model does it, or else the first token.",
    )
    token_layer_norm: bool = option(None, "Apply LayerNorm to the token vectors.")
    cls_layer_norm: bool = option(None, "Apply LayerNorm to the pooled vectors, to get a cosine.")
    token_relu: bool = option(
        None, "Apply ReLU to the token vectors. With --token_dim 1 --cls_dim 0 this is uniCOIL."
    )
    score_separator: bool = option(None, "Let the separator token match too.")
    head_init: Literal["encoder", "random"] = option(
        "encoder", "With `encoder`, the heads start from the scores that the encoder already gives."
    )
    head_learning_rate: float = option(2e-4, "The learning rate of the new heads.", above=0)
    dropout: float | None = option(
        None, "The dropout rate. 0 is faster. Default: the model's.", at_least=0, below=1
    )
    quick_dropout: bool = option(True, "On a CPU, use a dropout that is faster than torch's.")
    max_query_length: int = option(None, "Queries are cut to this many tokens.", at_least=3)
    max_passage_length: int = option(None, "Passages are cut to this many tokens.", at_least=3)

    negatives_across_devices: bool = option(True, "Use other processes' passages as negatives too.")
    gradient_caching: bool = option(
        True, "Use all micro-batches of a step as negatives, at the cost of a second forward."
    )
    gradient_checkpointing: bool = adjustable(
        False, "Recompute activations in the backward pass, to save memory."
    )

    per_device_train_batch_size: int = 8
    learning_rate: float = 1e-5
    warmup_ratio: float = 0.1
    metric_for_best_model: tuple[str, ...] = ("eval_ndcg@10",)

    def check(self) -> None:
        super().check()
        if self.token_dim == self.cls_dim == 0:
            raise UserError("--token_dim and --cls_dim are both 0, so nothing scores. Raise one.")
        if self.token_layer_norm and self.token_dim == 1:
            raise UserError("LayerNorm erases a single number. Give --token_layer_norm false.")
        if self.cls_layer_norm and self.cls_dim == 1:
            raise UserError("LayerNorm erases a single number. Give --cls_layer_norm false.")


DEMO = {"train_group_size": 4, "num_train_epochs": 1, "eval_depth": 20, "max_eval_samples": 60}
RECIPES: dict[str, dict[str, object]] = {
    "usual": {
        "token_dim": 32,
        "cls_dim": 768,
        "token_layer_norm": False,
        "cls_layer_norm": True,
        "token_relu": False,
        "score_separator": False,
        "max_query_length": 64,
        "max_passage_length": 256,
    },
    # Training then starts from 20 times the score of an index that had no training.
    "both halves": {"bm25_weight": 20.0},
    # The published models: COIL-tok, uniCOIL, a dense retriever, and the paper's random heads.
    "one half, or random heads": {"bm25_weight": 0.0},
}

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from byolkit import encoders
from byolkit.core import pt
from byolkit.core.data.randomness import Seeds
from byolkit.core.runs import Conclusion, Run, learning_rate_schedule
from byolkit.jobs.coil.base_model import BaseModel
from byolkit.jobs.coil.batches import (
    GroupSampler,
    TrainingBatch,
    TrainingQuery,
    contrastive_targets,
)
from byolkit.jobs.coil.evaluation import HeldOutEvaluator
from byolkit.jobs.coil.judgments import Judgments
from byolkit.jobs.coil.training_data import load_training_data
from byolkit.retrieval.inputs import Encoded, Inputs, Preprocessor
from byolkit.retrieval.loading import export_retriever
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.scoring import bm25_scores, equal_tokens, join
from byolkit.tokens.default_models import SENTENCE_ENCODER

Outputs = tuple[Tensor, Tensor]  # token vectors and pooled vectors


def make_batch(
    queries: list[TrainingQuery], seeds: Seeds, sampler: GroupSampler, preprocess: Preprocessor
) -> TrainingBatch:
    """Draw one positive and some hard negatives for each query, and pack them all."""
    passages = sampler.draw(queries, seeds)
    inputs = preprocess([query["tokens"] for query in queries], passages.tokens, passages.bm25)
    return TrainingBatch(inputs, passages.keys)


class Model(Retriever):
    """`encoder` is shared by queries and passages. `heads` has "token", "cls", or both."""

    def forward(self, inputs: Inputs) -> Outputs:
        """Return (terms, token_dim) and (texts, cls_dim). A term is a token that can match."""
        states = encoders.encode(self.encoder, inputs.texts)  # (packed tokens, hidden)
        tokens = states.index_select(0, inputs.positions)
        pooled = self.pool(states, inputs)
        tokens = self.heads["token"](tokens) if "token" in self.heads else tokens[:, :0]
        pooled = self.heads["cls"](pooled) if "cls" in self.heads else pooled[:, :0]
        return tokens.float(), pooled.float()


def score(queries: Encoded, passages: Encoded) -> Tensor:
    """Score every query against every passage: (queries, passages).

    Each query token adds its largest dot product with a passage token of the same id, floored at
    0. An index computes just this score, so it refuses a model that was trained with another.
    """
    matches = equal_tokens(queries, passages)
    query_vectors = queries.tokens.index_select(0, matches.query_tokens)  # (pairs, token_dim)
    passage_vectors = passages.tokens.index_select(0, matches.passage_tokens)
    token_scores = matches.total(matches.best((query_vectors * passage_vectors).sum(1)))
    token_scores = token_scores + bm25_scores(queries, passages)
    return token_scores + queries.pooled @ passages.pooled.T


def contrastive_loss(
    batches: Sequence[TrainingBatch], outputs: Sequence[Outputs], run: Run, options: Options
) -> Tensor:
    """The cross-entropy of each query's positive among all the passages of `batches`."""
    processes = run.processes if options.negatives_across_devices else None
    sides = [batch.inputs.split(*output) for batch, output in zip(batches, outputs, strict=True)]
    queries = join([queries for queries, _ in sides])
    passages = join([passages for _, passages in sides], processes)
    scores = score(queries, passages)
    targets, also_positive = contrastive_targets(batches, scores.device, processes)
    return cross_entropy(scores.masked_fill(also_positive, -torch.inf), targets)


def backward_pass(
    batches: pt.MicroBatches[TrainingBatch],
    model: nn.Module,
    accelerator: Accelerator,
    run: Run,
    options: Options,
) -> None:
    """Accumulate the gradients of one step."""
    loss_of = partial(contrastive_loss, run=run, options=options)
    if options.gradient_caching:  # one loss over all the micro-batches, in the memory of one
        cache = pt.GradientCache(
            batches, model, lambda batch: model(batch.inputs), partial(loss_of, batches)
        )
    for batch in pt.accumulate(batches, model):
        outputs = model(batch.inputs)
        if options.gradient_caching:
            loss = cache.surrogate_loss(outputs)
        else:
            loss = loss_of([batch], [outputs]) / len(batches)
        accelerator.backward(loss)
        run.measure(loss=loss)


def build_retriever(options: Options, run: Run) -> tuple[Retriever, Options]:
    """Load the base model or the checkpoint, and fill in the options that depend on it."""
    texts = [] if run.checkpoint else Judgments(options).sample_texts()
    name = options.model_name_or_path or encoders.choose_model(SENTENCE_ENCODER, texts)
    base_model = BaseModel(run.checkpoint or name, texts, options.pooling)
    options = fill(options, model_name_or_path=name, **base_model.defaults)
    options = fill(options, **RECIPES["usual"])
    options.check()
    if options.token_dim and options.cls_dim and options.head_init == "encoder":
        options = fill(options, **RECIPES["both halves"])
    else:
        options = fill(options, **RECIPES["one half, or random heads"])
    return base_model.retriever(Model, asdict(options)), options


def set_up_for_training(retriever: Retriever, options: Options, device: torch.device) -> None:
    encoders.set_dropout(retriever.to(device), options.dropout)
    if options.quick_dropout and device.type == "cpu":
        encoders.use_quick_dropout(retriever.encoder)
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(retriever.encoder)
    if options.torch_compile:
        encoders.compile_layers(retriever)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    retriever, options = build_retriever(options, run)
    data = run.processes.main_first(lambda: load_training_data(options, retriever))
    sampler = GroupSampler(data.collection, options.train_group_size)
    batch_of = partial(make_batch, sampler=sampler, preprocess=retriever.preprocess)
    loader = pt.StepLoader(data.train, batch_of, options, accelerator)
    evaluator = HeldOutEvaluator(data, retriever, score, options, accelerator)

    set_up_for_training(retriever, options, accelerator.device)
    # Beside BM25 the pooled head starts as the encoder's cosine, so only the token head is new.
    head_rates = {
        head: options.head_learning_rate
        for name, head in retriever.heads.items()
        if name == "token" or not options.bm25_weight
    }
    optimizer = pt.adamw(retriever, options, module_rates=head_rates)
    model, optimizer = accelerator.prepare(retriever, optimizer)
    state = pt.TrainingState(
        accelerator, exported=retriever.encoder, model=model, optimizer=optimizer
    )
    state.load(run.checkpoint)
    export = partial(
        export_retriever, retriever=retriever, score=score, base_model=options.model_name_or_path
    )

    def evaluate(step: int) -> None:
        # All processes take the main one's result, so that they agree on best/.
        metrics, failure = run.processes.broadcast(evaluator.evaluate(run.first_evaluation))
        run.conclude(Conclusion("", failure=failure))
        if run.log_evaluation(step, metrics, may_be_best=not failure):
            run.save_best(export)

    shape = (
        f"tokens {options.token_dim}, {options.pooling}-pooled {options.cls_dim}, "
        f"BM25 x {options.bm25_weight:g}"
    )
    run.start(
        loader,
        summary={"model": f"{options.model_name_or_path} ({shape})", **data.summary},
        evaluation_data=data.held_out.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        options=options,
    )
    learning_rate = learning_rate_schedule(options, run.total_steps)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        backward_pass(batches, model, accelerator, run, options)
        grad_norm = pt.clip_gradients(accelerator, model, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # otherwise all processes skip the step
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
    run.finish(export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
