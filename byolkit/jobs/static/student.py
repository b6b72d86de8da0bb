"""Parts for a static student: its teacher's vectors, its folder, and the two side by side."""

import itertools
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from byolkit.core.console import format_bytes, format_number, format_table
from byolkit.core.data.cache import Batches, CachedTable, cache_folder, cached_table, digest
from byolkit.core.data.examples import iterate
from byolkit.core.manifests import write_manifest
from byolkit.core.runs import Conclusion, Run
from byolkit.encoders.readability import token_texts
from byolkit.encoders.static import StaticEncoder, save_static
from byolkit.formats.models import model_folder
from byolkit.hub.cards import write_card
from byolkit.metrics.before_after import BeforeAfter
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder, load_for_embedding
from byolkit.tokens.languages import check_reads

_SCHEMA = pa.schema({"words": pa.list_(pa.int32()), "target": pa.binary()})
_WEIGHTS = "model.safetensors"
_WITHOUT_LABELS = (
    "To see what the student loses on your task, run this command again with --do_train false "
    "--labels_file FILE."
)
_USAGE = """
from model2vec import StaticModel  # sentence-transformers loads it too

vectors = StaticModel.from_pretrained("path/to/this/folder").encode(["A sentence to embed."])
"""


def load_teacher(name: str, texts: list[str], device: torch.device) -> TextEncoder:
    teacher = load_for_embedding(
        model_folder(name, "--teacher", "teach"), device, None, "--teacher"
    )
    check_reads(teacher.tokenizer.backend_tokenizer, texts, name, "--teacher")
    teacher.name = name
    return teacher


def with_targets(
    examples: Any, more: list[list[int]], teacher: TextEncoder, cache_dir: str | None, batch: int
) -> CachedTable:
    """The `words` of each example, then of `more`, with the teacher's unit vector. It is cached."""
    own = (teacher.tokenize.unframed(example["first"]) for example in iterate(examples))
    texts, total = itertools.chain(own, more), len(examples) + len(more)

    def prepare(counts: dict[str, int]) -> Batches:
        source = iter(tqdm(texts, "The teacher's pass", total, leave=False, disable=None))
        while words := list(itertools.islice(source, batch)):
            vectors = teacher.embed_ids(list(map(teacher.tokenize.cut, words)))
            targets = (target.tobytes() for target in normalize(vectors).cpu().numpy())
            yield list(zip(words, targets, strict=True))

    key = digest(examples.fingerprint, more, teacher.fingerprint())
    table = cached_table(cache_folder(cache_dir, "targets", key), _SCHEMA, prepare)
    table.fingerprint = key  # another machine's vectors differ in their last bits
    return table


def targets_of(examples: list[dict[str, Any]]) -> Tensor:
    joined = bytearray().join(example["target"] for example in examples)
    return torch.frombuffer(joined, dtype=torch.float32).view(len(examples), -1)


def telling_tokens(teacher: TextEncoder) -> Tensor:
    """For each id, whether it says anything: special tokens, the unknown one and spaces do not."""
    pieces = token_texts(teacher.tokenizer.backend_tokenizer)
    return torch.tensor([bool(piece.strip()) for piece in pieces])


def export_student(folder: Path, rows: Tensor, teacher: TextEncoder, run: Run) -> None:
    save_static(folder, rows, teacher.modules.plain_tokenizer(teacher.tokenizer))
    results, scores = run.report()
    facts = {"Teacher": teacher.name, "Dimensions": rows.shape[1], **results}
    tags = ["sentence-similarity", "static-embeddings", "sentence-transformers"]
    write_card(folder, "A static student", facts, _USAGE, tags, library="model2vec", scores=scores)
    write_manifest(folder, "static")


def beside_teacher(
    folder: Path, teacher: TextEncoder, data: TextData, *, has_trained: bool
) -> tuple[Conclusion, dict[str, float], str]:
    """From teacher to stored student: the verdict, and the scores of both, also as a table."""
    student, texts = StaticEncoder(str(folder)), [text for text, _ in data.labelled]
    asked = Counter(map(tuple, teacher.tokenize(texts)))
    seen = sum(asked.pop(tuple(e["first"]), 0) for e in iterate(data.train)) if has_trained else 0
    before_after = BeforeAfter([label for _, label in data.labelled], seen, "texts", texts)
    held_out = (teacher.tokenize.text(example["first"]) for example in iterate(data.evaluation))
    timed = list(itertools.islice(itertools.cycle(texts or held_out), 256))
    sizes = sum(w.nbytes for w in teacher.model.parameters()), (folder / _WEIGHTS).stat().st_size
    scores, speeds = [], []
    for step, embed in enumerate([teacher.embed, student.embed]):
        if texts:
            vectors = torch.cat([embed(texts[i : i + 64]).cpu() for i in range(0, len(texts), 64)])
            if step == 0:  # the student's vectors are centred, and that alone would pass for a gain
                vectors = normalize(vectors) - normalize(vectors).mean(0)
        score = before_after.score if step else before_after.score_baseline
        scores.append(score(vectors) if texts else {})
        embed(timed[:1])
        began = time.perf_counter()
        for start in range(0, len(timed), 64):
            embed(timed[start : start + 64]).cpu()
        speeds.append(f"{len(timed) / (time.perf_counter() - began):,.0f}")
    found = before_after.conclusion()
    rows = [["", "teacher", "student", "change, 95% interval" * bool(texts)]]
    for name in scores[0]:
        change = "{:+.3f} to {:+.3f}".format(*found.intervals[name])
        rows.append([name, *(format_number(own[name]) for own in scores), change])
    rows += [["weights", *map(format_bytes, sizes), ""], ["texts a second, roughly", *speeds, ""]]
    results = scores[1] | {f"teacher_{name}": value for name, value in scores[0].items()}
    sentence = f"From teacher to student: {found.sentence[:1].lower()}{found.sentence[1:]}"
    conclusion = Conclusion(sentence if texts else _WITHOUT_LABELS, found.verdict, note=found.note)
    return conclusion, results, format_table(rows)
