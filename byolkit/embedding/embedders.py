"""Texts and images behind one interface. Each loads its own libraries only when it is chosen."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from accelerate.state import AcceleratorState, is_initialized
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from tqdm import tqdm

from byolkit.core.console import warn
from byolkit.core.data.cache import cache_folder
from byolkit.core.errors import UserError
from byolkit.core.options.fields import fill
from byolkit.core.outcome import BASE_MODEL_FOLDER
from byolkit.embedding.cache import VectorCache
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.options import EmbeddingOptions, InputOptions
from byolkit.embedding.skipped import describe_skipped
from byolkit.encoders.lengths import CHUNK_CHARACTERS, CHUNK_TOKENS, in_chunks, whole_token_ids
from byolkit.encoders.prompts import default_prompts, stored_prompts
from byolkit.encoders.quantization import ROUNDING_VERSION, for_inference
from byolkit.encoders.readability import token_votes
from byolkit.formats.classifiers import encoder_of_format_1
from byolkit.formats.manifests import read_manifest
from byolkit.formats.models import best_model, model_folder
from byolkit.hub.files import is_static, model_json
from byolkit.neighbors.search import Floats, unit
from byolkit.readers.columns import ColumnNames
from byolkit.readers.inputs import Input, read_texts
from byolkit.tokens.languages import check_reads

if TYPE_CHECKING:
    from model2vec import StaticModel
    from PIL.Image import Image

Content = TypeVar("Content", str, Tensor)  # a text, or an image's pixels (3, size, size)

_CHECKED_ROWS = 5000  # of a stream, so many are looked at before any is embedded
_IMAGES_IN_A_FORWARD = 64
_MOST_CHARACTERS_IN_A_TOKEN = 50  # on average, and far more than text needs
_IMAGE_CONFIG_KEYS = {"architecture", "num_channels", "image_size", "vision_config"}


@dataclass(frozen=True)
class Usage:
    """How an embedder computes, whatever its model."""

    batch_size: int | None = None  # the most inputs in a forward; None suits the device
    int8: bool = False
    autocast: torch.dtype | None = None  # the type of mixed precision
    whole_texts: bool = False  # read a long text window by window, and not just its first window
    has_cache: bool = False
    cache_dir: str | None = None  # None is the user's usual one
    classifier_format: int | None = None  # of the stored classifier that it serves, if any


class Embedder(ABC, Generic[Content]):
    """Turns inputs into vectors. An input's content is a text, or an image's path."""

    column = "text"  # what an input's content is called in a table
    inputs = staticmethod(read_texts)

    def __init__(
        self, name: str, network: nn.Module, size: int, fingerprint: str, usage: Usage
    ) -> None:
        self.name = name  # the model's folder, or its name on the Hub
        self.network = network
        self.size = size
        self.fingerprint = fingerprint  # equal for two models that give the same vectors
        self.usage = usage
        self._is_int8 = for_inference(network, int8=usage.int8)
        self._device = next(network.parameters()).device
        self._autocast = None if self._is_int8 else usage.autocast
        self._cache = VectorCache(self._cache_file() if usage.has_cache else None)
        self._warnings: set[str] = set()

    @abstractmethod
    def embed(self, contents: Sequence[Content]) -> Tensor:
        """Vectors of shape (inputs, size) on the CPU, as the model's own library gives them."""

    def vectors(self, contents: list[Content]) -> Tensor:
        """As `embed`, but with any `whole_texts`, and with zeros for an input without a vector."""
        return self.embed(contents)

    def key(self, item: Input) -> bytes:
        """Equal for equal contents."""
        return hashlib.sha256((item.content or "").encode(errors="replace")).digest()

    def can_read(self, items: Sequence[Input]) -> NDArray[np.bool_]:
        """False for a blank text, and for one that is mostly lost on the model, as emoji may be.

        The latter still has a vector, which says next to nothing.
        """
        return np.array([item.content is not None for item in items], bool)

    def batches(self, inputs: Iterable[Input]) -> Iterator[tuple[list[Input], Floats]]:
        """All inputs in order, with their vectors (inputs, size).

        An unusable input has a row of NaN. One warning at the end names all of those.
        """
        total = len(inputs) if isinstance(inputs, list) else None
        remaining = iter(inputs)
        first = list(islice(remaining, total or _CHECKED_ROWS))
        self._look_at([item.content for item in first if item.content])
        skipped: list[Input] = []
        with tqdm(total=total, unit=" rows", file=sys.stdout, disable=None, leave=False) as bar:
            for chunk in self._chunks(chain(first, remaining)):
                vectors, unusable = self._embed_chunk(chunk)
                skipped += unusable
                bar.update(len(chunk))
                yield chunk, vectors
        if skipped and (message := describe_skipped(skipped)) not in self._warnings:
            self._warnings.add(message)  # a script may read one file twice
            warn(message)

    def encode(
        self, inputs: Sequence[Input], dtype: DTypeLike = np.float32
    ) -> tuple[list[Input], Floats]:
        """The usable inputs, and their unit vectors (inputs, size)."""
        items: list[Input] = []
        kept = np.empty((len(inputs), self.size), dtype)  # blocks would take twice the memory
        for chunk, vectors in self.batches(list(inputs)):
            usable = np.flatnonzero(~np.isnan(vectors[:, 0]))
            kept[len(items) : len(items) + len(usable)] = unit(vectors[usable])
            items += [chunk[row] for row in usable]
        return items, kept[: len(items)]

    def unrelated_vectors(self) -> Floats:
        """The unit vectors of inputs that are unlikely to be of any user's class."""
        return unit(self.embed(self._unrelated_contents()).numpy())

    def _embed_chunk(self, chunk: list[Input]) -> tuple[Floats, list[Input]]:
        """The chunk's vectors, and its unusable inputs with their faults."""
        keys = self._cache_keys(chunk)
        found = self._cache.get(keys)
        new = {key: item for key, item in zip(keys, chunk, strict=True) if key not in found}
        loaded = dict(zip(new, self._load(list(new.values())), strict=True))
        contents = {key: item.content for key, item in loaded.items() if item.content is not None}
        if contents:
            vectors = self.vectors(list(contents.values())).numpy()
            is_usable = np.isfinite(vectors).all(1) & vectors.any(1)
            rows = zip(contents, vectors, is_usable, strict=True)
            fresh = {key: vector for key, vector, usable in rows if usable}
            self._cache.put(fresh)
            found |= fresh
        unusable = [
            item._replace(fault="no known word" if key in contents else loaded[key].fault)
            for key, item in zip(keys, chunk, strict=True)
            if key not in found
        ]
        missing = np.full(self.size, np.nan, np.float32)
        return np.stack([found.get(key, missing) for key in keys]), unusable

    def _cache_keys(self, items: list[Input]) -> list[bytes]:
        return [self.key(item) for item in items]

    def _cache_file(self) -> Path:
        """Vectors of different precisions never share a file."""
        precision = str(self._autocast) if self._autocast else False
        if self._is_int8:
            precision = f"int8, rounding {ROUNDING_VERSION}"
        is_cut = not self.usage.whole_texts
        entry = cache_folder(self.usage.cache_dir, "vectors", self.fingerprint, precision, is_cut)
        return entry.with_suffix(".sqlite")

    def _mixed_precision(self) -> AbstractContextManager[object]:
        if self._autocast is None:
            return nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    @abstractmethod
    def _look_at(self, contents: list[str]) -> None:
        """Get ready for these inputs, or refuse them if the model cannot read many of them."""

    @abstractmethod
    def _unrelated_contents(self) -> list[Content]: ...

    def _chunks(self, inputs: Iterator[Input]) -> Iterator[list[Input]]:
        return in_chunks(inputs, lambda item: len(item.content or ""), CHUNK_CHARACTERS)

    def _load(self, items: list[Input]) -> Iterable[Input]:
        """The inputs, with contents that `embed` takes."""
        return items


