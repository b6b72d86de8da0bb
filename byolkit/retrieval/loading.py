"""A retriever's folder: writing one, and loading it or any sentence encoder to search with."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from byolkit.core.errors import UserError, refusing
from byolkit.core.manifests import read_manifest, write_manifest
from byolkit.core.pt.devices import full_precision
from byolkit.encoders.plain_bert import PlainBert, PlainTokenizer
from byolkit.encoders.pretrained import load_tokenizer, load_weights, loading, quietly
from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.formats.index import HEADS_FILE
from byolkit.formats.models import model_folder
from byolkit.hub.cards import write_card
from byolkit.hub.files import model_json
from byolkit.retrieval.model import Encoded, Retriever, Settings, UntrainedRetriever, WholeTexts
from byolkit.retrieval.scoring import coil_score

Prompts = Sequence[str | None]  # for queries and passages; None is the model's own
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


def load_retriever(
    name: str | Path, flag: str = "--model", prompts: Prompts = (None, None)
) -> Retriever:
    """A trained retriever whose score an index can reproduce, or any sentence encoder."""
    name = model_folder(str(name), flag, "search")
    return _retriever(name, flag, prompts, *encoder_and_tokenizer(name, flag))


def load_for_queries(folder: Path) -> Retriever | None:
    """An index's model without transformers, which takes seconds to import. None if it must be."""
    with suppress(UserError, ValueError, KeyError):
        return _retriever(str(folder), "", (None, None), PlainBert(folder), PlainTokenizer(folder))
    return None


def _retriever(name: str, flag: str, prompts: Prompts, encoder: Any, tokenizer: Any) -> Retriever:
    manifest = read_manifest(Path(name))
    own = own_prompts(name, manifest.get("settings", {}))
    chosen = tuple(usual if p is None else p for p, usual in zip(prompts, own, strict=True))
    if manifest.get("kind") != "coil":
        with loading(name, flag) if flag else nullcontext():
            modules = SentenceModules.load(name) or SentenceModules(max_seq_length=512)
            retriever: Retriever = UntrainedRetriever(encoder, tokenizer, modules, chosen)
    elif chosen != own:
        raise UserError(f"{flag}: {name} keeps the prompts that it was trained with. Give none.")
    else:
        retriever = Retriever(encoder, tokenizer, Settings(**manifest["settings"]))
        load_heads(retriever, name, flag)
    if "probe_scores" in manifest and chosen == own:
        check_score(retriever, manifest["probe_scores"], f"{flag}: {name}")
    return retriever.eval()


def own_prompts(name: str, settings: dict[str, Any]) -> tuple[str, str]:
    if settings:
        return settings.get("query_prompt", ""), settings.get("passage_prompt", "")
    stored = model_json(name, "config_sentence_transformers.json")
    prompts = stored.get("prompts") or {}
    usual = prompts.get(stored.get("default_prompt_name"), "")
    passages = filter(None, map(prompts.get, ("document", "passage", "corpus")))
    return prompts.get("query") or usual, next(passages, usual)


def encoder_and_tokenizer(name: str, flag: str) -> tuple[Any, Any]:
    from transformers import AutoModel

    tokenizer = load_tokenizer(name, flag)
    if tokenizer.pad_token_id is None:
        raise UserError(f"{flag}: {name} has no padding token. Choose an encoder, such as a BERT.")
    encoder = load_weights(AutoModel, name, flag)
    if isinstance(getattr(getattr(encoder, "pooler", None), "dense", None), nn.Linear):
        encoder.pooler = None  # it would never reach the loss
    return encoder, tokenizer


def load_heads(retriever: Retriever, name: str | Path, flag: str) -> None:
    cure = "Without it the retriever would score at random. Copy the whole folder again."
    with refusing(f"{flag}: {Path(name) / HEADS_FILE} is missing or damaged", cure):
        weights = load_file(Path(name) / HEADS_FILE)
    try:
        retriever.heads.load_state_dict(weights)
    except RuntimeError:
        raise UserError(
            f"{flag}: the heads of {name} have other sizes or norms. Leave those options out."
        ) from None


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
    write_manifest(
        folder, "coil", settings=settings, probe_scores=_probe(retriever, score).tolist()
    )


def export_untrained(folder: Path, retriever: UntrainedRetriever) -> None:
    """As an index keeps it: a sentence encoder, with the prompts that the index uses."""
    retriever.modules_after.save_with(folder, retriever.encoder, retriever.tokenizer)
    settings, scores = dataclasses.asdict(retriever.settings), _probe(retriever, coil_score)
    write_manifest(folder, "encoder", settings=settings, probe_scores=scores.tolist())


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
