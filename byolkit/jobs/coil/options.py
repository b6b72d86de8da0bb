"""Where the queries and passages are."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

from byolkit.core.errors import UserError
from byolkit.core.options import WrittenConfig
from byolkit.core.options.data_groups import CacheOptions, check_files
from byolkit.core.options.fields import OptionValues, adjustable, option
from byolkit.core.options.groups import SampleOptions
from byolkit.formats.configs import upgrade_coil_config
from byolkit.readers.options import TextColumnOptions


@dataclass(frozen=True)
class RetrievalDataOptions(TextColumnOptions, CacheOptions, SampleOptions):
    """Queries and passages."""

    sources: ClassVar[tuple[str, ...]] = ("train_file", "eval_file")

    train_file: str | None = adjustable(
        None, "Train on these questions and answers, triples, or rows of Tevatron or COIL."
    )
    eval_file: str | None = adjustable(
        None, "Evaluate on this file, in any such layout. Default: hold out some training queries."
    )
    corpus_file: str | None = adjustable(None, "The passages, with their ids.")
    queries_file: str | None = adjustable(None, "The queries, with their ids.")
    qrels_file: str | None = adjustable(None, "The relevance judgments to train on.")
    eval_qrels_file: str | None = adjustable(
        None, "The judgments to evaluate on. Default: hold out some training queries."
    )
    beir_dir: str | None = adjustable(
        None, "A BEIR folder, in place of those four. Its dev split, if any, is evaluated on."
    )
    negatives_file: str | None = adjustable(
        None, "Take hard negatives from this TREC run. Default: mine them with BM25."
    )
    query_column: str | None = adjustable(
        None, "The column of the queries. Default: a usual name, such as question."
    )
    id_column: str | None = adjustable(
        None, "The column of the ids in --corpus_file. Default: a usual name, such as id."
    )
    train_group_size: int = option(
        8, "Passages for each query: one positive, and hard negatives for the rest.", at_least=1
    )
    negative_depth: int = option(
        100, "Hard negatives are drawn from this many of a query's best passages.", at_least=1
    )
    eval_depth: int = option(
        100, "Evaluation reranks this many of BM25's best passages.", at_least=1
    )

    @property
    def files(self) -> dict[str, str | None]:
        return {name: value for name, value in asdict(self).items() if name.endswith("_file")}

    @property
    def has_data(self) -> bool:
        return bool(self.beir_dir) or any(self.files.values())

    def beir_files(self) -> dict[str, str]:
        """The options that `--beir_dir` stands for."""
        if not self.beir_dir:
            return {}
        folder = Path(self.beir_dir)
        files = {
            "corpus_file": folder / "corpus.jsonl",
            "queries_file": folder / "queries.jsonl",
            "qrels_file": folder / "qrels/train.tsv",
        }
        if (folder / "qrels/dev.tsv").exists():
            files["eval_qrels_file"] = folder / "qrels/dev.tsv"
        return {name: str(file) for name, file in files.items()}

    def fallbacks(self) -> OptionValues:
        """The values for options that were not given: a stored run's, or else BEIR's files."""
        stored: OptionValues = getattr(super(), "fallbacks", dict)()
        return {**self.beir_files(), **stored}

    @classmethod
    def migrate_config(cls, values: WrittenConfig, version: int) -> WrittenConfig:
        values = super().migrate_config(values, version)
        if version < 3:
            values = upgrade_coil_config(values)
        if version < 4:  # this option did nothing then
            ignored = "query_column" if values.get("corpus_file") else "id_column"
            values = {name: value for name, value in values.items() if name != ignored}
        return values

    def check(self) -> None:
        super().check()
        if self.corpus_file or self.queries_file or self.qrels_file or self.eval_qrels_file:
            only_evaluates = self.eval_qrels_file and not self.do_train
            has_judgments = self.qrels_file or self.train_file or only_evaluates
            if not (self.corpus_file and self.queries_file and has_judgments) or self.eval_file:
                raise UserError(
                    "give --corpus_file, --queries_file and --qrels_file (and --eval_qrels_file) "
                    "together; or a --train_file (and --eval_file) that holds its own texts."
                )
        elif self.negatives_file:
            raise UserError("--negatives_file names passages by id, so it needs --corpus_file.")
        elif self.id_column:
            raise UserError("--id_column names a column of --corpus_file, so it needs that file.")
        elif self.eval_file and self.do_train and not self.train_file:
            raise UserError("--eval_file needs --train_file, or --do_train false to only evaluate.")
        check_files(self, *self.files)
