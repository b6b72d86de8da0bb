"""The COIL scripts at toy size, and the dense formula that they must equal."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import torch

from support.models import sentences
from support.scripts import COIL, import_script


def save_beir(folder, passages=40, queries=30):
    """Query n is a few words of passage n. The last six queries are the dev split."""
    folder = Path(folder)
    (folder / "qrels").mkdir(parents=True)
    texts = sentences(passages, 5, 8, 25)
    rng = random.Random(0)
    corpus = [{"_id": f"{n:03d}", "title": "", "text": text} for n, text in enumerate(texts)]
    asked = [
        {"_id": f"q{n}", "text": " ".join(rng.sample(texts[n].split(), 5))} for n in range(queries)
    ]
    for name, rows in {"corpus": corpus, "queries": asked}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for split, numbers in {"train": range(queries - 6), "dev": range(queries - 6, queries)}.items():
        lines = ["query-id\tcorpus-id\tscore", *(f"q{n}\t{n:03d}\t1" for n in numbers)]
        (folder / "qrels" / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return folder


def toy_options(model, beir, **changes):
    return {
        "model_name_or_path": model,
        "beir_dir": beir,
        "output_dir": "run",
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "train_group_size": 3,
        "bm25_weight": 0,
        "token_dim": 4,
        "cls_dim": 8,
        "max_passage_length": 32,
        "eval_depth": 10,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "num_threads": 1,
        "report_to": "none",
    } | changes


def new_retriever(model, **settings):
    """As the script makes it, without BM25."""
    from byolkit.jobs.coil.base_model import BaseModel

    script = import_script(COIL)
    base_model = BaseModel(model)
    values = script.RECIPES["usual"] | {"bm25_weight": 0.0} | base_model.defaults | settings
    return base_model.retriever(script.Model, asdict(script.Options(**values)))


def passages_of(path):
    from byolkit.retrieval.texts import read_corpus

    return [passage[:2] for passage in read_corpus(str(path))]


def dense_scores(retriever, queries, passages):
    """The paper's formula on padded batches: a query x token x passage x token tensor."""

    def encode(texts):
        batch = retriever.tokenizer(texts, padding=True, return_tensors="pt")
        states, mask = retriever.encoder(**batch).last_hidden_state, batch["attention_mask"]
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        is_first = retriever.settings.pooling == "first"
        return batch["input_ids"], states, states[:, 0] if is_first else mean

    query_ids, query_states, query_pooled = encode(queries)
    ids, states, pooled = encode(passages)
    scores = torch.zeros(len(queries), len(passages))
    heads = retriever.heads
    if "token" in heads:
        products = torch.einsum(
            "qid,pjd->qipj", heads["token"](query_states), heads["token"](states)
        )
        best = (products * (query_ids[:, :, None, None] == ids)).amax(3).clamp(min=0)
        counts = (query_ids > 4) | ((query_ids == 2) & retriever.settings.score_separator)
        scores = scores + (best * counts[..., None]).sum(1)
    if "cls" in heads:
        scores = scores + heads["cls"](query_pooled) @ heads["cls"](pooled).T
    return scores
