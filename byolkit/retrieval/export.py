"""A retriever's folder: encoder, heads, tokenizer, settings, and a sample of its scores."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from byolkit.base.errors import UserError
from byolkit.encoders.pretrained import quietly
from byolkit.evaluator import evaluation_mode
from byolkit.formats.cards import write_card
from byolkit.formats.index import HEADS_FILE
from byolkit.formats.stamps import write_stamp
from byolkit.pt.devices import full_precision
from byolkit.retrieval.model import Encoded, Retriever, UntrainedRetriever, WholeTexts
from byolkit.retrieval.scoring import coil_score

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
    with quietly():
        retriever.encoder.save_pretrained(folder)
    retriever.tokenizer.save_pretrained(folder)
    heads = {name: weight.cpu() for name, weight in retriever.heads.state_dict().items()}
    save_file(heads, folder / HEADS_FILE)
    settings = dataclasses.asdict(retriever.settings)
    facts = {name: str(value) for name, value in settings.items()}
    tags = ["feature-extraction", "text-retrieval"]
    write_card(folder, "A COIL retriever", facts, _USAGE, tags, start=started_from)
    write_stamp(folder, "coil", settings=settings, probe_scores=_probe(retriever, score).tolist())


def export_untrained(folder: Path, retriever: UntrainedRetriever) -> None:
    """As an index keeps it: a sentence encoder, with the prompts that the index uses."""
    retriever.modules_after.save_with(folder, retriever.encoder, retriever.tokenizer)
    settings, scores = dataclasses.asdict(retriever.settings), _probe(retriever, coil_score)
    write_stamp(folder, "encoder", settings=settings, probe_scores=scores.tolist())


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
    texts = list(map(retriever.preprocess.queries.text, ids))
    whole = WholeTexts(texts, retriever.preprocess.pieces.statistics(texts))
    inputs = retriever.preprocess(ids, ids, whole)
    with evaluation_mode(retriever), full_precision(retriever.encoder.device):
        # The class's forward, because Accelerate wraps the instance's in mixed precision.
        on_device = inputs.to(retriever.encoder.device)
        return score(*inputs.split(*type(retriever).forward(retriever, on_device))).cpu()
