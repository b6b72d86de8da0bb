"""Turn texts or images into vectors with a trained encoder.

    python scripts/embed.py --model runs/a/model --input sentences.txt --output vectors.npy
    python scripts/embed.py --model runs/b/best --input photos/ --output vectors.npy

The output has exactly one row for each line, table row or image, in input order. Their names are
in vectors.names.txt beside it. An unusable input is named in a warning, and its row is NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.console.errors import UserError
from byolkit.options import OptionGroup, check_files, option, parse_options


@dataclass
class Options(OptionGroup):
    """Embedding."""

    model: str = option(
        ..., "model/, best/, a checkpoint, or a Hub text encoder.", alias="model_name_or_path"
    )
    input: str = option(..., "A file, folder or glob of texts or of images.")
    output: str = option(..., "The .npy file to write.")
    text_column: str | None = option(None, "In a table: by name or number. Default: text.")
    prompt: str = option("", "Put before each text, as 'query: '. Default: the model's own.")
    batch_size: int = option(64, "Inputs in one forward.", at_least=1)
    normalize: bool = option(False, "Scale each vector to length 1.")
    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)

    def check(self) -> None:
        check_files(self, "input")
        if Path(self.output).suffix.lower() != ".npy":
            raise UserError(f"--output: {self.output} must end in .npy.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit import pt
from byolkit.files.stamps import read_stamp
from byolkit.files.vectors import write_vectors


def embed(options: Options, device: torch.device) -> None:
    encoder: Callable[[list[Any]], torch.Tensor]
    if read_stamp(Path(options.model)).get("kind") == "image":
        from byolkit import vision

        encoder = vision.load_image_embedder(options.model, device)
        inputs = vision.images_to_embed(options.input, options.model)
    else:
        from byolkit import text

        prompt = options.prompt if "prompt" in options.settled else None
        encoder = text.load_text_embedder(options.model, device, prompt)
        inputs = text.texts_to_embed(options.input, options.text_column)

    def vectors_of(batch: list[Any]) -> torch.Tensor:
        vectors = encoder(batch)
        return (torch.nn.functional.normalize(vectors) if options.normalize else vectors).cpu()

    write_vectors(Path(options.output), inputs, vectors_of, options.batch_size)


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        embed(OPTIONS, accelerator.device)
