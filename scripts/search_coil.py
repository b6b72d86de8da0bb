"""Index a collection with a trained COIL retriever, and search it.

    search_coil.py index  --model runs/c/model --corpus_file corpus.jsonl --index_dir index
    search_coil.py search --index_dir index --query "some words"
    search_coil.py search --index_dir index --queries_file Q --output run.trec [--qrels_file R]
    search_coil.py rerank --model runs/c/model --corpus_file C --queries_file Q \\
        --run_file in.trec --output run.trec
    search_coil.py score  --run_file run.trec --qrels_file R
    search_coil.py export --index_dir index --output vectors.jsonl      # uniCOIL, for Anserini

`search_coil.py COMMAND --help` lists a command's options. Under `accelerate launch`, index and
rerank use every GPU. An index that was interrupted goes on when its command is run again.
"""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.console import format_table, printable, say
from byolkit.errors import UserError
from byolkit.options import check_files, option, parse_command


def model_option(default: Any = ...) -> Any:
    return option(default, "A retriever's model/, best/ or checkpoint.", alias="model_name_or_path")


@dataclass(kw_only=True)
class JobOptions:
    """Speed."""

    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)


@dataclass
class IndexOptions(JobOptions):
    """Build an index."""

    model: str = model_option()
    corpus_file: str = option(..., "Passages: id and text, an FAQ, or one a line.")
    index_dir: str = option(..., "The folder to write.")
    batch_size: int = option(32, "Passages in one forward.", at_least=1)
    shard_size: int | None = option(
        None, "Passages held in memory. Default: up to 20,000.", at_least=1
    )
    cache_dir: str | None = option(None, "For the tokenized corpus. Default: ~/.cache/byolkit.")

    def check(self) -> None:
        check_files(self, "corpus_file")


@dataclass
class SearchOptions(JobOptions):
    """Search an index."""

    index_dir: str = option(..., "The index.")
    query: str | None = option(None, "Print this query's best passages, and what matched.")
    queries_file: str | None = option(None, "Queries: id and text, or one a line.")
    output: str | None = option(None, "The TREC run to write for them.")
    qrels_file: str | None = option(None, "Judgments to score that run against.")
    top_k: int | None = option(None, "Default: 1,000, or 5 for --query.", at_least=1)
    model: str | None = model_option(None)

    def check(self) -> None:
        if (self.query is None) == (self.queries_file is None):
            raise UserError('give either --query "some words" or --queries_file.')
        if self.queries_file and not self.output:
            raise UserError("--queries_file needs --output, the TREC run to write.")
        check_files(self, "queries_file", "qrels_file")


@dataclass
class RerankOptions(JobOptions):
    """Rerank a run, without an index."""

    model: str = model_option()
    corpus_file: str = option(..., "The passages.")
    queries_file: str = option(..., "The queries.")
    run_file: str = option(..., "The TREC run to rerank.")
    output: str = option(..., "The TREC run to write.")
    qrels_file: str | None = option(None, "Judgments to score both runs against.")
    top_k: int = option(1000, "Rerank this many passages of each query.", at_least=1)
    per_device_eval_batch_size: int = option(
        64, "Pairs in one forward.", at_least=1, alias="batch_size"
    )
    cache_dir: str | None = option(None, "For the tokenized corpus. Default: ~/.cache/byolkit.")

    def check(self) -> None:
        check_files(self, "corpus_file", "queries_file", "run_file", "qrels_file")


@dataclass
class ScoreOptions(JobOptions):
    """Score a run as trec_eval does."""

    run_file: str = option(..., "A TREC run.")
    qrels_file: str = option(..., "Its judgments.")


@dataclass
class ExportOptions(JobOptions):
    """Export uniCOIL's weights for Anserini."""

    index_dir: str = option(..., "A uniCOIL index.")
    output: str = option(..., "JSON Lines of passage vectors, or with --queries_file a TSV.")
    queries_file: str | None = option(None, "Export these queries' topics instead.")

    def check(self) -> None:
        check_files(self, "queries_file")


