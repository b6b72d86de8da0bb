"""A retriever's folder: encoder, heads, tokenizer, settings, and a sample of its scores."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from safetensors.torch import save_file
from torch import Tensor

from byolkit.cards import write_card
from byolkit.errors import UserError
from byolkit.pt.evaluator import evaluation_mode
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.scoring import coil_score
from byolkit.stamps import write_stamp

HEADS_FILE = "heads.safetensors"

# Stored models hold their scores for exactly these texts, so they must never change.
PROBE_TEXTS = (
    "The river rose in the night, and by morning the river had covered the old bridge.",
    "How does a vaccine teach the immune system to recognise a virus?",
    "A vaccine shows the immune system a harmless part of a virus.",
    "Interest rates fell in 2020, so the price of a house by the river rose.",
)

_USAGE = """
    # python scripts/search_coil.py index --model this/folder --corpus_file C --index_dir index
    from byolkit.retrieval import Index

    index = Index("index")
    for hit in index.search("your question", top_k=3):
        print(hit.id, hit.score, index.text(hit))
"""

Score = Callable[[Encoded, Encoded], Tensor]


def export_retriever(folder: Path, retriever: Retriever, score: Score, started_from: str) -> None:
    """`score` is the training script's. Its sample tells an index whether it was edited."""
    retriever.encoder.save_pretrained(folder)
    retriever.tokenizer.save_pretrained(folder)
    save_file(
        {name: v.cpu() for name, v in retriever.heads.state_dict().items()}, folder / HEADS_FILE
    )
    settings = dataclasses.asdict(retriever.settings)
    facts = {"Started from": started_from, **{name: str(value) for name, value in settings.items()}}
    write_card(folder, "A COIL retriever", facts, _USAGE, ["text-retrieval"])
    write_stamp(folder, "coil", settings=settings, probe_scores=_probe(retriever, score).tolist())


def check_score(retriever: Retriever, stored: list[list[float]], place: str) -> None:
    expected = torch.tensor(stored)
    if not (_probe(retriever, coil_score) - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UserError(
            f"{place} does not give the scores that it gave in training: it was trained with an "
            "edited score or forward, or its files have changed. An index computes COIL's own "
            "score alone, so rank with your script's `score`, or train with the unedited one."
        )


@torch.no_grad()
def _probe(retriever: Retriever, score: Score) -> Tensor:
    # Runs of plain ids as well, for a vocabulary that has none of those words.
    special = set(retriever.tokenizer.all_special_ids)
    plain = [i for i in range(min(len(retriever.tokenizer), 400)) if i not in special][-6:]
    ids = [retriever.preprocess.queries.cut(words) for words in (plain, plain[:3] * 2, plain[2:])]
    ids += retriever.preprocess.queries(PROBE_TEXTS)
    inputs = retriever.preprocess(ids, ids)
    with evaluation_mode(retriever):
        # The class's forward, because Accelerate wraps the instance's in mixed precision.
        on_device = send_to_device(inputs, retriever.encoder.device)
        return score(*inputs.split(*type(retriever).forward(retriever, on_device))).cpu()
