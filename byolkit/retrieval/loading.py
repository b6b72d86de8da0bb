"""A retriever's folder: writing one, and loading it or any sentence encoder to search with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from byolkit.core.errors import UserError, refusing
from byolkit.core.pt.devices import full_precision
from byolkit.encoders.plain_bert import PlainBert, PlainTokenizer
from byolkit.encoders.pretrained import load_tokenizer, load_weights, loading, quietly
from byolkit.encoders.prompts import default_prompts
from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.formats.index import HEADS_FILE
from byolkit.formats.manifests import read_manifest, write_manifest
from byolkit.formats.models import model_folder
from byolkit.hub.cards import write_card
from byolkit.retrieval.inputs import BM25Inputs, Encoded, Settings
from byolkit.retrieval.model import Retriever, UntrainedRetriever
from byolkit.retrieval.scoring import coil_score

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

GivenPrompts = tuple[str | None, str | None]  # for queries and passages; None means the default
Score = Callable[[Encoded, Encoded], Tensor]  # of queries and passages: (queries, passages)

# Stored models hold their scores for exactly these texts, so they must never change.
PROBE_TEXTS = (
    "The river rose in the night, and by morning the river had covered the old bridge.",
    "How does a vaccine teach the immune system to recognise a virus?",
    "A vaccine shows the immune system a harmless part of a virus.",
    "Interest rates fell in 2020, so the price of a house by the river rose.",
)
_PROBE_TOLERANCE = 1e-3  # relative; devices differ by far less, and an edited score by far more
_PLAIN_ENCODER_LENGTH = 512

_USAGE = """
    # python scripts/search_coil.py index --model this/folder --corpus_file C --index_dir index
    from byolkit.retrieval import Index

    index = Index("index")
    for hit in index.search("your question", top_k=3):
        print(hit.id, hit.score, index.text(hit))
"""


def load_retriever(
    name: str | Path, flag: str = "--model", prompts: GivenPrompts = (None, None)
) -> Retriever:
    """Load a trained retriever whose score an index can reproduce, or any sentence encoder."""
    name = model_folder(str(name), flag, "search")
    return _assemble(name, flag, prompts, *encoder_and_tokenizer(name, flag))


def load_for_queries(folder: Path) -> Retriever | None:
    """Load an index's model without transformers, which takes seconds to import.

    The result is None if the model is not a plain BERT, or does not give its stored scores so.
    """
    with suppress(UserError, ValueError, KeyError):
        encoder = cast("PreTrainedModel", PlainBert(folder))
        tokenizer = cast("PreTrainedTokenizerFast", PlainTokenizer(folder))
        return _assemble(str(folder), "", (None, None), encoder, tokenizer)
    return None


def stored_settings(name: str | Path) -> Settings | None:
    """Those of a trained retriever, or of an index's copy of a sentence encoder."""
    stored = read_manifest(Path(name)).get("settings")
    return Settings(**stored) if stored else None


def is_trained(name: str | Path) -> bool:
    """Whether train_coil.py wrote this model."""
    return read_manifest(Path(name)).get("kind") == "coil"


def search_prompts(name: str | Path) -> tuple[str, str]:
    """The model's default prompts for queries and for passages."""
    if settings := stored_settings(name):
        return settings.query_prompt, settings.passage_prompt
    prompts = default_prompts(name)
    return prompts.query, prompts.passage


def with_defaults(given: GivenPrompts, defaults: tuple[str, str]) -> tuple[str, str]:
    query, passage = given
    return defaults[0] if query is None else query, defaults[1] if passage is None else passage


def encoder_and_tokenizer(name: str, flag: str) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    from transformers import AutoModel

    tokenizer = load_tokenizer(name, flag)
    if tokenizer.pad_token_id is None:
        raise UserError(f"{flag}: {name} has no padding token. Choose an encoder, such as a BERT.")
    encoder = load_weights(AutoModel, name, flag)
    if isinstance(getattr(getattr(encoder, "pooler", None), "dense", None), nn.Linear):
        encoder.register_module("pooler", None)  # it would never reach the loss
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


