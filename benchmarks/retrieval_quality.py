"""COIL beside BM25 and a dense retriever, from the same encoder and queries, in the same time.

    python benchmarks/retrieval_quality.py --beir_dir scifact --output_dir runs/scifact

Curves come from held-out training queries, which rerank BM25's best passages. The table is the
last step's model on the test queries, searching the whole collection.
"""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import sentence_peer
import torch
import yaml
from equal_time import ROOT, Contest, Job, Row, compare, run_script, sample
from sentence_transformers import SentenceTransformer
from transformers import set_seed

from byolkit.core.atomic import whole_folder, write_whole
from byolkit.core.errors import UserError, plain_errors
from byolkit.core.options import option, parse_options
from byolkit.jobs.coil.bm25 import BM25
from byolkit.metrics.ranking import Scores, ranked, ranking_metrics
from byolkit.readers.trec import read_qrels, read_run
from byolkit.retrieval import Index
from byolkit.retrieval.texts import read_corpus, read_queries

_IN_BF16 = os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"  # as the scripts then are
_DEPTH = 100
_FUSION_OFFSET = 60  # the usual one
_VALIDATION_QUERIES = 100


@dataclass(frozen=True)
class Options(Contest):
    """The data."""

    beir_dir: Path = option(..., "A folder with corpus.jsonl, queries.jsonl and qrels/.")
    recipe: Path = option(ROOT / "configs/coil_cpu.yaml", "Our config. It names the base model.")
    minutes: float = 8.0


