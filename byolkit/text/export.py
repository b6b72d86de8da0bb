"""A text model's folder, which transformers and sentence-transformers load without byolkit."""

from pathlib import Path

import torch
from torch import Tensor

from byolkit.core.errors import UserError
from byolkit.core.runs import Run
from byolkit.encoders.packed import PackedTexts, encode
from byolkit.formats.manifests import write_manifest
from byolkit.formats.trained_rows import write_trained_rows
from byolkit.hub.cards import write_card
from byolkit.text.encoder import TextEncoder, load_encoder

_USAGE = """
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("path/to/this/folder").encode(["A sentence to embed."])
"""
_MASKED_LM_USAGE = """
from transformers import AutoModelForMaskedLM

masked_lm = AutoModelForMaskedLM.from_pretrained("path/to/this/folder")
"""
_EXPORT_TOLERANCE = 1e-4  # of the embeddings' norm; rounding in fp32 is a hundred times less


def export_encoder(
    folder: Path,
    encoder: TextEncoder,
    run: Run,
    *,
    method: str,
    data: str,
) -> None:
    """Write the encoder into `folder`, with a card that has the run's step and scores.

    `method` and `data` are for the card, as in "masked LM" and "1,000 texts".
    """
    modules = encoder.modules
    origin = encoder.origin
    modules.save_with(folder, encoder.model, encoder.tokenizer)
    write_trained_rows(folder, encoder.trained_rows if run.step else origin.trained_rows)

    results, scores = run.report()
    base_model = None if origin.is_random else encoder.name
    facts = {
        "Started from": base_model or "random weights",
        "Pooling": ", ".join([*modules.modes, *modules.layer_kinds]),
        "Tokens per text": modules.max_seq_length,
        "Prompt": modules.prompt,
        "Trained on": data,
        **results,
    }
    tags = ["sentence-similarity", "sentence-transformers"]
    usage = _USAGE
    if encoder.has_mlm_head:
        tags.append("fill-mask")
        usage += _MASKED_LM_USAGE
    write_card(
        folder,
        f"A text encoder trained with {method}",
        facts,
        usage,
        tags,
        library="sentence-transformers",
        base_model=base_model,
        scores=scores,
    )

    history = {"came_adapted": True} if origin.trained_folder and run.step == 0 else {}
    write_manifest(
        folder, "text", pooling=encoder.pooling, max_seq_length=modules.max_seq_length, **history
    )


@torch.no_grad()
def check_export(folder: Path, texts: PackedTexts, embeddings: Tensor) -> None:
    """Refuse an exported encoder that does not give these texts the trained network's embeddings.

    Both are computed in fp32 and without dropout, and have the shape (texts, size).
    """
    exported = load_encoder(str(folder), "the exported model").to(embeddings.device)
    exported.model.eval()
    found = exported.pooler(encode(exported.encoder, texts), texts)
    tolerance = _EXPORT_TOLERANCE * embeddings.norm()
    if found.shape != embeddings.shape or (found - embeddings).norm() > tolerance:
        raise UserError(
            "model/ would give other vectors than the network that was trained, so something in "
            "its forward is not exported. Merge that into the encoder when it is exported, as "
            "docs/editing.md shows for LoRA, and run the command again: the checkpoint is kept."
        )
