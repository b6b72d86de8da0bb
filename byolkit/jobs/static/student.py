"""Parts for a static student: its teacher, that teacher's vectors, and the student's folder."""

import copy
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

import pyarrow as pa
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from byolkit.core.data.cache import Batches, cache_folder, cached_table, digest
from byolkit.core.data.examples import Examples, iterate
from byolkit.core.errors import UserError
from byolkit.core.runs import Run
from byolkit.encoders.lengths import CHUNK_TOKENS, in_chunks
from byolkit.encoders.prompts import stored_prompts
from byolkit.encoders.quantization import ROUNDING_VERSION, for_inference
from byolkit.encoders.readability import token_texts
from byolkit.encoders.static import save_static
from byolkit.formats.manifests import write_manifest
from byolkit.formats.models import model_folder
from byolkit.formats.trained_rows import write_trained_rows
from byolkit.hub.cards import write_card
from byolkit.text.corpus import TextExample
from byolkit.text.encoder import TextEncoder, load_for_embedding
from byolkit.tokens.languages import check_reads

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SCHEMA = pa.schema({"words": pa.list_(pa.int32()), "target": pa.binary()})
_USAGE = """
from model2vec import StaticModel  # sentence-transformers loads it too

vectors = StaticModel.from_pretrained("path/to/this/folder").encode(["A sentence to embed."])
"""


class Example(TypedDict):
    words: list[int]  # token ids, without special tokens or a prompt
    target: bytes  # the teacher's unit vector, as float32


def load_teacher(
    name: str, prompt: str | None, texts: list[str], device: torch.device, *, is_resumed: bool
) -> TextEncoder:
    """A teacher that cannot read `texts` is refused."""
    folder = model_folder(name, "--teacher", "teach")
    if prompt is None and is_resumed:  # 0.3 stored no prompt, and took that of the teacher's files
        prompt = stored_prompts(folder).text
    teacher = load_for_embedding(folder, device, prompt, "--teacher")
    check_reads(teacher.tokenizer.backend_tokenizer, texts, name, "--teacher")
    teacher.name = name
    return teacher


def embedded_by(
    teacher: TextEncoder,
    examples: Examples[list[TextExample]],
    more_words: list[list[int]],
    *,
    accelerator: Accelerator,
    int8: bool,
    batch_size: int,
    cache_dir: str | None,
) -> Examples[list[Example]]:
    """The examples and then `more_words`, each with the teacher's vector. The result is cached."""

    def prepare(counts: dict[str, int]) -> Batches:
        # int8 replaces layers for good, and the student will be compared with the exact teacher.
        quick = copy.deepcopy(teacher) if int8 else teacher
        for_inference(quick.encoder, int8=int8)
        words = (teacher.tokenize.unframed(example["first"]) for example in iterate(examples))
        total = len(examples) + len(more_words)
        texts = itertools.chain(words, more_words)
        progress = tqdm(texts, "The teacher's pass", total, leave=False, disable=None)
        for chunk in in_chunks(progress, len, CHUNK_TOKENS):
            with accelerator.autocast():
                vectors = quick.embed_ids(list(map(teacher.tokenize.cut, chunk)), batch_size)
            if not vectors.isfinite().all():
                raise UserError(
                    f"--teacher: {teacher.name} gives NaN or infinity. Use bf16 or fp32."
                )
            targets = (target.tobytes() for target in normalize(vectors).numpy())
            yield list(zip(chunk, targets, strict=True))

    key = digest(examples.fingerprint, more_words, teacher.fingerprint())
    precision = accelerator.mixed_precision, int8 and ROUNDING_VERSION
    table = cached_table(cache_folder(cache_dir, "targets", key, precision), _SCHEMA, prepare)
    table.fingerprint = key  # another machine's vectors differ in their last bits
    return cast(Examples[list[Example]], table)


def teacher_vectors(examples: list[Example]) -> Tensor:
    """Of shape (examples, teacher's size)."""
    joined = bytearray().join(example["target"] for example in examples)
    return torch.frombuffer(joined, dtype=torch.float32).view(len(examples), -1)


def input_embeddings(teacher: TextEncoder) -> Tensor:
    """Its table of token embeddings (vocabulary, hidden size), on the CPU."""
    encoder = cast("PreTrainedModel", teacher.encoder)
    return encoder.get_input_embeddings().get_parameter("weight").detach().cpu()


def tokens_with_text(teacher: TextEncoder) -> Tensor:
    """For each token id, whether it says anything. Special tokens and white space do not."""
    pieces = token_texts(teacher.tokenizer.backend_tokenizer)
    return torch.tensor([bool(piece.strip()) for piece in pieces])


def export_student(folder: Path, rows: Tensor, teacher: TextEncoder, run: Run) -> None:
    """Save the table `rows` (vocabulary, size), with a card that has the run's scores."""
    save_static(folder, rows, teacher.modules.plain_tokenizer(teacher.tokenizer))
    results, scores = run.report()
    facts = {"Teacher": teacher.name, "Dimensions": rows.shape[1], **results}
    tags = ["sentence-similarity", "static-embeddings", "sentence-transformers"]
    write_card(folder, "A static student", facts, _USAGE, tags, library="model2vec", scores=scores)
    write_trained_rows(
        folder, teacher.origin.trained_rows
    )  # the student inherits what it memorised
    write_manifest(folder, "static")
