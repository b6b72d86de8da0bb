"""BYOL towards neighbours beside its peers, from one model and its unlabelled texts, in equal time.

    python benchmarks/neighbor_quality.py --model NAME --train_file train.csv \\
        --test_file test.csv --steps 300 --minutes 5 --output_dir runs/neighbors
    python benchmarks/neighbor_quality.py --model NAME --beir_dir scifact --steps 150 ...

Ours and its variants take --steps, and filling the bank is on their clock. The peers get --minutes,
so set that to what ours takes. The table is the last step's model on test data.
"""

import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentence_peer
import torch
from equal_time import ROOT, Contest, Job, Row, compare, evaluated, script_words
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import DenoisingAutoEncoderLoss
from torch.nn.functional import normalize
from transformers import set_seed

from byolkit.core.atomic import whole_folder, write_whole
from byolkit.core.errors import UserError, plain_errors
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.metrics import labelled
from byolkit.metrics.ranking import ranking_metrics
from byolkit.readers.columns import Column
from byolkit.readers.labels import read_labels, rows_to_score
from byolkit.readers.tables import read_rows
from byolkit.readers.trec import read_qrels
from byolkit.text.encoder import load_for_embedding

_SCRIPT = "pretrain_roberta_byol.py"
_VARIANTS: dict[str, dict[str, Any]] = {
    "ours": {},
    "no-neighbours": {"num_neighbors": 1},
    "no-smoothing": {"bank_smoothing": 0},
}
_COLUMNS = {
    "1-shot": "eval_1shot_accuracy",
    "5-shot": "eval_5shot_accuracy",
    "MAP": "eval_map",
    "1-NN": "eval_1nn_accuracy",
    "masked-LM loss": "eval_mlm_loss",
    "STS-B": "eval_sts_spearman",
}


@dataclass(frozen=True)
class Options(Contest):
    """The model and the data."""

    model: str = option(..., "The start of every row.")
    steps: int = option(..., "For ours and its variants.", at_least=1)
    recipe: Path | None = option(None, "A config for ours. Default: the script's defaults.")
    train_file: Path | None = option(None, "A table with a text column. Labels are not read.")
    test_file: Path | None = option(None, "Labelled texts.")
    sts_file: Path | None = option(None, "STS-B's test pairs, to show what adapting costs.")
    beir_dir: Path | None = option(None, "In place of those: train on its corpus, and search it.")
    peer_points: int = option(0, "Draw SimCSE's and TSDAE's 1-shot, with this many points.")

    def check(self) -> None:
        if bool(self.beir_dir) == bool(self.train_file and self.test_file):
            raise UserError("give --train_file and --test_file, or else --beir_dir.")

    @property
    def texts_file(self) -> Path:
        return self.train_file or self.output_dir / "corpus.jsonl"


def train_script(options: Options, changes: dict[str, Any], job: Job) -> None:
    flags = {"model_name_or_path": options.model, "train_file": options.texts_file}
    words = script_words(
        **flags, max_eval_samples=2 if job.is_trial else 128, **changes | job.flags
    )
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    with job.folder.with_suffix(".log").open("a") as log:
        subprocess.run([sys.executable, ROOT / "scripts" / _SCRIPT, *words], stdout=log, check=True)


def seconds_to_fill(folder: Path) -> float:
    return float(re.findall(r"Filled it in (\d+) s", folder.with_suffix(".log").read_text())[-1])


