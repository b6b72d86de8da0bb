"""A text model's folder, which transformers and sentence-transformers load without byolkit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.formats.cards import write_card
from byolkit.formats.stamps import write_stamp
from byolkit.runs import Run
from byolkit.text.encoder import MethodSettings, TextEncoder, describe_losses

_USAGE = """
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("path/to/this/folder").encode(["A sentence to embed."])
"""
_MASKED_LM_USAGE = """
from transformers import AutoModelForMaskedLM

masked_lm = AutoModelForMaskedLM.from_pretrained("path/to/this/folder")
"""


def export_encoder(folder: Path, encoder: TextEncoder, options: MethodSettings, run: Run) -> None:
    """With a card that has the run's data, step and scores."""
    named, (facts, scores) = vars(options), run.report()
    data = named["train_file"] or named["dataset_name"] or "the Python language reference"
    facts = {"Trained on": data, "Scored on": named["labels_file"], **facts}
    _export(folder, encoder.model, encoder.tokenizer, encoder.modules, options, facts, scores)


def export_text_model(
    folder: Path, masked_lm: Any, tokenizer: Any, options: MethodSettings
) -> None:
    """`options` gives `pooling`, `max_seq_length`, and the model that training started from."""
    modes = ("cls" if options.pooling == "first" else "mean",)
    modules = SentenceModules(modes, max_seq_length=options.max_seq_length)
    _export(folder, masked_lm, tokenizer, modules, options, {}, {})


def _export(
    folder: Path,
    model: Any,
    tokenizer: Any,
    modules: SentenceModules,
    options: MethodSettings,
    results: Mapping[str, object],
    scores: Mapping[str, float],
) -> None:
    modules.save_with(folder, model, tokenizer)
    start = None if options.config_name else options.model_name_or_path
    facts = {
        "Started from": start or "random weights",
        "Pooling": ", ".join([*modules.modes, *modules.layer_kinds]),
        "Tokens per text": modules.max_seq_length,
        "Prompt": modules.prompt,
        **results,
    }
    has_head = model is not model.base_model
    tags = ["sentence-similarity", "sentence-transformers"] + ["fill-mask"] * has_head
    title = f"A text encoder trained with {describe_losses(options)}"
    usage, library = _USAGE + _MASKED_LM_USAGE * has_head, "sentence-transformers"
    write_card(folder, title, facts, usage, tags, library=library, start=start, scores=scores)
    write_stamp(folder, "text", pooling=options.pooling, max_seq_length=modules.max_seq_length)
