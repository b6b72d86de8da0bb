"""A text model's folder, which transformers and sentence-transformers load without byolkit."""

from pathlib import Path

from byolkit.core.manifests import write_manifest
from byolkit.core.runs import Run
from byolkit.hub.cards import write_card
from byolkit.text.encoder import TextEncoder

_USAGE = """
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("path/to/this/folder").encode(["A sentence to embed."])
"""
_MASKED_LM_USAGE = """
from transformers import AutoModelForMaskedLM

masked_lm = AutoModelForMaskedLM.from_pretrained("path/to/this/folder")
"""


def export_encoder(folder: Path, encoder: TextEncoder, run: Run, *, method: str, data: str) -> None:
    """With a card that has the run's step and scores."""
    modules, (results, scores) = encoder.modules, run.report()
    start = None if encoder.is_random else encoder.name
    modules.save_with(folder, encoder.model, encoder.tokenizer)
    facts = {
        "Started from": start or "random weights",
        "Pooling": ", ".join([*modules.modes, *modules.layer_kinds]),
        "Tokens per text": modules.max_seq_length,
        "Prompt": modules.prompt,
        "Trained on": data,
        **results,
    }
    tags = ["sentence-similarity", "sentence-transformers"] + ["fill-mask"] * encoder.has_mlm_head
    title = f"A text encoder trained with {method}"
    usage, library = _USAGE + _MASKED_LM_USAGE * encoder.has_mlm_head, "sentence-transformers"
    write_card(folder, title, facts, usage, tags, library=library, start=start, scores=scores)
    pooling = encoder.settings["pooling"]
    history = {"came_adapted": True} if encoder.adapted_in and run.step == 0 else {}
    write_manifest(
        folder, "text", pooling=pooling, max_seq_length=modules.max_seq_length, **history
    )
