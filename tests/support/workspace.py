"""Every script's toy model and data, under relative paths in the current folder."""

from pathlib import Path

from support.images import save_shapes
from support.labelled import save_labelled
from support.models import save_tiny_model, sentences
from support.retrieval import save_beir
from support.scripts import toy_jobs


def save_toy_data():
    save_tiny_model("start", "bert")
    Path("corpus.txt").write_text("\n".join(sentences(42)) + "\n")
    save_shapes("pictures", 18)
    save_beir("beir")
    save_labelled(".")


def jobs_here():
    return toy_jobs("start", "corpus.txt", "pictures", "beir", ".")