COMMANDS = {
    "index": IndexOptions,
    "search": SearchOptions,
    "rerank": RerankOptions,
    "score": ScoreOptions,
    "export": ExportOptions,
}

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    COMMAND, OPTIONS = parse_command(COMMANDS, description=__doc__)

from accelerate import Accelerator

from byolkit import pt, retrieval
from byolkit.metrics.ranking import ranking_metrics
from byolkit.readers.trec import read_qrels, read_run, write_run

Scores = Mapping[str, Mapping[str, float]]


def show_metrics(runs: Mapping[str, Scores], qrels: Scores) -> None:
    columns = [ranking_metrics(run, qrels) for run in runs.values()]
    if not columns[-1]:
        raise UserError("--qrels_file judges none of these queries. Check that the ids agree.")
    judged = len(qrels.keys() & list(runs.values())[-1].keys())
    rows = [[name, *(f"{column[name]:.4f}" for column in columns)] for name in columns[-1]]
    say(format_table([[f"{judged:,} of {len(qrels):,} judged queries", *runs], *rows]))


def show_passages(index: retrieval.Index, query: str, top_k: int) -> None:
    hits = index.search(query, top_k)
    for rank, hit in enumerate(hits, 1):
        matched = ", ".join(
            f"{t} {share:.2f}" for t, share in index.matched_tokens(query, hit).items()
        )
        text = textwrap.shorten(index.text(hit), 280, placeholder=" ...")
        say(printable(f"{rank}. {hit.id}  score {hit.score:.2f}  matched: {matched or 'no token'}"))
        say(textwrap.indent(textwrap.fill(printable(text), 96), "   "))
    if not hits:
        say("No passage shares a token with this query.")


def search(options: SearchOptions, accelerator: Accelerator) -> None:
    index = retrieval.Index(options.index_dir, model=options.model, device=accelerator.device)
    if options.queries_file is None or options.output is None:
        show_passages(index, options.query or "", options.top_k or 5)
        return
    queries = retrieval.read_queries(options.queries_file)
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    judged = {}

    def rankings() -> Iterator[tuple[str, dict[str, float]]]:
        found = index.search_many(list(queries.values()), options.top_k or 1000)
        for query, hits in zip(queries, found, strict=True):
            scores = {hit.id: hit.score for hit in hits}
            if query in scores and query in qrels and qrels[query].get(query, 0) < 1:
                own = next(hit for hit in hits if hit.id == query)
                if retrieval.is_the_query(index.text(own), queries[query]):
                    del scores[query]
            if query in qrels:
                judged[query] = scores
            yield query, scores

    write_run(Path(options.output), rankings())
    say(f"Searched {len(index):,} passages for {len(queries):,} queries: {options.output}")
    if qrels:
        show_metrics({"COIL": judged}, qrels)


def rerank(options: RerankOptions, accelerator: Accelerator) -> None:
    before = read_run(options.run_file, "--run_file")
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    retriever = retrieval.load_retriever(options.model).to(accelerator.device)
    after = retrieval.rerank_run(before, retriever, options, accelerator)
    if accelerator.is_main_process:
        write_run(Path(options.output), after.items())
    say(f"Reranked {len(after):,} queries. The run is in {options.output}")
    if qrels:
        show_metrics({"before": before, "COIL": after}, qrels)


def score(options: ScoreOptions, accelerator: Accelerator) -> None:
    run = read_run(options.run_file, "--run_file")
    show_metrics({"value": run}, read_qrels(options.qrels_file, "--qrels_file"))


def export(options: ExportOptions, accelerator: Accelerator) -> None:
    index = retrieval.Index(options.index_dir, device=accelerator.device)
    queries = retrieval.read_queries(options.queries_file) if options.queries_file else None
    retrieval.export_anserini(index, Path(options.output), queries)
    say(f"Written to {options.output}")


if __name__ == "__main__":
    JOBS: dict[str, Any] = {"search": search, "rerank": rerank, "score": score, "export": export}
    SEVERAL = COMMAND in ("index", "rerank")
    with pt.launch_job(several_processes=SEVERAL, num_threads=OPTIONS.num_threads) as accelerator:
        JOBS.get(COMMAND, retrieval.build_index)(OPTIONS, accelerator)
