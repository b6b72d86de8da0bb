"""Where the queries and passages are."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions, check_files
from byolkit.core.options.fields import adjustable, option
from byolkit.core.options.groups import SampleOptions

_data = partial(adjustable, None)


@dataclass(frozen=True)
class RetrievalDataOptions(CacheOptions, SampleOptions):
    """Queries and passages."""

    train_file: str | None = _data("Questions and answers, triples, or Tevatron's or COIL's rows.")
    eval_file: str | None = _data("The same for evaluation. Default: hold some out.")
    corpus_file: str | None = _data("Passages with ids.")
    queries_file: str | None = _data("Queries with ids.")
    qrels_file: str | None = _data("Judgments to train on.")
    eval_qrels_file: str | None = _data("Judgments to evaluate on. Default: hold some out.")
    beir_dir: str | None = _data("A BEIR folder, for those four: its train split, and any dev.")
    negatives_file: str | None = _data("A TREC run to take negatives from. Default: BM25's.")
    query_column: str | None = _data("In --train_file. Default: a usual name.")
    text_column: str | None = _data("Its answers, or the corpus's texts. Likewise.")
    id_column: str | None = _data("In the corpus. Likewise.")
    train_group_size: int = option(8, "A query's positive and hard negatives.", at_least=1)
    negative_depth: int = option(100, "Negatives come from this many best passages.", at_least=1)
    eval_depth: int = option(100, "Evaluation reranks this many of BM25's passages.", at_least=1)

    @property
    def files(self) -> dict[str, str | None]:
        return {name: value for name, value in asdict(self).items() if name.endswith("_file")}

    @property
    def has_data(self) -> bool:
        return bool(self.beir_dir) or any(self.files.values())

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
        check_files(self, *self.files)
