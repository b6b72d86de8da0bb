"""Index documents or a collection, with any sentence encoder or a trained retriever, and search.

    search_coil.py index  --docs_dir docs --index_dir index [--model M]   # again, to follow changes
    search_coil.py index  --corpus_file corpus.jsonl --index_dir index [--model runs/c]
    search_coil.py search --index_dir index --query "some words" [--path 'faq/*'] [--where k=v]
    search_coil.py search --index_dir index --json      # answers each line of standard input
    search_coil.py search --index_dir index --queries_file Q --output run.trec [--qrels_file R]
    search_coil.py rerank --model runs/c --corpus_file C --queries_file Q \\
        --run_file in.trec --output run.trec
    search_coil.py score  --run_file run.trec --qrels_file R
    search_coil.py export --index_dir index --output vectors.jsonl      # uniCOIL, for Anserini
    search_coil.py export --index_dir index --qdrant_url http://localhost:6333

`search_coil.py COMMAND --help` lists a command's options. Under `accelerate launch`, index and
rerank use every GPU. An index that was interrupted goes on when its command is run again.
"""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.core.atomic import whole_file
from byolkit.core.console import escaped, format_table, remark, say, warn
from byolkit.core.errors import plain_errors
from byolkit.core.options import UserError, check_files, option, parse_command


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Speed."""

    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(JobOptions):
    """Reading passages."""

    id_column: str | None = option(None, "In --corpus_file. Default: a usual name.")
    text_column: str | None = option(None, "Likewise.")
    query_prompt: str | None = option(None, "Default: the model's own.", verbatim=True)
    passage_prompt: str | None = option(None, "Likewise. Each stands before a text.", verbatim=True)
    cache_dir: str | None = option(None, "For rerank's tokens. Default: ~/.cache/byolkit.")
    batch_size: int = option(32, "The most passages in one forward.", at_least=1)

    @property
    def prompts(self) -> tuple[str | None, str | None]:
        return self.query_prompt, self.passage_prompt


@dataclass(frozen=True)
class IndexOptions(CorpusOptions):
    """Build an index, or bring it up to date."""

    model: str | None = option(
        None,
        "A sentence encoder or a trained retriever. Default: the index's, or all-MiniLM-L6-v2.",
    )
    corpus_file: str | None = option(None, "Passages: id and text, an FAQ, or one a line.")
    index_dir: str = option(..., "The folder to write.")
    docs_dir: str | None = option(
        None, "A folder of Markdown, reST, text, HTML, PDF and Word files."
    )
    shard_size: int | None = option(
        None, "Passages held in memory. Default: up to 20,000.", at_least=1
    )
    int8: bool = option(False, "On a CPU, encode passages in 8 bits: quicker, and nearly the same.")
    allow_dropping: bool = option(False, "Go on even if most of the index's passages would go.")

    def check(self) -> None:
        if bool(self.docs_dir) == bool(self.corpus_file):
            raise UserError("give either --docs_dir, a folder of documents, or --corpus_file.")
        check_files(self, "corpus_file", "docs_dir")


@dataclass(frozen=True)
class SearchOptions(JobOptions):
    """Search an index."""

    index_dir: str = option(..., "The index.")
    query: str | None = option(None, "Default: each line of standard input.", verbatim=True)
    queries_file: str | None = option(None, "Queries: id and text, or one a line.")
    json: bool = option(False, "One JSON object a hit, with its whole text and where it stands.")
    output: str | None = option(None, "Write the hits here: .json, .jsonl, or else a TREC run.")
    qrels_file: str | None = option(None, "Judgments to score --queries_file's hits against.")
    path: tuple[str, ...] = option((), "Only these files: folders, or 'a/*.md'.", verbatim=True)
    where: tuple[str, ...] = option((), "Only passages with a field: key=value.", verbatim=True)
    min_score: float | None = option(None, "Leave out hits below this; see docs/search.md.")
    one_per_file: bool = option(False, "Only the best passage of each file.")
    top_k: int | None = option(None, "Default: 5, or 1,000 for a --queries_file's run.", at_least=1)
    model: str | None = option(None, "Refuse the index unless this model built it.")

    def check(self) -> None:
        if self.query is not None and self.queries_file:
            raise UserError('give either --query "some words" or --queries_file.')
        if self.queries_file and not (self.output or self.json):
            raise UserError("--queries_file needs --output, the file to write, or --json.")
        if self.output and self.query is None and not self.queries_file:
            raise UserError("--output needs --query or --queries_file.")
        if self.qrels_file and not (self.queries_file and self.output):
            raise UserError("--qrels_file needs --queries_file and --output.")
        if odd := [condition for condition in self.where if "=" not in condition]:
            raise UserError(f"--where: {odd[0]!r} has no =. Write key=value, in quotes if need be.")
        check_files(self, "queries_file", "qrels_file")

    def choices(self) -> dict[str, Any]:
        """For `Index.search`. A field that is named twice may have either value."""
        where: dict[str, list[str]] = {}
        for key, _, value in (condition.partition("=") for condition in self.where):
            where.setdefault(key.strip(), []).append(value)
        is_run = self.queries_file and (self.qrels_file or not self.gives_json)
        limits = {"top_k": self.top_k or (1000 if is_run else 5), "min_score": self.min_score}
        filters = {"path": self.path or None, "where": where, "one_per_file": self.one_per_file}
        return limits | filters

    @property
    def gives_json(self) -> bool:
        return self.json or (self.output or "").lower().endswith((".json", ".jsonl"))


@dataclass(frozen=True)
class RerankOptions(CorpusOptions):
    """Rerank a run, without an index."""

    model: str = option(..., "A trained retriever or a sentence encoder.")
    corpus_file: str = option(..., "The passages.")
    queries_file: str = option(..., "The queries.")
    run_file: str = option(..., "The TREC run to rerank.")
    output: str = option(..., "The TREC run to write.")
    qrels_file: str | None = option(None, "Judgments to score both runs against.")
    top_k: int = option(1000, "Rerank this many passages of each query.", at_least=1)
    batch_size: int = 64

    def check(self) -> None:
        check_files(self, "corpus_file", "queries_file", "run_file", "qrels_file")


@dataclass(frozen=True)
class ScoreOptions(JobOptions):
    """Score a run as trec_eval does."""

    run_file: str = option(..., "A TREC run.")
    qrels_file: str = option(..., "Its judgments.")


@dataclass(frozen=True)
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
    if COMMAND == "index" and OPTIONS.docs_dir:
        from byolkit.retrieval.freshness import is_up_to_date

        with plain_errors():
            if is_up_to_date(OPTIONS.index_dir, OPTIONS.docs_dir, OPTIONS.model, OPTIONS.prompts):
                sys.exit()

from accelerate import Accelerator

from byolkit.core import pt
from byolkit.core.pt.collectives import TorchProcesses
from byolkit.metrics.ranking import ranked, ranking_metrics
from byolkit.readers.trec import read_qrels, read_run, write_run
from byolkit.retrieval import Hit, Index, reranking
from byolkit.retrieval.building import Update
from byolkit.retrieval.engines import export_anserini, export_qdrant
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.matches import snippet
from byolkit.retrieval.texts import is_the_query, read_corpus, read_queries

Scores = Mapping[str, Mapping[str, float]]


def show_metrics(runs: Mapping[str, Scores], qrels: Scores) -> None:
    columns = [ranking_metrics(run, qrels) for run in runs.values()]
    if not columns[-1]:
        raise UserError("--qrels_file judges none of these queries. Check that the ids agree.")
    judged = len(qrels.keys() & list(runs.values())[-1].keys())
    rows = [[name, *(f"{column[name]:.4f}" for column in columns)] for name in columns[-1]]
    say(format_table([[f"{judged:,} of {len(qrels):,} judged queries", *runs], *rows]))


def build(options: IndexOptions, accelerator: Accelerator) -> None:
    update = Update(
        Path(options.index_dir),
        options.model,
        options.prompts,
        accelerator.device,
        TorchProcesses(accelerator),
        options.batch_size,
        options.shard_size,
        options.int8,
        options.allow_dropping,
    )
    with accelerator.autocast():
        if options.docs_dir:
            update.follow_folder(options.docs_dir)
        elif file := options.corpus_file:
            update.follow(
                lambda *_: read_corpus(file, options.id_column, options.text_column), file
            )


def as_json(index: Index, query: str, hits: list[Hit]) -> Iterator[str]:
    for rank, hit in enumerate(hits, 1):
        passage = index.passage(hit)
        record = {"query": query, "rank": rank, "id": hit.id, "score": hit.score}
        record |= {"path": passage.path or None, "heading": passage.heading or None}
        record |= {"text": passage.text, "line_start": passage.line_start}
        yield json.dumps(record | {"line_end": passage.line_end, "page": passage.page})


def for_people(index: Index, query: str, hits: list[Hit]) -> Iterator[str]:
    for rank, hit in enumerate(hits, 1):
        passage, shares = index.passage(hit), index.matched_tokens(query, hit, common=False)
        matched = ", ".join(f"{word} {share:.2f}" for word, share in shares.items()) or "no word"
        place = " > ".join(filter(None, [passage.path or hit.id, passage.heading]))
        yield escaped(f"{rank}. {place}  score {hit.score:.2f}  matched: {matched}")
        yield from (f"   {line}" for line in snippet(passage, shares))
        if passage.page:
            yield f"   ({passage.path}, page {passage.page})"
        elif passage.line_start:
            yield f"   ({passage.path}:{passage.line_start}-{passage.line_end})"


def show(index: Index, query: str, hits: list[Hit], options: SearchOptions) -> None:
    for line in (as_json if options.json else for_people)(index, query, hits):
        say(line)
    if not (hits or options.json):
        filtered = "passes the filters, in which letter case counts, and "
        say(f"No passage {filtered * bool(options.path or options.where)}matches this query.")


def answer_lines(index: Index, options: SearchOptions) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
        if sys.stdin.isatty():
            remark("Type a query, or Ctrl-D to end.")
    for query in map(str.strip, sys.stdin):
        try:
            index.refresh()
        except UserError as error:  # as while the folder is being built anew
            warn(f"{error} Answering from the index as it was.")
        show(index, query, index.search(query, **options.choices()), options)
        say("")


def write_json(path: Path, records: Iterable[str]) -> None:
    """A list for .json, and otherwise one object a line."""
    with whole_file(path) as staging, staging.open("w") as file:
        if path.suffix.lower() == ".json":
            file.write("[\n" + ",\n".join(records) + "\n]\n")
        else:
            file.writelines(f"{record}\n" for record in records)


def search(options: SearchOptions, accelerator: Accelerator) -> None:
    index = Index(options.index_dir, model=options.model, device=accelerator.device)
    if options.query is None and not options.queries_file:
        answer_lines(index, options)
        return
    file = options.queries_file
    queries = read_queries(file) if file else {"1": options.query or ""}
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    judged = {}

    def answers() -> Iterator[tuple[str, list[Hit]]]:
        found = index.search_many(list(queries.values()), **options.choices())
        for query, hits in zip(queries, found, strict=True):
            if query in qrels:
                own = [hit for hit in hits if hit.id == query and qrels[query].get(query, 0) < 1]
                if own and is_the_query(index.text(own[0]), queries[query]):
                    hits.remove(own[0])
                judged[query] = {hit.id: hit.score for hit in hits}
            yield query, hits

    if not options.output:
        for query, hits in answers():
            show(index, queries[query], hits, options)
        return
    if options.gives_json:
        records = (r for query, hits in answers() for r in as_json(index, queries[query], hits))
        write_json(Path(options.output), records)
    else:
        write_run(
            Path(options.output), ((q, {h.id: h.score for h in hits}) for q, hits in answers())
        )
    say(f"Searched {len(index):,} passages for {len(queries):,} queries: {options.output}")
    if qrels:
        show_metrics({"COIL": judged}, qrels)


def rerank(options: RerankOptions, accelerator: Accelerator) -> None:
    before = read_run(options.run_file, "--run_file")
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    after = reranking.rerank(
        {query: ranked(scores)[: options.top_k] for query, scores in before.items()},
        read_queries(options.queries_file),
        (options.corpus_file, options.id_column, options.text_column),
        load_retriever(options.model, prompts=options.prompts).to(accelerator.device),
        accelerator,
        batch_size=options.batch_size,
        cache_dir=options.cache_dir,
    )
    if accelerator.is_main_process:
        write_run(Path(options.output), after.items())
    say(f"Reranked {len(after):,} queries. The run is in {options.output}")
    if qrels:
        show_metrics({"before": before, "COIL": after}, qrels)


def score(options: ScoreOptions, accelerator: Accelerator) -> None:
    run = read_run(options.run_file, "--run_file")
    show_metrics({"value": run}, read_qrels(options.qrels_file, "--qrels_file"))


def export(options: ExportOptions, accelerator: Accelerator) -> None:
    index = Index(options.index_dir, device=accelerator.device)
    if options.qdrant_url:
        name = options.qdrant_collection or Path(options.index_dir).resolve().name
        export_qdrant(index, options.qdrant_url, name)
        say(f"{len(index):,} passages are in the collection {name!r} of {options.qdrant_url}")
        return
    queries = read_queries(options.queries_file) if options.queries_file else None
    export_anserini(index, Path(options.output or ""), queries)
    say(f"Written to {options.output}")


if __name__ == "__main__":
    JOBS: Any = dict(zip(COMMANDS, (build, search, rerank, score, export), strict=True))
    SEVERAL = COMMAND in ("index", "rerank")
    with pt.launch_job(several_processes=SEVERAL, num_threads=OPTIONS.num_threads) as accelerator:
        JOBS[COMMAND](OPTIONS, accelerator)
