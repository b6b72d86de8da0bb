"""Turn texts or images into vectors.

    python scripts/embed.py --model runs/a --input sentences.txt --output vectors.npy
    python scripts/embed.py --model facebook/dinov2-small --input photos/ --output vectors.npy
    accelerate launch --mixed_precision bf16 scripts/embed.py --model runs/a --input ...

The output is a float32 array of shape (inputs, size), with one row for each line, table row or
image, in input order. vectors.names.txt beside it names each row. A blank text or a broken image
has a row of NaN, and a warning counts those.
"""

from dataclasses import dataclass
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.options import UserError, check_files, check_outputs, option, parse_options
from byolkit.core.outputs import check_output
from byolkit.embedding.options import EmbeddingOptions
from byolkit.formats.outputs import VECTOR_NAMES, VECTORS
from byolkit.readers.options import TextColumnOptions


@dataclass(frozen=True)
class Options(EmbeddingOptions, TextColumnOptions):
    """Embedding."""

    input: str = option(..., "The texts or images: a file, a folder or a quoted glob.")
    output: str = option(..., "The .npy file to write.")
    batch_size: int | None = option(
        None,
        "Maximum number of inputs in one forward pass. Default: 64 images, or as many texts as "
        "suit the device.",
        at_least=1,
    )
    normalize: bool = option(False, "Scale each vector to length 1.")

    usual_options = ("model", "input", "output", "text_column", "normalize", "int8")

    @property
    def names_file(self) -> Path:
        return Path(self.output).with_suffix(".names.txt")

    def check(self) -> None:
        super().check()
        check_files(self, "input")
        if Path(self.output).suffix.lower() != ".npy":
            raise UserError(f"--output: {self.output} must end in .npy.")
        check_outputs(self, {"output": VECTORS}, inputs={"--input": self.input})
        check_output(self.names_file, VECTOR_NAMES, "--output", {"--input": self.input})


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit.core import pt
from byolkit.embedding.embedders import TextEmbedder, Usage, load_embedder
from byolkit.embedding.vectors import write_vectors
from byolkit.neighbors.search import unit


def embed(options: Options, device: torch.device) -> None:
    """Stream the inputs through the model, so that the output may be larger than memory."""
    embedder = load_embedder(options, device, "embed", Usage(batch_size=options.batch_size))
    inputs = embedder.inputs(options.input, "--input", options.text_column)
    batches = embedder.batches(inputs)
    if options.normalize:
        batches = ((items, unit(vectors)) for items, vectors in batches)
    write_vectors(Path(options.output), options.names_file, batches)
    if isinstance(embedder, TextEmbedder) and embedder.num_cut_texts:
        warn(
            f"{embedder.num_cut_texts:,} of the texts are longer than the model reads, and were "
            "cut as sentence-transformers cuts them. classify.py and explore.py read whole texts."
        )


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        embed(OPTIONS, accelerator.device)