class TextEmbedder(Embedder[str]):
    """A transformer. With `whole_texts`, a vector is the mean of its text's windows'."""

    def __init__(self, name: str, device: torch.device, prompt: str | None, usage: Usage) -> None:
        from byolkit.text.encoder import load_for_embedding

        self.encoder = load_for_embedding(name, device, prompt)
        self.num_cut_texts = 0  # so far, without `whole_texts`
        self._is_format_1 = usage.classifier_format == 1
        size = self.encoder.embed(["a"]).shape[1]
        fingerprint = self.encoder.fingerprint()
        # Format 1 knew an encoder by its weights alone. int8 is about to replace them.
        self.weights_fingerprint = self.encoder.weights_fingerprint
        super().__init__(name, self.encoder.encoder, size, fingerprint, usage)

    @cached_property
    def token_votes(self) -> NDArray[np.int8] | None:
        """What `can_read` sums. A classifier of format 1 labels every text, as it always did."""
        return None if self._is_format_1 else token_votes(self.encoder.tokenizer.backend_tokenizer)

    def embed(self, contents: Sequence[str]) -> Tensor:
        return self._embed_sequences(self.encoder.tokenize(contents))

    def vectors(self, contents: list[str]) -> Tensor:
        if self.usage.whole_texts:
            return self._whole_vectors(contents)
        return self._cut_vectors(contents)

    def can_read(self, items: Sequence[Input]) -> NDArray[np.bool_]:
        has_text = super().can_read(items)
        if self.token_votes is None:
            return has_text
        sums = [
            self.token_votes[ids].sum()
            for texts in _texts_in_chunks(items)
            for ids in whole_token_ids(self.encoder.tokenize.words, texts)
        ]
        return has_text & (np.array(sums) >= 0)

    def _look_at(self, contents: list[str]) -> None:
        if not self._is_format_1:
            check_reads(self.encoder.tokenizer.backend_tokenizer, contents, self.name, "--model")

    def _unrelated_contents(self) -> list[str]:
        return _everyday_sentences()

    def _cut_vectors(self, texts: list[str]) -> Tensor:
        """The vectors of the texts' first windows."""
        tokenize = self.encoder.tokenize
        sequences = tokenize(texts)
        pairs = zip(texts, sequences, strict=True)
        # A full window may hold its whole text. The text's start tells, at far less cost than all.
        full = [text for text, ids in pairs if len(ids) == tokenize.max_length]
        starts = [text[: _MOST_CHARACTERS_IN_A_TOKEN * tokenize.room] for text in full]
        self.num_cut_texts += sum(len(ids) > tokenize.room for ids in tokenize.words(starts))
        has_tokens = torch.tensor([bool(tokenize.unframed(ids)) for ids in sequences])
        return self._embed_sequences(sequences) * has_tokens[:, None]

    def _whole_vectors(self, texts: list[str]) -> Tensor:
        """The mean of each text's windows' unit vectors, weighted by their tokens."""
        tokenize = self.encoder.tokenize
        windows = (
            (row, ids[start : start + tokenize.room].tolist())
            for row, ids in enumerate(whole_token_ids(tokenize.words, texts))
            for start in range(0, len(ids), tokenize.room)
        )
        sums = torch.zeros(len(texts), self.size)
        for chunk in in_chunks(windows, lambda window: len(window[1]), CHUNK_TOKENS):
            rows, words = zip(*chunk, strict=True)
            vectors = normalize(self._embed_sequences([tokenize.cut(ids) for ids in words]))
            lengths = torch.tensor([len(ids) for ids in words])
            sums.index_add_(0, torch.tensor(rows), lengths[:, None] * vectors)
        return normalize(sums)

    def _embed_sequences(self, sequences: list[list[int]]) -> Tensor:
        with self._mixed_precision():
            return self.encoder.embed_ids(sequences, self.usage.batch_size)


