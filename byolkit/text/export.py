"""A text model's folder, which transformers and sentence-transformers load without byolkit."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from byolkit.cards import write_card
from byolkit.runs import Run
from byolkit.stamps import write_stamp
from byolkit.text.encoder import TextEncoder, describe_losses
from byolkit.text.sentence_modules import SentenceModules

_USAGE = """
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("path/to/this/folder").encode(["A sentence to embed."])
"""
_MASKED_LM_USAGE = """
from transformers import AutoModelForMaskedLM

masked_lm = AutoModelForMaskedLM.from_pretrained("path/to/this/folder")
"""


def export_encoder(folder: Path, encoder: TextEncoder, run: Run) -> None:
    """With a card that has the run's data, step and scores."""
    options: Any = run.options
    data = options.train_file or options.dataset_name or "the Python language reference"
    facts = {"Trained on": data, "Scored on": options.labels_file, **run.report()}
    _export(folder, encoder.model, encoder.tokenizer, encoder.modules, options, facts)


def export_text_model(folder: Path, masked_lm: Any, tokenizer: Any, options: Any) -> None:
    """`options` gives `pooling`, `max_seq_length`, and the model that training started from."""
    modes = ("cls" if options.pooling == "first" else "mean",)
    modules = SentenceModules(modes, max_seq_length=options.max_seq_length)
    _export(folder, masked_lm, tokenizer, modules, options, {})


def _export(
    folder: Path,
    model: Any,
    tokenizer: Any,
    modules: SentenceModules,
    options: Any,
    results: Mapping[str, object],
) -> None:
    model.save_pretrained(folder)
    modules.save(folder, model.config.hidden_size)
    tokenizer = copy.deepcopy(tokenizer)  # whoever loads it must cut where training did
    tokenizer.model_max_length, tokenizer.truncation_side = modules.max_seq_length, "right"
    tokenizer.init_kwargs.pop("max_length", None)
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.enable_truncation(modules.max_seq_length)
    tokenizer.save_pretrained(folder)

    facts = {
        "Started from": "random weights" if options.config_name else options.model_name_or_path,
        "Pooling": ", ".join([*modules.modes, *modules.layer_kinds]),
        "Tokens per text": modules.max_seq_length,
        "Prompt": modules.prompt,
        **results,
    }
    has_head = model is not model.base_model
    tags = ["fill-mask"] * has_head + ["sentence-transformers", "sentence-similarity"]
    title = f"A text encoder trained with {describe_losses(options)}"
    write_card(folder, title, facts, _USAGE + _MASKED_LM_USAGE * has_head, tags)
    write_stamp(folder, "text", pooling=options.pooling, max_seq_length=modules.max_seq_length)
