"""Turn texts or images into vectors.

    python scripts/embed.py --model runs/a --input sentences.txt --output vectors.npy
    python scripts/embed.py --model facebook/dinov2-small --input photos/ --output vectors.npy

The output has exactly one row for each line, table row or image, in input order. Their names are
in vectors.names.txt beside it. An unusable input is named in a warning, and its row is NaN.
"""

from dataclasses import dataclass
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.embedding.options import EmbeddingOptions


@dataclass(frozen=True)
class Options(EmbeddingOptions):
    """Embedding."""

    input: str = option(..., "A file, folder or glob of texts or of images.")
    output: str = option(..., "The .npy file to write.")
    text_column: str | None = option(None, "By name or number. Default: the one that can be it.")
    batch_size: int = option(64, "The most inputs in one forward.", at_least=1)
    normalize: bool = option(False, "Scale each vector to length 1.")

    def check(self) -> None:
        super().check()
        check_files(self, "input")
        if Path(self.output).suffix.lower() != ".npy":
            raise UserError(f"--output: {self.output} must end in .npy.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit.core import pt
from byolkit.embedding.embedders import load_embedder
from byolkit.embedding.vectors import write_vectors
from byolkit.neighbors.search import unit


def embed(options: Options, device: torch.device) -> None:
    embedder = load_embedder(options, device, "embed")
    embedder.batch_size = options.batch_size
    batches = embedder.batches(embedder.inputs(options.input, "--input", options.text_column))
    if options.normalize:
        batches = ((items, unit(vectors)) for items, vectors in batches)
    write_vectors(Path(options.output), batches)
    if embedder.cut_texts:
        warn(
            f"{embedder.cut_texts:,} of the texts are longer than the model reads, and were cut as "
            "sentence-transformers cuts them. classify.py and explore.py read whole texts."
        )


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        embed(OPTIONS, accelerator.device)
