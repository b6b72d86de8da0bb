"""Index documents or a collection, with any sentence encoder or a trained retriever, and search.

    search_coil.py index  --docs_dir docs --index_dir index [--model M]   # again, to follow changes
    search_coil.py index  --corpus_file corpus.jsonl --index_dir index [--model runs/c/model]
    search_coil.py search --index_dir index --query "some words" [--path 'faq/*'] [--where k=v]
    search_coil.py search --index_dir index --queries_file Q --output run.trec [--qrels_file R]
    search_coil.py rerank --model runs/c/model --corpus_file C --queries_file Q \\
        --run_file in.trec --output run.trec
    search_coil.py score  --run_file run.trec --qrels_file R
    search_coil.py export --index_dir index --output vectors.jsonl      # uniCOIL, for Anserini
    search_coil.py export --index_dir index --qdrant_url http://localhost:6333

`search_coil.py COMMAND --help` lists a command's options. Under `accelerate launch`, index and
rerank use every GPU. An index that was interrupted goes on when its command is run again.
"""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.base.console import format_table, printable, say
from byolkit.options import UserError, check_files, option, parse_command


@dataclass(kw_only=True)
class JobOptions:
    """Speed."""

    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)


@dataclass(kw_only=True)
class CorpusOptions(JobOptions):
    """Reading passages."""

    id_column: str | None = option(None, "In --corpus_file. Default: a usual name.")
    text_column: str | None = option(None, "Likewise.")
    query_prompt: str | None = option(None, "Put before each query. Default: the model's own.")
    passage_prompt: str | None = option(None, "Likewise, before each passage.")
    cache_dir: str | None = option(
        None, "For rerank's tokenized corpus. Default: ~/.cache/byolkit."
    )


@dataclass
class IndexOptions(CorpusOptions):
    """Build an index, or bring it up to date."""

    model: str | None = option(
        None,
        "A sentence encoder or a trained retriever. Default: the index's, or all-MiniLM-L6-v2.",
    )
    corpus_file: str | None = option(None, "Passages: id and text, an FAQ, or one a line.")
    index_dir: str = option(..., "The folder to write.")
    docs_dir: str | None = option(None, "A folder of Markdown, text, HTML, PDF and Word files.")
    batch_size: int = option(32, "The most passages in one forward.", at_least=1)
    shard_size: int | None = option(
        None, "Passages held in memory. Default: up to 20,000.", at_least=1
    )
    int8: bool = option(False, "On a CPU, encode passages in 8 bits: quicker, and nearly the same.")

    def check(self) -> None:
        if bool(self.docs_dir) == bool(self.corpus_file):
            raise UserError("give either --docs_dir, a folder of documents, or --corpus_file.")
        check_files(self, "corpus_file", "docs_dir")


@dataclass
class SearchOptions(JobOptions):
    """Search an index."""

    index_dir: str = option(..., "The index.")
    query: str | None = option(None, "Print this query's best passages, and what matched.")
    queries_file: str | None = option(None, "Queries: id and text, or one a line.")
    output: str | None = option(None, "The TREC run to write for them.")
    qrels_file: str | None = option(None, "Judgments to score that run against.")
    path: str | None = option(None, "Only passages of these files: a folder, or 'manuals/*.md'.")
    where: tuple[str, ...] = option((), "Only those with these fields: key=value.", repeats=True)
    top_k: int | None = option(None, "Default: 1,000, or 5 for --query.", at_least=1)
    model: str | None = option(None, "Refuse the index unless this model built it.")

    def check(self) -> None:
        if (self.query is None) == (self.queries_file is None):
            raise UserError('give either --query "some words" or --queries_file.')
        if self.queries_file and not self.output:
            raise UserError("--queries_file needs --output, the TREC run to write.")
        if odd := [condition for condition in self.where if "=" not in condition]:
            raise UserError(f"--where: {odd[0]!r} has no =. Write key=value, in quotes if need be.")
        check_files(self, "queries_file", "qrels_file")

    def filters(self) -> dict[str, Any]:
        """A field that is named twice may have either value."""
        where: dict[str, list[str]] = {}
        for key, _, value in (condition.partition("=") for condition in self.where):
            where.setdefault(key.strip(), []).append(value)
        return {"path": self.path, "where": where}


