"""Texts and images behind one interface. Each loads its own libraries only when it is chosen."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from tqdm import tqdm

from byolkit.core.console import warn
from byolkit.core.data.cache import cache_folder, digest
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_manifest
from byolkit.core.options.fields import fill
from byolkit.embedding.cache import VectorCache
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.options import EmbeddingOptions, InputOptions
from byolkit.embedding.sheets import labelled_paths, labelled_texts
from byolkit.encoders.quantization import for_inference
from byolkit.formats.classifiers import encoder_of_format_1
from byolkit.formats.models import BASE_MODEL_FOLDER, best_model, model_folder
from byolkit.hub.files import is_static, model_json
from byolkit.neighbors.search import Floats, unit
from byolkit.readers.inputs import Input, read_texts
from byolkit.tokens.languages import check_reads


class Embedder:
    """An input's content is a text, or an image's path."""

    name: str  # the model's folder, or its name on the Hub
    encoder: Any
    network: nn.Module
    embed: Callable[[list[Any]], Tensor]  # of texts or pixels, as the model's own library does
    size: int
    fingerprint: str  # equal for two that give the same vectors
    old_fingerprint = ""  # what a classifier of format 1 holds
    column, batch_size, reads_whole, cut_texts = "text", 64, False, 0
    has_classifier = False  # a stored one, which fixes its settings
    cache = VectorCache(None)
    inputs = staticmethod(read_texts)
    labelled = staticmethod(labelled_texts)

    def key(self, item: Input) -> bytes:
        """Equal for equal contents."""
        return hashlib.sha256((item.content or "").encode(errors="replace")).digest()

    def batches(self, inputs: Iterable[Input]) -> Iterator[tuple[list[Input], Floats]]:
        """All inputs in order, with their vectors. An unusable one is named, and has NaN."""
        source = iter(inputs)
        opening = list(source if isinstance(inputs, list) else islice(source, 5000))
        self._check([item.content for item in opening if item.content])
        bar = tqdm(chain(opening, source), unit=" rows", file=sys.stdout, disable=None, leave=False)
        source = iter(bar)
        while batch := list(islice(source, self.batch_size)):
            keys = [self.key(item) for item in batch]
            found = self.cache.get(keys)
            new = {k: self._prepared(i) for k, i in zip(keys, batch, strict=True) if k not in found}
            if usable := {key: own.content for key, own in new.items() if own.content is not None}:
                vectors = self._vectors(list(usable.values())).cpu().numpy()
                pairs = zip(usable, vectors, strict=True)
                fresh = {key: vector for key, vector in pairs if 0 < abs(vector).sum() < np.inf}
                self.cache.put(fresh)
                found |= fresh
            for key, item in zip(keys, batch, strict=True):
                if key not in found:
                    fault = "the model makes nothing of it" if key in usable else new[key].fault
                    warn(f"{item.name}: {fault}, so it has no vector.")
            nothing = np.full(self.size, np.nan, np.float32)
            yield batch, np.stack([found.get(key, nothing) for key in keys])

    def encode(self, inputs: Sequence[Input]) -> tuple[list[Input], Floats]:
        """The usable inputs, and their unit vectors."""
        items: list[Input] = []
        kept = np.empty((len(inputs), self.size), np.float32)  # blocks would take twice the memory
        for batch, vectors in self.batches(list(inputs)):
            usable = np.flatnonzero(~np.isnan(vectors[:, 0]))
            kept[len(items) : len(items) + len(usable)] = unit(vectors[usable])
            items += [batch[row] for row in usable]
        return items, kept[: len(items)]

    def unrelated_vectors(self) -> Floats:
        """The unit vectors of inputs that are unlikely to be of any user's class."""
        texts = Path(__file__).with_name("everyday.txt").read_text().splitlines()
        return unit(self.embed(texts).cpu().numpy())

    def _check(self, contents: list[str]) -> None:
        """Refuse what the model cannot read."""

    def _prepared(self, item: Input) -> Input:
        return item

    def _vectors(self, contents: list[Any]) -> Tensor:
        return self.embed(contents)


class TextEmbedder(Embedder):
    def __init__(self, name: str, device: torch.device, prompt: str | None) -> None:
        from byolkit.text.encoder import load_for_embedding

        self.name, self.encoder = name, load_for_embedding(name, device, prompt)
        self.network, self.embed = self.encoder.encoder, self.encoder.embed
        self.size, self.fingerprint = self.embed(["a"]).shape[1], self.encoder.fingerprint()
        self.old_fingerprint = self.encoder.weights_fingerprint

    def _check(self, contents: list[str]) -> None:
        if self.fingerprint != self.old_fingerprint:  # an old classifier answers as it did
            check_reads(self.encoder.tokenizer.backend_tokenizer, contents, self.name, "--model")

    def _vectors(self, contents: list[str]) -> Tensor:
        """A whole text's is the mean of its windows' unit vectors, weighted by their tokens."""
        own, room = self.encoder, self.encoder.tokenize.room
        if not self.reads_whole:
            heads = [text[: 50 * room] for text in contents]
            self.cut_texts += sum(len(ids) > room for ids in own.tokenize.words(heads))
            return self.embed(contents)
        windows = [
            (row, ids[start : start + room])
            for row, ids in enumerate(own.tokenize.words(contents))
            for start in range(0, len(ids), room)
        ]
        sums = torch.zeros(len(contents), self.size)
        for start in range(0, len(windows), self.batch_size):
            rows, pieces = zip(*windows[start : start + self.batch_size], strict=True)
            vectors = own.embed_ids(list(map(own.tokenize.cut, pieces))).cpu()
            lengths = torch.tensor([len(piece) for piece in pieces])
            sums.index_add_(0, torch.tensor(rows), lengths[:, None] * normalize(vectors))
        return normalize(sums)


