"""Train a COIL retriever: exact token matches, weighed in context, plus a dense score.

    accelerate launch scripts/train_coil.py                               # a short demo
    accelerate launch scripts/train_coil.py --train_file faq.csv --output_dir runs/c
    accelerate launch scripts/train_coil.py --config configs/coil_cpu.yaml --output_dir runs/d \\
        --corpus_file corpus.jsonl --queries_file queries.jsonl --qrels_file qrels/train.tsv

Each query must pick its positive from among its hard negatives and all other passages of the
step. Run the same command again to resume. search_coil.py then indexes and searches.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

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
    """COIL. A trained retriever brings its own values for the defaults in brackets."""

    model_name_or_path: str = option(
        None, "Any encoder, or a trained retriever. Default: a MiniLM that reads the texts."
    )
    query_prompt: str = option(None, "Put before each query. Default: the model's own.")
    passage_prompt: str = option(None, "Likewise, before each passage.")
    bm25_weight: float = option(None, "Adds BM25 on word pieces.", at_least=0)
    token_dim: int = option(None, "The size of a token's vector; 0 turns tokens off.", at_least=0)
    cls_dim: int = option(None, "The size of a text's pooled vector; 0 turns it off.", at_least=0)
    pooling: Literal["first", "mean"] = option(None, "Default: the model's own, else first.")
    token_layer_norm: bool = option(None, "LayerNorm on token vectors.")
    cls_layer_norm: bool = option(None, "LayerNorm on pooled vectors, which makes a cosine.")
    token_relu: bool = option(None, "With --token_dim 1 and --cls_dim 0 this is uniCOIL.")
    score_separator: bool = option(None, "Let the separator token match too.")
    head_init: Literal["encoder", "random"] = option(
        "encoder", "encoder starts from the scores that the encoder already gives."
    )
    head_learning_rate: float = option(2e-4, "The heads are new, so they learn faster.", above=0)
    dropout: float | None = option(None, "Default: the model's. 0 is faster.", at_least=0, below=1)
    quick_dropout: bool = option(True, "On a CPU, swap in our own. false keeps torch's.")
    max_query_length: int = option(None, "In tokens; longer queries are cut.", at_least=3)
    max_passage_length: int = option(None, "In tokens; longer passages are cut.", at_least=3)

    negatives_across_devices: bool = option(True, "Other processes' passages are negatives too.")
    gradient_caching: bool = option(
        True, "Accumulated micro-batches share their negatives, for one more forward each."
    )
    gradient_checkpointing: bool = adjustable(False, "Less memory, more time.")

    per_device_train_batch_size: int = 8
    learning_rate: float = 1e-5
    warmup_ratio: float = 0.1
    metric_for_best_model: tuple[str, ...] = ("eval_ndcg@10",)

    def check(self) -> None:
        super().check()
        if self.token_dim == self.cls_dim == 0:
            raise UserError("--token_dim and --cls_dim are both 0, so nothing scores. Raise one.")
        for name, norm in (("token", self.token_layer_norm), ("cls", self.cls_layer_norm)):
            if norm and getattr(self, f"{name}_dim") == 1:
                raise UserError(f"LayerNorm erases a lone number. Give --{name}_layer_norm false.")


USUAL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEMO = {"train_group_size": 4, "num_train_epochs": 1, "eval_depth": 20, "max_eval_samples": 60}
RECIPES: dict[str, dict[str, Any]] = {
    "usual": {
        "token_dim": 32, "cls_dim": 768, "token_layer_norm": False, "cls_layer_norm": True,
        "token_relu": False, "score_separator": False,
        "max_query_length": 64, "max_passage_length": 256,
    },
    # Training starts from 20 times the score of an index that had no training.
    "both halves": {"bm25_weight": 20.0},
    # The published models: COIL-tok, uniCOIL, a dense retriever, and the paper's random start.
    "one half, or random heads": {"bm25_weight": 0.0},
}  # fmt: skip

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from byolkit import encoders
from byolkit.core import pt
from byolkit.core.runs import Run, learning_rate_schedule
from byolkit.jobs.coil.base_model import Start
from byolkit.jobs.coil.batches import GroupSampler, TrainingBatch, contrastive_targets
from byolkit.jobs.coil.judgments import Judged
from byolkit.jobs.coil.training_data import load_training_data
from byolkit.metrics.ranking import ranking_metrics
from byolkit.retrieval.loading import export_retriever
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.reranking import Reranker
from byolkit.retrieval.scoring import bm25_scores, equal_tokens, join


def make_batch(
    queries: list[dict[str, Any]], seeds: Any, groups: GroupSampler, preprocess: Any
) -> TrainingBatch:
    """Each query's token ids, with those of one positive and its hard negatives."""
    passages, whole_texts, keys = groups.draw(queries, seeds)
    asked = [query["tokens"] for query in queries]
    return TrainingBatch(preprocess(asked, passages, whole_texts), keys)