def train_peer(options: Options, denoises: bool, job: Job) -> None:
    """SimCSE or TSDAE, with the batch and rate of sentence-transformers' example for each."""
    set_seed(job.seed)
    encoder = SentenceTransformer(options.model)
    texts = [row.values[0] for row in read_rows([options.texts_file], [Column(("text",))])]
    first, settings = texts, dict[str, Any](per_device_train_batch_size=128, learning_rate=5e-5)
    if denoises:
        kept = ([word for word in text.split() if random.random() > 0.6] for text in texts)
        first = [" ".join(words) or text for words, text in zip(kept, texts, strict=True)]
        settings = {"per_device_train_batch_size": 8, "learning_rate": 3e-5}
        settings["loss"] = DenoisingAutoEncoderLoss(encoder, tie_encoder_decoder=True)
    job = job._replace(curve_points=options.peer_points or 1)
    pairs = {"anchor": first, "positive": texts}
    sentence_peer.fit(encoder, pairs, job, partial(score_on_the_way, options), **settings)
    with whole_folder(job.folder / "model") as folder:
        encoder.save(str(folder), create_model_card=False)


def score_on_the_way(options: Options, encoder: SentenceTransformer) -> dict[str, float]:
    if not (options.peer_points and options.test_file):
        return {}
    rows = rows_to_score(read_labels(str(options.test_file)), "")[0]
    texts, labels = zip(*rows, strict=True)
    vectors, classes = encoder.encode(list(texts)), np.unique(labels, return_inverse=True)[1]
    return labelled.scores(labelled.score_examples(vectors, classes))


def score_labels(options: Options, model: str | Path) -> dict[str, float]:
    files = {"labels_file": options.test_file, "sts_file": options.sts_file}
    results = evaluated(_SCRIPT, model_name_or_path=model, max_eval_samples=300, **files)
    return {title: results[name] for title, name in _COLUMNS.items() if name in results}


def beir_texts(path: Path) -> dict[str, str]:
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {r["_id"]: f"{r.get('title', '')} {r['text']}".strip() for r in records}


def score_search(folder: Path, model: str | Path) -> dict[str, float]:
    keep_freed_memory()
    embed = load_for_embedding(str(model), torch.device("cpu")).embed
    qrels = read_qrels(str(folder / "qrels/test.tsv"), "--beir_dir")
    passages, queries = (beir_texts(folder / f"{name}.jsonl") for name in ("corpus", "queries"))

    def vectors(texts: list[str]) -> torch.Tensor:
        return normalize(torch.cat([embed(texts[at : at + 8]) for at in range(0, len(texts), 8)]))

    cosines = vectors([queries[query] for query in qrels]) @ vectors(list(passages.values())).T
    rows = (dict(zip(passages, row, strict=True)) for row in cosines.tolist())
    metrics = ranking_metrics(dict(zip(qrels, rows, strict=True)), qrels)
    return {name: metrics[name] for name in ("ndcg@10", "recall@100") if name in metrics}


def main(options: Options) -> None:
    score = partial(score_labels, options)
    if options.beir_dir:
        score = partial(score_search, options.beir_dir)
        passages = beir_texts(options.beir_dir / "corpus.jsonl").values()
        write_whole(options.texts_file, "".join(json.dumps(text) + "\n" for text in passages))
    trained = partial(Row, lambda folder: score(folder / "model"))

    rows = {"untouched": Row(lambda _: score(options.model))}
    for name, changes in _VARIANTS.items():
        train = partial(train_script, options, {"config": options.recipe, **changes})
        rows[name] = trained(train, steps=options.steps, set_up_seconds=seconds_to_fill)
    masked_lm = {"byol_weight": 0, "learning_rate": 1e-4, "dropout": 0}
    two_views = {"config": ROOT / "configs/text_cpu.yaml", "mlm_weight": 1}
    rows["masked-lm"] = trained(partial(train_script, options, masked_lm))
    byol = {"num_neighbors": 0, "learning_rate": 1e-4, "dropout": 0}
    rows["masked-lm-and-byol"] = trained(partial(train_script, options, byol))
    rows["two-views"] = trained(partial(train_script, options, two_views))
    rows["simcse"] = trained(partial(train_peer, options, False), trial_steps=5)
    rows["tsdae"] = trained(partial(train_peer, options, True))
    compare(rows, options, {"1-shot": _COLUMNS["1-shot"]} if options.peer_points else {})


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