def export_retriever(folder: Path, retriever: Retriever, score: Score, base_model: str) -> None:
    """Write a trained retriever.

    `score` is the training script's. A few of its values are stored, so that an index can tell
    whether the script was edited.
    """
    _save_encoder(folder, retriever)
    heads = {name: weight.cpu() for name, weight in retriever.heads.state_dict().items()}
    save_file(heads, folder / HEADS_FILE)
    settings = retriever.settings.stored()
    facts = {name: str(value) for name, value in settings.items()}
    tags = ["feature-extraction", "text-retrieval"]
    write_card(folder, "A COIL retriever", facts, _USAGE, tags, base_model=base_model)
    probe_scores = _probe(retriever, score).tolist()
    write_manifest(folder, "coil", settings=settings, probe_scores=probe_scores)


def export_untrained(folder: Path, retriever: UntrainedRetriever) -> None:
    """Write a sentence encoder as an index keeps it, with the prompts that the index uses."""
    _save_encoder(folder, retriever)
    settings = replace(retriever.settings, lower_case=False).stored()  # its own files have that
    probe_scores = _probe(retriever, coil_score).tolist()
    write_manifest(folder, "encoder", settings=settings, probe_scores=probe_scores)


def _save_encoder(folder: Path, retriever: Retriever) -> None:
    if retriever.sentence_modules:
        retriever.sentence_modules.save_with(folder, retriever.encoder, retriever.tokenizer)
        return
    with quietly():
        retriever.encoder.save_pretrained(folder)
    retriever.tokenizer.save_pretrained(folder)


def _assemble(
    name: str,
    flag: str,
    given: GivenPrompts,
    encoder: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
) -> Retriever:
    """Without a `flag`, errors stay as they are, since wording them imports transformers."""
    manifest = read_manifest(Path(name))
    defaults = search_prompts(name)
    prompts = with_defaults(given, defaults)
    retriever: Retriever
    with loading(name, flag) if flag else nullcontext():
        if not is_trained(name):
            modules = SentenceModules.load(name)
            modules = modules or SentenceModules(max_seq_length=_PLAIN_ENCODER_LENGTH)
            retriever = UntrainedRetriever(encoder, tokenizer, modules, *prompts)
        elif prompts == defaults:
            settings = Settings(**manifest["settings"])
            modules = SentenceModules.load(name) if settings.pooling == "modules" else None
            retriever = Retriever(encoder, tokenizer, settings, modules)
            load_heads(retriever, name, flag)
        else:
            raise UserError(
                f"{flag}: {name} keeps the prompts that it was trained with. Leave out "
                "--query_prompt and --passage_prompt."
            )
    if "probe_scores" in manifest and prompts == defaults:
        _check_scores(retriever, torch.tensor(manifest["probe_scores"]), f"{flag}: {name}")
    return retriever.eval()


def _check_scores(retriever: Retriever, expected: Tensor, place: str) -> None:
    error = (_probe(retriever, coil_score) - expected).abs().max()
    if not error <= _PROBE_TOLERANCE * expected.abs().max():
        raise UserError(
            f"{place} does not give the scores that it gave in training: it was trained with an "
            "edited score or forward, or its files have changed. An index computes only COIL's "
            "score, so rank with your script's `score`, or train with the unedited one."
        )


@torch.no_grad()
def _probe(retriever: Retriever, score: Score) -> Tensor:
    """The scores of a few fixed texts against each other, in full precision."""
    preprocess = retriever.preprocess
    # Runs of plain ids as well, for a vocabulary that has none of the texts' words.
    special = set(retriever.tokenizer.all_special_ids)
    plain = [i for i in range(min(len(retriever.tokenizer), 400)) if i not in special][-6:]
    ids = [preprocess.queries.cut(words) for words in (plain, plain[:3] * 2, plain[2:])]
    ids += preprocess.queries(PROBE_TEXTS)
    texts = [preprocess.queries.text(sequence) for sequence in ids]
    inputs = preprocess(ids, ids, BM25Inputs(texts, preprocess.word_pieces.statistics(texts)))
    device = retriever.encoder.device
    with evaluation_mode(retriever), full_precision(device):
        # The class's forward, because Accelerate wraps the instance's in mixed precision.
        outputs = type(retriever).forward(retriever, inputs.to(device))
        return score(*inputs.split(*outputs)).cpu()