class Model(Retriever):
    def forward(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """A vector for each token that can match, and one for each query and passage."""
        states = encoders.encode(self.encoder, inputs.texts)
        tokens = states.index_select(0, inputs.positions)
        pooled = encoders.pool(states, inputs.texts, self.settings.pooling)
        tokens = self.heads["token"](tokens) if "token" in self.heads else tokens[:, :0]
        pooled = self.heads["cls"](pooled) if "cls" in self.heads else pooled[:, :0]
        return tokens.float(), pooled.float()


def score(queries: Encoded, passages: Encoded) -> Tensor:
    """Every query against every passage.

    Each query token adds its largest dot product with a passage token of the same id, floored at
    0. An index computes just this, so it refuses a model that was trained with another score.
    """
    matches = equal_tokens(queries, passages)
    query_vectors = queries.tokens.index_select(0, matches.query_tokens)
    passage_vectors = passages.tokens.index_select(0, matches.passage_tokens)
    token_scores = matches.total(matches.best((query_vectors * passage_vectors).sum(1)))
    token_scores = token_scores + bm25_scores(queries, passages)
    return token_scores + queries.pooled @ passages.pooled.T


def contrastive_loss(
    batches: Sequence[TrainingBatch], outputs: Sequence[Any], run: Run, options: Options
) -> Tensor:
    """Cross-entropy of each query's positive among all the passages of `batches`."""
    processes = run.processes if options.negatives_across_devices else None
    sides = [batch.inputs.split(*output) for batch, output in zip(batches, outputs, strict=True)]
    queries = join([queries for queries, _ in sides])
    passages = join([passages for _, passages in sides], processes)
    scores = score(queries, passages)
    targets, also_positive = contrastive_targets(batches, scores.device, processes)
    return cross_entropy(scores.masked_fill(also_positive, -torch.inf), targets)


def backward_pass(
    batches: Any, model: nn.Module, accelerator: Accelerator, run: Run, options: Options
) -> None:
    loss_of = partial(contrastive_loss, run=run, options=options)
    if options.gradient_caching:  # micro-batches share their negatives
        whole = pt.GradientCache(
            batches, model, lambda b: model(b.inputs), partial(loss_of, batches)
        )
    for batch in pt.accumulate(batches, model):
        outputs = model(batch.inputs)
        if options.gradient_caching:
            loss = whole.surrogate_loss(outputs)
        else:
            loss = loss_of([batch], [outputs]) / len(batches)
        accelerator.backward(loss)
        run.measure(loss=loss)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    texts = [] if run.checkpoint else Judged(options).first_texts()
    name = options.model_name_or_path or encoders.choose_model(USUAL_MODEL, texts)
    start = Start(run.checkpoint or name, texts)
    options = fill(fill(options, model_name_or_path=name, **start.facts), **RECIPES["usual"])
    options.check()
    is_whole = options.token_dim and options.cls_dim and options.head_init == "encoder"
    options = fill(options, **RECIPES["both halves" if is_whole else "one half, or random heads"])
    retriever = start.retriever(Model, asdict(options))
    data = run.processes.main_first(lambda: load_training_data(options, retriever))
    groups = GroupSampler(data.collection, retriever.preprocess, options.train_group_size)
    batch_of = partial(make_batch, groups=groups, preprocess=retriever.preprocess)
    loader = pt.StepLoader(data.train, batch_of, options, accelerator)
    held_out = data.evaluation
    reranker = Reranker(
        held_out.queries,
        held_out.candidates,
        data.collection,
        retriever,
        accelerator,
        batch_size=options.per_device_eval_batch_size,
        workers=options.dataloader_num_workers,
    )

    encoders.set_dropout(retriever.to(accelerator.device), options.dropout)
    if options.quick_dropout and accelerator.device.type == "cpu":
        encoders.use_quick_dropout(retriever.encoder)
    if options.gradient_checkpointing:
        encoders.enable_gradient_checkpointing(retriever.encoder)
    if options.torch_compile:
        encoders.compile_layers(retriever)
    # Beside BM25 the pooled head starts as the encoder's cosine, so only the token head is new.
    new_heads = [
        h for name, h in retriever.heads.items() if name == "token" or not options.bm25_weight
    ]
    head_rates = dict.fromkeys(new_heads, options.head_learning_rate)
    model, optimizer = accelerator.prepare(
        retriever, pt.adamw(retriever, options, module_rates=head_rates)
    )
    state = pt.TrainingState(
        accelerator, exported=retriever.encoder, model=model, optimizer=optimizer
    )
    state.load(run.checkpoint)
    export = partial(
        export_retriever,
        retriever=retriever,
        score=score,
        started_from=options.model_name_or_path,
    )

    def evaluate(step: int) -> None:
        scores = reranker.scores(score)
        metrics = ranking_metrics(scores, held_out.qrels) | held_out.bm25_metrics
        if held_out.new_qrels:  # which learning the training passages by heart cannot raise
            metrics["new_ndcg@10"] = ranking_metrics(scores, held_out.new_qrels)["ndcg@10"]
        named = {f"eval_{name}": value for name, value in metrics.items()}
        if run.log_evaluation(step, run.processes.broadcast(named)):  # all must agree on best/
            run.save_best(export)

    shape = f"tokens {options.token_dim}, {retriever.settings.pooling}-pooled {options.cls_dim}"
    shape += f", BM25 x {options.bm25_weight:g}"
    run.start(
        loader,
        summary={"model": f"{options.model_name_or_path} ({shape})", **data.summary},
        evaluation_data=held_out.fingerprint,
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
    run.finish(export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
