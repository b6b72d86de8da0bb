"""Texts and pictures behind one interface. Each loads its own libraries only when it is chosen."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from byolkit.base.console import warn
from byolkit.base.paths import find_data_files
from byolkit.data.cache import digest
from byolkit.encoders.inference import for_inference
from byolkit.encoders.pretrained import model_json, weights_digest
from byolkit.formats.models import model_folder
from byolkit.formats.stamps import read_stamp
from byolkit.options import EmbeddingOptions
from byolkit.readers.columns import Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import ID, TEXT_NAMES, class_name, labelled_columns
from byolkit.readers.tables import read_rows


class Embedder:
    network: nn.Module
    embed: Callable[[list[Any]], Tensor]
    fingerprint: str  # equal for two that give the same vectors

    def inputs(
        self, pattern: str, text_column: str | None, id_column: str | None = None
    ) -> Iterator[Input]:
        raise NotImplementedError

    def labelled(
        self, name: str, text_column: str | None, label_column: str | None
    ) -> Iterator[Input]:
        raise NotImplementedError

    def vectors(
        self, inputs: Iterable[Input], batch_size: int
    ) -> Iterator[tuple[Input, NDArray[np.float32] | None]]:
        """Each input with its vector, or with None and a warning."""
        source = iter(tqdm(inputs, unit=" inputs", file=sys.stdout, disable=None, leave=False))
        while batch := list(itertools.islice(source, batch_size)):
            usable = [item.content for item in batch if item.content is not None]
            vectors = iter(self.embed(usable).cpu().numpy() if usable else ())
            for item in batch:
                if item.content is None:
                    warn(f"{item.name}: {item.fault}, so it has no vector and no label.")
                yield item, None if item.content is None else next(vectors)


class TextEmbedder(Embedder):
    def __init__(self, name: str, options: EmbeddingOptions, device: torch.device) -> None:
        from byolkit.text.encoder import load_for_embedding

        prompt = options.prompt if "prompt" in options.settled else None
        self.encoder = load_for_embedding(name, device, prompt)
        self.network, self.embed, own = (
            self.encoder.encoder,
            self.encoder.embed,
            self.encoder.modules,
        )
        weights = (w for part, w in self.network.named_parameters() if "pooler" not in part)
        self.fingerprint = digest(weights_digest(nn.ParameterList(weights)), own.modes, own.prompt)

    def inputs(
        self, pattern: str, text_column: str | None, id_column: str | None = None
    ) -> Iterator[Input]:
        """An input's id is its table's, or else its row's number."""
        text = Column(TEXT_NAMES, "--text_column", text_column)
        ids = Column(ID.usual, "--id_column", id_column, kind="any", required=False)
        rows = read_rows(find_data_files(pattern, "--input"), [text, ids])
        for number, (place, (content, own)) in enumerate(rows, 1):
            yield Input(place, content or None, "blank", str(number if own is None else own))

    def labelled(
        self, name: str, text_column: str | None, label_column: str | None
    ) -> Iterator[Input]:
        files, columns = (
            find_data_files(name, "--labels_file"),
            labelled_columns(text_column, label_column),
        )
        for place, (text, label) in read_rows(files, columns, by_position=True):
            yield Input(place, text or None, "blank", label=class_name(label))


class PictureEmbedder(Embedder):
    def __init__(self, name: str, options: EmbeddingOptions, device: torch.device) -> None:
        from byolkit.vision.embedding import PictureEncoder

        named = options.settled & {"image_size", "image_fit", "pixel_range"}
        self.network = self.encoder = PictureEncoder(
            name, **{n: getattr(options, n) for n in named}
        )
        self.fingerprint = digest(weights_digest(self.encoder), self.encoder.settings)
        self.embed = self.encoder.to(device).embed

    def inputs(
        self, pattern: str, text_column: str | None, id_column: str | None = None
    ) -> Iterator[Input]:
        """An input's id is its path."""
        from byolkit.vision.embedding import picture_inputs
        from byolkit.vision.sources import picture_files

        return picture_inputs(picture_files(pattern, "--input"), self.encoder.settings)

    def labelled(
        self, name: str, text_column: str | None, label_column: str | None
    ) -> Iterator[Input]:
        from byolkit.vision.embedding import picture_inputs
        from byolkit.vision.labelled import labelled_pictures

        rows = [row for row in labelled_pictures(name, label_column) if row[1]]
        inputs = picture_inputs((Path(path) for path, _ in rows), self.encoder.settings)
        return (i._replace(label=class_name(own)) for i, (_, own) in zip(inputs, rows, strict=True))


def load_embedder(options: EmbeddingOptions, device: torch.device, job: str) -> Embedder:
    """For the `job` "embed", "classify" or "export"; a model of another kind is told its own."""
    name, config = model_folder(options.model, "--model", job), {}
    with suppress(ValueError):  # no name of a folder or of a Hub model
        config = model_json(name, "config.json")
    sees = config.keys() & {"architecture", "num_channels", "image_size", "vision_config"}
    is_for_pictures = sees or read_stamp(Path(name)).get("kind") == "image"
    embedder = (PictureEmbedder if is_for_pictures else TextEmbedder)(name, options, device)
    if job != "export":
        for_inference(embedder.network, int8=options.int8)
    return embedder
