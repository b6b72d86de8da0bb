"""Where the queries and passages are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.base.errors import UserError
from byolkit.options.data_groups import CacheOptions, check_files
from byolkit.options.fields import option
from byolkit.options.groups import SampleOptions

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