@dataclass
class RerankOptions(CorpusOptions):
    """Rerank a run, without an index."""

    model: str = option(..., "A trained retriever or a sentence encoder.")
    corpus_file: str = option(..., "The passages.")
    queries_file: str = option(..., "The queries.")
    run_file: str = option(..., "The TREC run to rerank.")
    output: str = option(..., "The TREC run to write.")
    qrels_file: str | None = option(None, "Judgments to score both runs against.")
    top_k: int = option(1000, "Rerank this many passages of each query.", at_least=1)
    per_device_eval_batch_size: int = option(64, "Pairs in one forward.", at_least=1)

    def check(self) -> None:
        check_files(self, "corpus_file", "queries_file", "run_file", "qrels_file")


@dataclass
class ScoreOptions(JobOptions):
    """Score a run as trec_eval does."""

    run_file: str = option(..., "A TREC run.")
    qrels_file: str = option(..., "Its judgments.")


@dataclass
class ExportOptions(JobOptions):
    """Hand an index over to Qdrant, or uniCOIL's weights to Anserini."""

    index_dir: str = option(..., "The index.")
    output: str | None = option(None, "For Anserini: JSON vectors, or with --queries_file a TSV.")
    queries_file: str | None = option(None, "Export these queries' topics instead.")
    qdrant_url: str | None = option(None, "A Qdrant server, or a folder for its local mode.")
    qdrant_collection: str | None = option(None, "A new one. Default: the index folder's name.")

    def check(self) -> None:
        if bool(self.output) == bool(self.qdrant_url):
            raise UserError("give either --qdrant_url, or --output for Anserini.")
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
from byolkit.coil.reranking import rerank_run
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


def show_passages(index: retrieval.Index, query: str, options: SearchOptions) -> None:
    hits = index.search(query, options.top_k or 5, **options.filters())
    for rank, hit in enumerate(hits, 1):
        passage, shares = index.passage(hit), index.matched_tokens(query, hit)
        matched = ", ".join(f"{word} {share:.2f}" for word, share in shares.items()) or "no token"
        place = " > ".join(filter(None, [passage.path or hit.id, passage.heading]))
        text = " ".join(passage.text.removeprefix(f"{passage.heading}\n").split())
        say(printable(f"{rank}. {place}  score {hit.score:.2f}  matched: {matched}"))
        shown = printable(text[:280] + " ..." * (len(text) > 280))
        say(textwrap.indent(textwrap.fill(shown, 96), "   "))
    if not hits:
        filtered = "passes the filters, in which letter case counts, and "
        say(f"No passage {filtered * bool(options.path or options.where)}matches this query.")


def search(options: SearchOptions, accelerator: Accelerator) -> None:
    index = retrieval.Index(options.index_dir, model=options.model, device=accelerator.device)
    if options.queries_file is None or options.output is None:
        show_passages(index, options.query or "", options)
        return
    queries = retrieval.read_queries(options.queries_file)
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    judged = {}

    def rankings() -> Iterator[tuple[str, dict[str, float]]]:
        found = index.search_many(
            list(queries.values()), options.top_k or 1000, **options.filters()
        )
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
    prompts = options.query_prompt, options.passage_prompt
    retriever = retrieval.load_retriever(options.model, prompts=prompts).to(accelerator.device)
    after = rerank_run(before, retriever, options, accelerator)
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
    if options.qdrant_url:
        name = options.qdrant_collection or Path(options.index_dir).resolve().name
        retrieval.export_qdrant(index, options.qdrant_url, name)
        say(f"{len(index):,} passages are in the collection {name!r} of {options.qdrant_url}")
        return
    queries = retrieval.read_queries(options.queries_file) if options.queries_file else None
    retrieval.export_anserini(index, Path(options.output or ""), queries)
    say(f"Written to {options.output}")


if __name__ == "__main__":
    JOBS: dict[str, Any] = {"search": search, "rerank": rerank, "score": score, "export": export}
    SEVERAL = COMMAND in ("index", "rerank")
    with pt.launch_job(several_processes=SEVERAL, num_threads=OPTIONS.num_threads) as accelerator:
        JOBS.get(COMMAND, retrieval.build_index)(OPTIONS, accelerator)
