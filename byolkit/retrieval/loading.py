"""A retriever to search with: a trained one, or any sentence encoder."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from byolkit.base.errors import UserError
from byolkit.encoders.plain_bert import PlainBert, PlainTokenizer
from byolkit.encoders.pretrained import load_tokenizer, load_weights, loading
from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.formats.index import HEADS_FILE
from byolkit.formats.model_files import model_json
from byolkit.formats.models import model_folder
from byolkit.formats.stamps import read_stamp
from byolkit.retrieval.export import check_score
from byolkit.retrieval.model import Retriever, Settings, UntrainedRetriever

Prompts = Sequence[str | None]  # for queries and passages; None is the model's own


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
    stamp = read_stamp(Path(name))
    own = own_prompts(name, stamp.get("settings", {}))
    chosen = tuple(usual if p is None else p for p, usual in zip(prompts, own, strict=True))
    if stamp.get("kind") != "coil":
        with loading(name, flag) if flag else nullcontext():
            modules = SentenceModules.load(name) or SentenceModules(max_seq_length=512)
            retriever: Retriever = UntrainedRetriever(encoder, tokenizer, modules, chosen)
    elif chosen != own:
        raise UserError(f"{flag}: {name} keeps the prompts that it was trained with. Give none.")
    else:
        retriever = Retriever(encoder, tokenizer, Settings(**stamp["settings"]))
        load_heads(retriever, name, flag)
    if "probe_scores" in stamp and chosen == own:
        check_score(retriever, stamp["probe_scores"], f"{flag}: {name}")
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
    try:
        weights = load_file(Path(name) / HEADS_FILE)
    except (OSError, SafetensorError):
        raise UserError(
            f"{flag}: {Path(name) / HEADS_FILE} is missing or damaged, and without its heads the "
            "retriever would score at random. Copy the whole folder again."
        ) from None
    try:
        retriever.heads.load_state_dict(weights)
    except RuntimeError:
        stored = read_stamp(Path(name))["settings"]
        shape = ("token_dim", "cls_dim", "token_layer_norm", "cls_layer_norm")
        flags = " ".join(f"--{key} {str(stored[key]).lower()}" for key in shape)
        raise UserError(
            f"{flag}: the heads of {name} do not fit these options. It has {flags}."
        ) from None