class StaticEmbedder(Embedder[str]):
    """A table with a row for each token. It is quicker than a cache, and always takes fp32."""

    def __init__(self, name: str, prompt: str | None, usage: Usage) -> None:
        from byolkit.encoders.static import StaticEncoder

        if prompt:
            raise UserError(f"--prompt: {name} is a static model, which takes none. Leave it out.")
        self.encoder = StaticEncoder(name)
        size = self.encoder.table.embedding_dim
        usage = replace(usage, int8=False, autocast=None, has_cache=False)
        super().__init__(name, self.encoder, size, self.encoder.fingerprint, usage)

    @cached_property
    def token_votes(self) -> NDArray[np.int8]:
        """What `can_read` sums. The unknown token counts for nothing, as in the vector."""
        votes = token_votes(self.encoder.tokenizer)
        if self.encoder.unknown_id is not None:
            votes[self.encoder.unknown_id] = 0
        return votes

    @cached_property
    def _mean_votes(self) -> "StaticModel":
        return self.encoder.averager(self.token_votes[:, None].astype(np.float32))

    def embed(self, contents: Sequence[str]) -> Tensor:
        return self.encoder.embed(contents)

    def can_read(self, items: Sequence[Input]) -> NDArray[np.bool_]:
        chunks = _texts_in_chunks(items)
        means = [mean for texts in chunks for mean in self._mean_votes.encode(texts)[:, 0]]
        return super().can_read(items) & (np.array(means) >= 0)

    def _look_at(self, contents: list[str]) -> None:
        check_reads(self.encoder.tokenizer, contents, self.name, "--model")

    def _unrelated_contents(self) -> list[str]:
        return _everyday_sentences()