class StaticEmbedder(Embedder):
    def __init__(self, name: str, prompt: str | None) -> None:
        from byolkit.encoders.static import StaticEncoder

        if prompt:
            raise UserError(f"--prompt: {name} is a static model, which takes none. Leave it out.")
        self.name, self.batch_size = name, 4096
        self.network = self.encoder = StaticEncoder(name)
        self.embed, self.fingerprint = self.encoder.embed, self.encoder.fingerprint
        self.size = self.encoder.table.embedding_dim

    def _check(self, contents: list[str]) -> None:
        check_reads(self.encoder.tokenizer, contents, self.name, "--model")


class ImageEmbedder(Embedder):
    column = "path"
    labelled = staticmethod(labelled_paths)

    def __init__(self, name: str, device: torch.device, **changes: Any) -> None:
        from byolkit.vision.embedding import ImageEncoder

        self.name = name
        self.network = self.encoder = ImageEncoder(name, **changes)
        self.fingerprint = digest(self.encoder.weights_fingerprint, self.encoder.settings)
        self.old_fingerprint, self.size = self.fingerprint, self.encoder.size
        self.embed = self.encoder.to(device).embed

    @staticmethod
    def inputs(
        pattern: str, flag: str, text_column: str | None = None, id_column: str | None = None
    ) -> Iterator[Input]:
        from byolkit.vision.sources import image_files

        return (Input(path, path, id=path) for path in map(str, image_files(pattern, flag)))

    def key(self, item: Input) -> bytes:
        with suppress(OSError), open(item.content, "rb") as file:  # decoding names the fault
            return hashlib.file_digest(file, "sha256").digest()
        return b""

    def unrelated_vectors(self) -> Floats:
        """Noise, from coarse to fine."""
        seed, side = torch.Generator().manual_seed(0), self.encoder.settings["image_size"]
        noise = [torch.rand(4, 3, n, n, generator=seed) for n in (3, 6, 12, 24)]
        pictures = torch.cat([interpolate(some, side) for some in noise])
        return unit(self.embed(list(pictures)).cpu().numpy())

    def small(self, path: str) -> Any:
        """A usable image for Pillow, quickly: perhaps not much over a thumbnail's size."""
        from byolkit.vision.decoding import decode

        return decode(Path(path), 96, self.encoder.settings["pixel_range"])[0]

    def _check(self, contents: list[str]) -> None:
        from byolkit.vision.decoding import check_contrast

        if not (self.encoder.settings["pixel_range"] or self.has_classifier):
            check_contrast(list(map(Path, contents[:: len(contents) // 32 + 1])))

    def _prepared(self, item: Input) -> Input:
        from byolkit.vision.embedding import image_inputs

        return next(image_inputs([Path(item.content)], self.encoder.settings))


def load_embedder(options: EmbeddingOptions, device: torch.device, job: str) -> Embedder:
    """For the `job` "embed", "classify" or "export"; a model of another kind is told its own."""
    name, config = model_folder(options.model, "--model", job), {}
    with suppress(ValueError):  # no name of a folder or of a Hub model
        config = model_json(name, "config.json")
    sees = config.keys() & {"architecture", "num_channels", "image_size", "vision_config"}
    if sees or read_manifest(Path(name)).get("kind") == "image":
        fit = {"image_size": options.image_size, "image_fit": options.image_fit}
        embedder: Embedder = ImageEmbedder(name, device, pixel_range=options.pixel_range, **fit)
    elif is_static(name):
        return StaticEmbedder(name, options.prompt)
    else:
        embedder = TextEmbedder(name, device, options.prompt)
    if job != "export":
        for_inference(embedder.network, int8=options.int8)
    return embedder


def load_models(
    options: EmbeddingOptions, device: torch.device, job: str, stored: str | None
) -> tuple[Embedder, Classifier | None]:
    """The embedder for labels and groups, and any stored classifier, which must belong to it."""
    classifier = Classifier.load(Path(stored)) if stored else None
    is_old = classifier is not None and classifier.version == 1
    if is_old:
        model, fit = encoder_of_format_1(options.model)
        options = fill(replace(options, model=model), image_fit=fit)
    embedder = load_embedder(options, device, job)
    embedder.reads_whole, embedder.has_classifier = not is_old, classifier is not None
    if isinstance(options, InputOptions) and not isinstance(embedder, StaticEmbedder):
        entry = cache_folder(
            options.cache_dir, "vectors", embedder.fingerprint, options.int8, is_old
        )
        embedder.cache = VectorCache(entry.with_suffix(".sqlite"))
        embedder.batch_size = options.batch_size
    if is_old:
        embedder.fingerprint = embedder.old_fingerprint
    if classifier is not None and classifier.encoder != embedder.fingerprint:
        if (run := Path(options.model)) / BASE_MODEL_FOLDER == Path(
            embedder.name
        ):  # it came before that
            return load_models(replace(options, model=str(best_model(run)[0])), device, job, stored)
        raise UserError(
            f"--classifier: {stored} was fitted on another model's vectors, or with another "
            "--prompt or image setting. Give those, or fit it again with --labels_file."
        )
    return embedder, classifier


def load_labelled(options: InputOptions, embedder: Embedder) -> tuple[list[Input], Floats]:
    """The usable rows of any `--labels_file` that are filled in, and their unit vectors."""
    if not options.labels_file:
        return embedder.encode([])
    rows = embedder.labelled(
        options.labels_file,
        text_column=options.text_column,
        label_column=options.label_column,
        id_column=options.id_column,
        exact=options.exact_labels,
    )
    return embedder.encode(rows)
