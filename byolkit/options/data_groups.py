"""Options that say where the data is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from byolkit.console.errors import UserError
from byolkit.options.fields import option
from byolkit.options.groups import OptionGroup, SampleOptions
from byolkit.readers.files import check_exists, check_output

_RETRIEVAL_FILES = (
    "train_file",
    "eval_file",
    "corpus_file",
    "queries_file",
    "qrels_file",
    "eval_qrels_file",
    "negatives_file",
)


@dataclass
class CacheOptions(OptionGroup):
    """The cache."""

    cache_dir: str | None = option(
        None, "Where prepared data is kept. Default: ~/.cache/byolkit.", may_change=True
    )


@dataclass
class DatasetOptions(SampleOptions):
    """Hugging Face datasets."""

    dataset_name: str | None = option(
        None, "A dataset on the Hub or in a folder, in place of training files.", may_change=True
    )
    dataset_config_name: str | None = option(None, "Its configuration.", may_change=True)

    def check(self) -> None:
        super().check()
        if self.dataset_config_name and not self.dataset_name:
            raise UserError("--dataset_config_name needs --dataset_name.")

    def _check_sources(self, training: str, evaluation: str) -> None:
        if getattr(self, training) and self.dataset_name:
            raise UserError(f"--{training} and --dataset_name are both given. Choose one.")
        has_training = getattr(self, training) or self.dataset_name
        if getattr(self, evaluation) and self.do_train and not has_training:
            raise UserError(
                f"--{evaluation} needs --{training}, or --do_train false to only evaluate."
            )
        check_files(self, training, evaluation)


@dataclass
class TextDataOptions(DatasetOptions, CacheOptions):
    """Texts."""

    train_file: str | None = option(
        None, "A file, folder or glob: txt, jsonl, json, csv, tsv or parquet.", may_change=True
    )
    eval_file: str | None = option(
        None, "The same for evaluation. Default: hold out 2,000 examples at most.", may_change=True
    )
    text_column: str | None = option(
        None, "The texts' column, by name or by number from 1. Default: text.", may_change=True
    )
    pair_column: str | None = option(
        None, "A column with each text's second view, such as a paraphrase.", may_change=True
    )
    streaming: bool = option(False, "Read as you train, without a cache. Needs --max_steps.")
    max_seq_length: int = option(
        128, "Tokens in an example. Longer texts are split, longer pairs cut.", at_least=3
    )

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.eval_file)

    def check(self) -> None:
        super().check()
        self._check_sources("train_file", "eval_file")
        if self.streaming and not self.has_data:
            raise UserError("--streaming needs --dataset_name or --train_file.")
        if self.streaming and self.do_train and not getattr(self, "max_steps", None):
            raise UserError("a stream has no length, so --streaming needs --max_steps.")


@dataclass
class PixelOptions(OptionGroup):
    """From a picture to a square of 8-bit pixels. A model stores these."""

    image_size: int = option(
        224, "The side of a view. Default: the model's own, else 224.", at_least=8, inferred=True
    )
    image_fit: Literal["crop", "squash", "pad"] = option(
        "crop", "crop sees only the central square. The others see all.", inferred=True
    )
    pixel_range: tuple[float, ...] = option(
        (),
        "Black and white in pictures of over 8 bits, as in 0 4095. Default: found for the set.",
        before=(0.0, 0.0),
    )

    def check(self) -> None:
        super().check()
        ends = self.pixel_range
        if ends and not (len(ends) == 2 and (ends[0] < ends[1] or not any(ends))):
            raise UserError("--pixel_range takes two numbers: black, and then a higher white.")


@dataclass
class ImageDataOptions(PixelOptions, DatasetOptions, CacheOptions):
    """Pictures."""

    train_dir: str | None = option(
        None, "A tree of pictures, flat or by class; or parquet or tar shards.", may_change=True
    )
    eval_dir: str | None = option(
        None,
        "The same for evaluation; classes give accuracies. Default: hold some out.",
        may_change=True,
    )
    image_column: str | None = option(
        None, "In shards and datasets. Default: image.", may_change=True
    )
    label_column: str | None = option(
        None, "In shards, datasets and --labels_file. Default: label.", may_change=True
    )
    stored_size: int | None = option(
        None,
        "The side at which pictures are kept. Default: 1.5 x --image_size at most.",
        at_least=8,
    )
    image_storage: Literal["auto", "device", "cache", "files"] = option(
        "auto", "Keep pixels on the device, in a cache on disk, or nowhere.", may_change=True
    )
    max_probe_samples: int = option(
        10_000, "Labelled training pictures for the kNN and linear probes.", at_least=2
    )

    @property
    def has_data(self) -> bool:
        return bool(self.train_dir or self.dataset_name or self.eval_dir)

    def check(self) -> None:
        super().check()
        self._check_sources("train_dir", "eval_dir")


@dataclass
class RetrievalDataOptions(CacheOptions, SampleOptions):
    """Queries and passages."""

    train_file: str | None = option(
        None, "Questions and answers, triples, or Tevatron's or COIL's JSON Lines.", may_change=True
    )
    eval_file: str | None = option(
        None, "The same for evaluation. Default: hold some out.", may_change=True
    )
    corpus_file: str | None = option(None, "Passages with ids.", may_change=True)
    queries_file: str | None = option(None, "Queries with ids.", may_change=True)
    qrels_file: str | None = option(None, "Judgments to train on.", may_change=True)
    eval_qrels_file: str | None = option(
        None, "Judgments to evaluate on. Default: hold some queries out.", may_change=True
    )
    beir_dir: str | None = option(
        None,
        "A BEIR folder, for those four: its train split, and dev if it has one.",
        may_change=True,
    )
    negatives_file: str | None = option(
        None, "A TREC run whose best passages are the negatives. Default: BM25's.", may_change=True
    )
    query_column: str | None = option(
        None, "In --train_file. Default: a usual name.", may_change=True
    )
    text_column: str | None = option(
        None, "Its answers, or the corpus's texts. Likewise.", may_change=True
    )
    id_column: str | None = option(None, "In the corpus. Likewise.", may_change=True)
    train_group_size: int = option(8, "A query's positive and hard negatives.", at_least=1)
    negative_depth: int = option(100, "Negatives come from this many best passages.", at_least=1)
    eval_depth: int = option(100, "Evaluation reranks this many of BM25's passages.", at_least=1)

    @property
    def has_data(self) -> bool:
        return any(getattr(self, name) for name in (*_RETRIEVAL_FILES, "beir_dir"))

    def beir_files(self) -> dict[str, str]:
        if not self.beir_dir:
            return {}
        folder = Path(self.beir_dir)
        files = {"corpus_file": "corpus.jsonl", "queries_file": "queries.jsonl"}
        files["qrels_file"] = "qrels/train.tsv"
        if (folder / "qrels/dev.tsv").exists():
            files["eval_qrels_file"] = "qrels/dev.tsv"
        return {name: str(folder / file) for name, file in files.items()}

    def fallbacks(self) -> dict[str, Any]:
        stored: dict[str, Any] = getattr(super(), "fallbacks", dict)()
        return self.beir_files() | stored

    def check(self) -> None:
        super().check()
        trains = self.do_train
        if self.corpus_file or self.queries_file or self.qrels_file or self.eval_qrels_file:
            judgments = self.qrels_file or self.train_file or (self.eval_qrels_file and not trains)
            if not (self.corpus_file and self.queries_file and judgments) or self.eval_file:
                raise UserError(
                    "give --corpus_file, --queries_file and --qrels_file (and --eval_qrels_file) "
                    "together; or a --train_file (and --eval_file) that holds its own texts."
                )
        elif self.negatives_file:
            raise UserError("--negatives_file names passages by id, so it needs --corpus_file.")
        elif self.eval_file and trains and not self.train_file:
            raise UserError("--eval_file needs --train_file, or --do_train false to only evaluate.")
        check_files(self, *_RETRIEVAL_FILES)


@dataclass
class LabelledDataOptions(DatasetOptions):
    """Labelled examples."""

    train_file: str | None = option(None, "A table, a CoNLL file or SQuAD's JSON.", may_change=True)
    eval_file: str | None = option(
        None, "The same for evaluation. Default: hold some out.", may_change=True
    )
    predict_file: str | None = option(
        None,
        "Write predictions.jsonl for it at the end, and score it if it has labels.",
        may_change=True,
    )
    text_column: str | None = option(
        None,
        "The text, words or question, by name or number. Default: a usual name.",
        may_change=True,
    )
    pair_column: str | None = option(None, "The second text or the context.", may_change=True)
    label_column: str | None = option(None, "The label, tags or answers.", may_change=True)
    label_names: tuple[str, ...] = option((), "What the labels 0, 1, 2 and so on stand for.")

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.eval_file or self.predict_file)

    def check(self) -> None:
        super().check()
        self._check_sources("train_file", "eval_file")
        self._check_sources("train_file", "predict_file")


@dataclass
class EmbeddingOptions(PixelOptions):
    """The encoder."""

    model: str = option(
        ..., "A run, its model/ or best/, a checkpoint, or a Hub model.", alias="model_name_or_path"
    )
    prompt: str = option("", "Put before each text, as 'query: '. Default: the model's own.")
    int8: bool = option(False, "8-bit arithmetic on a CPU: quicker, and nearly the same.")
    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)


def check_files(options: object, *names: str, outputs: Sequence[str] = ()) -> None:
    """Before any framework loads: report a missing file, or an `output` that would replace one."""
    for name in names:
        if pattern := getattr(options, name):
            check_exists(pattern, f"--{name}")
    inputs = {f"--{name}": getattr(options, name) for name in names}
    written = {
        name: Path(p) for name in ("output", *outputs) if (p := getattr(options, name, None))
    }
    if len({path.resolve() for path in written.values()}) < len(written):
        raise UserError(f"--{' and --'.join(written)} name the same file. Give each its own.")
    for name, path in written.items():
        check_output(path, inputs, f"--{name}")
        if path.suffix.lower() == ".npy":
            check_output(path.with_suffix(".names.txt"), inputs, f"--{name}")