class ImageEmbedder(Embedder[Tensor]):
    """An image backbone. Those of the options' image settings that are given replace its own."""

    column = "path"

    def __init__(
        self, name: str, device: torch.device, options: EmbeddingOptions, usage: Usage
    ) -> None:
        from byolkit.vision.embedding import ImageEncoder
        from byolkit.vision.reading import ImageReader

        self.encoder = ImageEncoder(
            name,
            image_size=options.image_size,
            image_fit=options.image_fit,
            pixel_range=options.pixel_range,
        )
        self._usual_reader = ImageReader(self.encoder.settings)
        self._reader = self._usual_reader  # for the latest files, which may have over 8 bits
        fingerprint = self.encoder.fingerprint
        super().__init__(name, self.encoder.to(device), self.encoder.size, fingerprint, usage)

    @staticmethod
    def inputs(
        pattern: str, flag: str, text_column: ColumnNames = None, id_column: str | None = None
    ) -> Iterator[Input]:
        from byolkit.vision.files import image_files

        return (Input(path, path, id=path) for path in map(str, image_files(pattern, flag)))

    def key(self, item: Input) -> bytes:
        return self._usual_reader.keys([item.content])[0]

    def embed(self, contents: Sequence[Tensor]) -> Tensor:
        with self._mixed_precision():
            return self.encoder.embed(contents).float().cpu()

    def small(self, path: str, side: int = 96) -> "Image":
        """A usable image for Pillow, quickly: perhaps not much over `side` pixels."""
        return self._reader.thumbnail(path, side)

    def _look_at(self, contents: list[str]) -> None:
        # A stored classifier fixes the pixel range, so the user could not follow any advice.
        may_refuse = not self.usage.classifier_format
        self._reader = self._reader.for_files(
            contents, self.encoder.settings, may_refuse=may_refuse
        )

    def _cache_keys(self, items: list[Input]) -> list[bytes]:
        return self._reader.keys([item.content for item in items])

    def _unrelated_contents(self) -> list[Tensor]:
        """Noise, from coarse to fine."""
        generator = torch.Generator().manual_seed(0)
        noise = [torch.rand(4, 3, side, side, generator=generator) for side in (3, 6, 12, 24)]
        size = self.encoder.settings.image_size
        return list(torch.cat([interpolate(images, size) for images in noise]))

    def _chunks(self, inputs: Iterator[Input]) -> Iterator[list[Input]]:
        while chunk := list(islice(inputs, self.usage.batch_size or _IMAGES_IN_A_FORWARD)):
            yield chunk

    def _load(self, items: list[Input]) -> Iterable[Input]:
        return self._reader.read([item.content for item in items])