class Benchmark:
    def __init__(self, options: Options) -> None:
        self._config = options.recipe
        self._recipe = yaml.safe_load(options.recipe.read_text())
        self._files = {
            "corpus_file": options.beir_dir / "corpus.jsonl",
            "queries_file": options.beir_dir / "queries.jsonl",
            "qrels_file": options.output_dir / "data/train.txt",
            "eval_qrels_file": options.output_dir / "data/valid.txt",
        }
        self._passages = {p.id: p.text for p in read_corpus(str(self._files["corpus_file"]))}
        self._queries = read_queries(str(self._files["queries_file"]))
        self._names = list(self._passages)
        self._bm25 = BM25(self._passages.values())
        self._train, self._test = (
            read_qrels(str(options.beir_dir / f"qrels/{split}.tsv"), "--beir_dir")
            for split in ("train", "test")
        )
        held_out = sample(list(self._train), min(_VALIDATION_QUERIES, len(self._train) // 5))
        self._valid = {query: self._train.pop(query) for query in held_out}
        batches = -(-len(self._train) // self._recipe["per_device_train_batch_size"])
        self._recipe_steps = round(self._recipe["num_train_epochs"] * batches)
        for flag, qrels in {"qrels_file": self._train, "eval_qrels_file": self._valid}.items():
            lines = (f"{q} 0 {p} {grade:g}\n" for q in qrels for p, grade in qrels[q].items())
            write_whole(self._files[flag], "".join(lines))

    def rows(self) -> dict[str, Row]:
        base_model = self._recipe["model_name_or_path"]
        coil = partial(Row, self._score_coil, trial_steps=10, steps_of="full")
        return {
            "bm25": Row(lambda _: self._figures(self._bm25_run(self._test, _DEPTH))),
            "no-training": Row(partial(self._score_index, base_model)),
            "starting-encoder": Row(lambda folder: self._figures(self._cosine_run(folder))),
            "rank-fusion": Row(self._score_fusion),
            "no-training-int8": Row(partial(self._score_index, base_model, int8=True)),
            "sentence-transformers": Row(
                lambda folder: self._score_dense(folder / "model"),
                self._train_dense,
                trial_steps=10,
            ),
            "without-bm25": coil(partial(self._train_coil, bm25_weight=0)),
            "full": coil(self._train_coil),
            "config": Row(self._score_coil, self._train_coil, steps=self._recipe_steps),
            "second-round": coil(self._train_second_round),
        }

    def _train_coil(self, job: Job, **changes: object) -> None:
        sizes = {"max_eval_samples": 1} if job.is_trial else {}
        flags = self._files | changes | sizes | job.flags
        run_script("train_coil.py", config=self._config, **flags)

    def _train_second_round(self, job: Job) -> None:
        """The full model anew, on the passages that the first one ranked highest."""
        mined = job.folder_of("full") / "run.trec"
        if not mined.exists():
            raise UserError("--rows: second-round takes its negatives from full. Put full first.")
        self._train_coil(job, negatives_file=mined)

    def _train_dense(self, job: Job) -> None:
        """With in-batch negatives and one of BM25's for each query, as ours has."""
        rng = random.Random(job.seed)
        triples: list[tuple[str, ...]] = []
        batch_size = self._recipe["per_device_train_batch_size"]
        candidates = self._bm25_run(self._train, self._recipe["negative_depth"])
        while len(triples) < job.steps * batch_size:
            for query, grades in self._train.items():
                positives = [passage for passage, grade in grades.items() if grade >= 1]
                negatives = [passage for passage in candidates[query] if passage not in positives]
                texts = (self._passages[rng.choice(side)] for side in (positives, negatives))
                triples.append((self._queries[query], *texts))
        to_rerank = self._bm25_run(self._valid, self._recipe["eval_depth"])

        def validate(encoder: SentenceTransformer) -> dict[str, float]:
            metrics = ranking_metrics(self._dense_run(encoder, to_rerank), self._valid)
            return {"eval_ndcg@10": metrics["ndcg@10"]}

        set_seed(job.seed)
        encoder = SentenceTransformer(self._recipe["model_name_or_path"])
        names = "anchor", "positive", "negative"
        columns = dict(zip(names, zip(*triples, strict=True), strict=True))
        settings = {"per_device_train_batch_size": batch_size, "batch_sampler": "no_duplicates"}
        sentence_peer.fit(encoder, columns, job, validate, learning_rate=2e-5, **settings)
        with whole_folder(job.folder / "model") as folder:
            encoder.save(str(folder), create_model_card=False)

    def _score_coil(self, folder: Path) -> dict[str, float]:
        return self._score_index(folder / "model", folder)

    def _score_index(self, model: str | Path, folder: Path, int8: bool = False) -> dict[str, float]:
        search = partial(run_script, "search_coil.py", index_dir=folder / "index")
        search("index", model=model, corpus_file=self._files["corpus_file"], int8=int8)
        run = folder / "run.trec"
        search("search", queries_file=self._files["queries_file"], output=run, top_k=_DEPTH)
        return self._figures(read_run(str(run), "--output"))

    def _score_dense(self, model: str | Path) -> dict[str, float]:
        everything = dict.fromkeys(self._test, self._names)
        return self._figures(self._dense_run(SentenceTransformer(str(model)), everything))

    def _cosine_run(self, folder: Path) -> Scores:
        """With the base model's vectors, which the index of no-training holds."""
        index = Index(folder.with_name("no-training") / "index")
        pooled = np.concatenate([s.pooled for s in index.collection.shards], dtype=np.float32)
        firsts = np.flatnonzero(np.diff(np.concatenate(index.collection.piece_rows), prepend=-1))
        queries = np.array([index.query_vectors(self._queries[q])[1] for q in self._test], "f4")
        cosines = np.maximum.reduceat(queries @ pooled.T, firsts, axis=1)  # of each best piece
        rows = (dict(zip(self._names, row.tolist(), strict=True)) for row in cosines)
        return dict(zip(self._test, rows, strict=True))

    def _score_fusion(self, folder: Path) -> dict[str, float]:
        """Reciprocal rank fusion of BM25 and the cosine."""
        fused: dict[str, dict[str, float]] = {query: defaultdict(float) for query in self._test}
        for run in (self._bm25_run(self._test, _DEPTH), self._cosine_run(folder)):
            for query, scores in run.items():
                for rank, passage in enumerate(ranked(scores)[:_DEPTH], 1):
                    fused[query][passage] += 1 / (_FUSION_OFFSET + rank)
        return self._figures(fused)

    def _figures(self, run: Scores) -> dict[str, float]:
        """A query is new if none of its passages is relevant to a training query."""
        seen = {passage for grades in self._train.values() for passage in grades}
        new = {query: grades for query, grades in self._test.items() if seen.isdisjoint(grades)}
        whole = ranking_metrics(run, self._test)
        on_new = ranking_metrics(run, new)
        figures = {name: value for name, value in whole.items() if name != "recall@1000"}
        return figures | ({f"ndcg@10, {len(new)} new": on_new["ndcg@10"]} if new else {})

    def _bm25_run(self, queries: Iterable[str], depth: int) -> dict[str, dict[str, float]]:
        found = {query: self._bm25.search(self._queries[query], depth) for query in queries}
        return {
            query: {self._names[row]: score for row, score in zip(*hits, strict=True)}
            for query, hits in found.items()
        }

    def _dense_run(
        self, encoder: SentenceTransformer, candidates: Mapping[str, Iterable[str]]
    ) -> Scores:
        def vectors(names: Iterable[str], texts: Mapping[str, str]) -> np.ndarray:
            with torch.autocast(encoder.device.type, torch.bfloat16, enabled=_IN_BF16):
                return encoder.encode([texts[name] for name in names], normalize_embeddings=True)

        needed = sorted({passage for passages in candidates.values() for passage in passages})
        cosines = vectors(candidates, self._queries) @ vectors(needed, self._passages).T
        rows = (dict(zip(needed, row.tolist(), strict=True)) for row in cosines)
        return {
            query: {passage: row[passage] for passage in candidates[query]}
            for query, row in zip(candidates, rows, strict=True)
        }


if __name__ == "__main__":
    with plain_errors():
        OPTIONS = parse_options(Options, description=__doc__)
        compare(Benchmark(OPTIONS).rows(), OPTIONS, {"held-out nDCG@10": "eval_ndcg@10"})