def _texts_in_chunks(items: Sequence[Input]) -> Iterator[list[str]]:
    return in_chunks((item.content or "" for item in items), len, CHUNK_CHARACTERS)


def _everyday_sentences() -> list[str]:
    return Path(__file__).with_name("everyday.txt").read_text(encoding="utf-8").splitlines()


def load_embedder(
    options: EmbeddingOptions, device: torch.device, job: str, usage: Usage | None = None
) -> Embedder:
    """The model of `--model`, for the `job` "embed", "classify" or "export".

    It computes in the precision that `--int8` or the launcher asks for, except for an export,
    which is checked against fp32.
    """
    name = model_folder(options.model, "--model", job)
    usage = usage or Usage()
    if job != "export":
        usage = replace(usage, int8=options.int8, autocast=_launcher_precision(device))
    is_image_run = read_manifest(Path(name)).get("kind") == "image"
    if is_image_run or model_json(name, "config.json").keys() & _IMAGE_CONFIG_KEYS:
        return ImageEmbedder(name, device, options, usage)
    if is_static(name):
        return StaticEmbedder(name, options.prompt, usage)
    return TextEmbedder(name, device, options.prompt, usage)


def _launcher_precision(device: torch.device) -> torch.dtype | None:
    """What `accelerate launch --mixed_precision` asks for. A CPU has no fp16."""
    precision = AcceleratorState().mixed_precision if is_initialized() else "no"
    if precision == "fp16" and device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if precision == "bf16" else None


def load_models(
    options: EmbeddingOptions, device: torch.device, job: str, stored: str | None
) -> tuple[Embedder, Classifier | None]:
    """The embedder for labels and clusters, and any `stored` classifier, which must fit it."""
    usage = Usage(whole_texts=True)
    if isinstance(options, InputOptions):
        usage = replace(
            usage, batch_size=options.batch_size, has_cache=True, cache_dir=options.cache_dir
        )
    if not stored:
        return load_embedder(options, device, job, usage), None

    classifier = Classifier.load(Path(stored))
    usage = replace(usage, classifier_format=classifier.version)
    if classifier.version == 1:
        embedder, fingerprint = _embedder_of_format_1(options, device, job, usage)
        if fingerprint == classifier.encoder:
            return embedder, classifier
    else:
        for meant in _meanings(options, job):
            embedder = load_embedder(meant, device, job, usage)
            if embedder.fingerprint == classifier.encoder:
                return embedder, classifier
    raise UserError(
        f"--classifier: {stored} was fitted on another model's vectors, or with another "
        "--prompt or image setting. Give those, or fit it again with --labels_file."
    )


def _meanings(options: EmbeddingOptions, job: str) -> Iterator[EmbeddingOptions]:
    """What these options mean now, and then what they may have meant when a classifier was fit."""
    name = model_folder(options.model, "--model", job)
    yield replace(options, model=name)
    run = Path(options.model).expanduser()
    if Path(name) == run / BASE_MODEL_FOLDER:  # labels that came later preferred the base model
        yield replace(options, model=str(best_model(run)[0]))
    if options.prompt is None and default_prompts(name).text != stored_prompts(name).text:
        yield replace(options, model=name, prompt=stored_prompts(name).text)


def _embedder_of_format_1(
    options: EmbeddingOptions, device: torch.device, job: str, usage: Usage
) -> tuple[Embedder, str]:
    """As release 0.2 took these options, with the fingerprint that it stored. It cut long texts."""
    name, image_fit = encoder_of_format_1(options.model)
    options = fill(replace(options, model=name), image_fit=image_fit)
    if options.prompt is None:
        options = replace(options, prompt=stored_prompts(name).text)
    embedder = load_embedder(options, device, job, replace(usage, whole_texts=False))
    if isinstance(embedder, TextEmbedder):
        return embedder, embedder.weights_fingerprint
    return embedder, embedder.fingerprint
