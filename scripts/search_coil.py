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
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from byolkit.core.console import escaped, format_table, remark, say, warn
from byolkit.core.errors import plain_errors
from byolkit.core.options import (
    OptionGroup,
    UserError,
    check_files,
    check_outputs,
    option,
    parse_command,
)
from byolkit.core.outputs import output_file
from byolkit.formats.outputs import ANSERINI_EXPORT, SEARCH_RESULTS
from byolkit.readers.options import TextColumnOptions

HITS_TO_READ = 5
HITS_IN_A_RUN = 1000  # the depth that TREC's metrics expect


@dataclass(frozen=True, kw_only=True)
class CommandOptions(OptionGroup):
    """Speed."""

    num_threads: int | None = option(
        None, "The number of CPU threads. Default: all cores.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(CommandOptions, TextColumnOptions):
    """Reading passages."""

    id_column: str | None = option(
        None, "The column of the ids in --corpus_file. Default: a usual name, or row numbers."
    )
    query_prompt: str | None = option(
        None, "Put this before each query. Default: the model's prompt.", verbatim=True
    )
    passage_prompt: str | None = option(
        None, "Put this before each passage. Default: the model's prompt.", verbatim=True
    )
    cache_dir: str | None = option(
        None, "Where rerank keeps the tokenized corpus. Default: ~/.cache/byolkit."
    )
    batch_size: int = option(32, "The most passages in one forward pass.", at_least=1)
    int8: bool = option(False, "On a CPU, encode in 8 bits. It is quicker, and nearly exact.")

    @property
    def prompts(self) -> tuple[str | None, str | None]:
        return self.query_prompt, self.passage_prompt


@dataclass(frozen=True)
class IndexOptions(CorpusOptions):
    """Build an index, or bring it up to date."""

    index_dir: str = option(..., "The folder of the index.")
    docs_dir: str | None = option(
        None, "Index this folder of Markdown, reST, text, HTML, PDF and Word files."
    )
    corpus_file: str | None = option(
        None, "Index these passages: a table with ids and texts, an FAQ, or one passage a line."
    )
    model: str | None = option(
        None,
        "A sentence encoder or a trained retriever. Default: the index's model, or else "
        "all-MiniLM-L6-v2, or a multilingual MiniLM for other languages.",
    )
    metadata_columns: tuple[str, ...] = option(
        (),
        "Store only these further columns of --corpus_file, for --where; or give none. Default: "
        "all but those that are named like personal data or secrets.",
        verbatim=True,
    )
    shard_size: int | None = option(
        None, "The number of passages held in memory at once. Default: up to 20,000.", at_least=1
    )
    allow_dropping: bool = option(False, "Go on even if the index would lose most of its passages.")

    def check(self) -> None:
        if bool(self.docs_dir) == bool(self.corpus_file):
            raise UserError("give either --docs_dir, a folder of documents, or --corpus_file.")
        for name in ("id_column", "text_column", "metadata_columns"):
            if self.docs_dir and getattr(self, name):
                raise UserError(f"--{name} is for a --corpus_file. Documents have no columns.")
        check_files(self, "corpus_file", "docs_dir")


@dataclass(frozen=True)
class SearchOptions(CommandOptions):
    """Search an index."""

    index_dir: str = option(..., "The folder of the index.")
    query: str | None = option(
        None, "What to search for. Default: each line of standard input.", verbatim=True
    )
    queries_file: str | None = option(
        None, "Search for each of these queries: a table with ids and texts, or one query a line."
    )
    json: bool = option(False, "Print a JSON object for each hit, with its whole text and place.")
    output: str | None = option(None, "Write the hits here: .json, .jsonl, or else a TREC run.")
    qrels_file: str | None = option(None, "Score the hits of --queries_file by these judgments.")
    path: tuple[str, ...] = option(
        (), "Search only in these folders, or in files that match 'a/*.md'.", verbatim=True
    )
    where: tuple[str, ...] = option(
        (), "Search only the passages with such a field, as in year=2024.", verbatim=True
    )
    min_score: float | None = option(None, "Leave out hits below this score; see docs/search.md.")
    one_per_file: bool = option(False, "Keep only the best passage of each file.")
    top_k: int | None = option(
        None, "The number of hits. Default: 5, or 1,000 for a --queries_file's run.", at_least=1
    )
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
        for condition in self.where:
            if "=" not in condition:
                raise UserError(f"--where: {condition!r} has no =. Write 'key=value'.")
        check_files(self, "queries_file", "qrels_file")
        inputs = {"--queries_file": self.queries_file, "--qrels_file": self.qrels_file}
        check_outputs(self, {"output": SEARCH_RESULTS}, inputs=inputs)

    @property
    def gives_json(self) -> bool:
        return self.json or (self.output or "").lower().endswith((".json", ".jsonl"))

    @property
    def hit_count(self) -> int:
        is_run = self.queries_file and (self.qrels_file or not self.gives_json)
        return self.top_k or (HITS_IN_A_RUN if is_run else HITS_TO_READ)

    @property
    def conditions(self) -> dict[str, list[str]]:
        """`--where`, by field. A field that is named twice may have either value."""
        values: dict[str, list[str]] = {}
        for condition in self.where:
            key, _, value = condition.partition("=")
            values.setdefault(key.strip(), []).append(value)
        return values


@dataclass(frozen=True)
class RerankOptions(CorpusOptions):
    """Rerank a run, without an index."""

    model: str = option(..., "A trained retriever or a sentence encoder.")
    corpus_file: str = option(..., "The passages, with their ids.")
    queries_file: str = option(..., "The queries, with their ids.")
    run_file: str = option(..., "The TREC run to rerank.")
    output: str = option(..., "The TREC run to write.")
    qrels_file: str | None = option(None, "Score both runs by these judgments.")
    top_k: int = option(HITS_IN_A_RUN, "Rerank this many passages of each query.", at_least=1)
    batch_size: int = 64

    def check(self) -> None:
        names = ["corpus_file", "queries_file", "run_file", "qrels_file"]
        check_files(self, *names)
        inputs = {f"--{name}": getattr(self, name) for name in names}
        check_outputs(self, {"output": SEARCH_RESULTS}, inputs=inputs)


@dataclass(frozen=True)
class ScoreOptions(CommandOptions):
    """Score a run as trec_eval does."""

    run_file: str = option(..., "The TREC run to score.")
    qrels_file: str = option(..., "The relevance judgments.")


@dataclass(frozen=True)
class ExportOptions(CommandOptions):
    """Hand an index over to Qdrant, or uniCOIL's weights to Anserini."""

    index_dir: str = option(..., "The folder of the index.")
    output: str | None = option(None, "For Anserini: write the passages' JSON vectors here.")
    queries_file: str | None = option(None, "For Anserini: write these queries' topics instead.")
    qdrant_url: str | None = option(None, "A Qdrant server, or a folder for its local mode.")
    qdrant_collection: str | None = option(
        None, "The name of the new collection. Default: that of the index's folder."
    )

    def check(self) -> None:
        if bool(self.output) == bool(self.qdrant_url):
            raise UserError("give either --qdrant_url, or --output for Anserini.")
        if self.queries_file and not self.output:
            raise UserError("--queries_file is for Anserini's --output. Qdrant stores no queries.")
        if self.qdrant_collection and not self.qdrant_url:
            raise UserError("--qdrant_collection needs --qdrant_url.")
        check_files(self, "queries_file")
        check_outputs(
            self, {"output": ANSERINI_EXPORT}, inputs={"--queries_file": self.queries_file}
        )


COMMANDS: dict[str, type[CommandOptions]] = {
    "index": IndexOptions,
    "search": SearchOptions,
    "rerank": RerankOptions,
    "score": ScoreOptions,
    "export": ExportOptions,
}

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    _, OPTIONS = parse_command(COMMANDS, description=__doc__)
    if isinstance(OPTIONS, IndexOptions) and OPTIONS.docs_dir:
        from byolkit.retrieval.freshness import is_up_to_date

        with plain_errors():
            if is_up_to_date(OPTIONS.index_dir, OPTIONS.docs_dir, OPTIONS.model, OPTIONS.prompts):
                sys.exit()

from accelerate import Accelerator

from byolkit.core import pt
from byolkit.core.pt.collectives import TorchProcesses
from byolkit.encoders.quantization import for_inference
from byolkit.metrics.ranking import Scores, ranked, ranking_metrics
from byolkit.readers.trec import read_qrels, read_run, write_run
from byolkit.retrieval import Hit, Index, reranking
from byolkit.retrieval.anserini import export_anserini
from byolkit.retrieval.building import Update
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.matches import snippet
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.qdrant import export_qdrant
from byolkit.retrieval.texts import is_the_query, read_corpus, read_queries, with_chosen_metadata


def build(options: IndexOptions, accelerator: Accelerator) -> None:
    """The `index` command."""

    def corpus() -> Iterator[Passage]:
        passages = read_corpus(options.corpus_file or "", options.id_column, options.text_column)
        return with_chosen_metadata(passages, options.metadata_columns)

    update = Update(
        Path(options.index_dir),
        model=options.model,
        prompts=options.prompts,
        device=accelerator.device,
        processes=TorchProcesses(accelerator),
        batch_size=options.batch_size,
        shard_size=options.shard_size,
        int8=options.int8,
        allow_dropping=options.allow_dropping,
    )
    with accelerator.autocast():
        if options.docs_dir:
            update.follow_folder(options.docs_dir)
        else:
            update.follow(corpus, options.corpus_file)


def search(options: SearchOptions, accelerator: Accelerator) -> None:
    """The `search` command."""
    index = Index(options.index_dir, model=options.model, device=accelerator.device)
    if options.queries_file:
        queries = read_queries(options.queries_file)
    elif options.query is not None:
        queries = {"1": options.query}
    else:
        answer_standard_input(index, options)
        return
    if options.output:
        write_hits(index, queries, Path(options.output), options)
        return
    texts = list(queries.values())
    for text, hits in zip(texts, find(index, texts, options), strict=True):
        show_hits(index, text, hits, options)


def find(index: Index, queries: list[str], options: SearchOptions) -> Iterator[list[Hit]]:
    return index.search_many(
        queries,
        options.hit_count,
        path=options.path or None,
        where=options.conditions,
        min_score=options.min_score,
        one_per_file=options.one_per_file,
    )


def answer_standard_input(index: Index, options: SearchOptions) -> None:
    """Answer each line at once, from the newest index. An empty line ends each answer."""
    find(index, [], options)  # a mistake in the filters ends the command before any query
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
        if sys.stdin.isatty():
            remark("Type a query, or Ctrl-D to end.")
    for query in map(str.strip, sys.stdin):
        try:
            index.refresh()
        except UserError as error:  # as while the folder is being built anew
            warn(f"{error} Answering from the index as it was.")
        try:
            show_hits(index, query, next(find(index, [query], options)), options)
        except UserError as error:  # an update has dropped the field of --where
            warn(str(error))
        say("")


def show_hits(index: Index, query: str, hits: list[Hit], options: SearchOptions) -> None:
    for line in (as_json if options.json else as_text)(index, query, hits):
        say(line)
    if hits:
        return
    report = remark if options.json else say  # a program reads standard output
    if options.path or options.where:
        report("No passage passes the filters, in which letter case counts, and matches the query.")
    elif not options.json:
        say("No passage matches this query.")


def as_json(index: Index, query: str, hits: list[Hit]) -> Iterator[str]:
    for rank, hit in enumerate(hits, 1):
        passage = index.passage(hit)
        record = {
            "query": query,
            "rank": rank,
            "id": hit.id,
            "score": hit.score,
            "path": passage.path or None,
            "heading": passage.heading or None,
            "text": passage.text,
            "line_start": passage.line_start,
            "line_end": passage.line_end,
            "page": passage.page,
        }
        yield json.dumps(record)


def as_text(index: Index, query: str, hits: list[Hit]) -> Iterator[str]:
    """For each hit: where it stands, the words that matched, and the lines that hold them."""
    for rank, hit in enumerate(hits, 1):
        passage = index.passage(hit)
        words = index.matched_tokens(query, hit, common=False)
        matched = ", ".join(f"{word} {value:.2f}" for word, value in words.items()) or "no word"
        place = " > ".join(filter(None, [passage.path or hit.id, passage.heading]))
        yield escaped(f"{rank}. {place}  score {hit.score:.2f}  matched: {matched}")
        yield from (f"   {line}" for line in snippet(passage, words))
        if passage.page:
            yield f"   ({passage.path}, page {passage.page})"
        elif passage.line_start:
            yield f"   ({passage.path}:{passage.line_start}-{passage.line_end})"


def write_hits(
    index: Index, queries: Mapping[str, str], output: Path, options: SearchOptions
) -> None:
    """Write the hits as they are found, and score those of the judged queries."""
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    found = find(index, list(queries.values()), options)
    judged_run = {}

    def answers() -> Iterator[tuple[str, list[Hit]]]:
        for query, hits in zip(queries, found, strict=True):
            if query in qrels:
                if qrels[query].get(query, 0) < 1:  # as in BEIR, a query must not find itself
                    hits = [hit for hit in hits if not is_itself(hit, query)]
                judged_run[query] = scores_by_id(hits)
            yield query, hits

    def is_itself(hit: Hit, query: str) -> bool:
        return hit.id == query and is_the_query(index.text(hit), queries[query])

    if options.gives_json:
        records = (as_json(index, queries[query], hits) for query, hits in answers())
        write_json(output, itertools.chain.from_iterable(records))
    else:
        write_run(output, ((query, scores_by_id(hits)) for query, hits in answers()))
    say(f"Searched {len(index):,} passages for {len(queries):,} queries: {output}")
    if qrels:
        show_metrics({"COIL": judged_run}, qrels)


def scores_by_id(hits: list[Hit]) -> dict[str, float]:
    return {hit.id: hit.score for hit in hits}


def write_json(path: Path, records: Iterable[str]) -> None:
    """Write a list for .json, and otherwise one object a line."""
    with output_file(path, SEARCH_RESULTS) as staging, staging.open("w") as file:
        if path.suffix.lower() == ".json":
            file.write("[\n" + ",\n".join(records) + "\n]\n")
        else:
            file.writelines(f"{record}\n" for record in records)


def show_metrics(runs: Mapping[str, Scores], qrels: Scores) -> None:
    """Print a table with one column for each run."""
    columns = [ranking_metrics(run, qrels) for run in runs.values()]
    if not columns[-1]:
        raise UserError("--qrels_file judges none of these queries. Check that the ids agree.")
    judged = len(qrels.keys() & list(runs.values())[-1].keys())
    rows = [[name, *(f"{column[name]:.4f}" for column in columns)] for name in columns[-1]]
    say(format_table([[f"{judged:,} of {len(qrels):,} judged queries", *runs], *rows]))


def rerank(options: RerankOptions, accelerator: Accelerator) -> None:
    """The `rerank` command."""
    before = read_run(options.run_file, "--run_file")
    qrels = read_qrels(options.qrels_file, "--qrels_file") if options.qrels_file else {}
    queries = read_queries(options.queries_file)
    retriever = load_retriever(options.model, prompts=options.prompts).to(accelerator.device)
    for_inference(retriever.encoder, int8=options.int8)
    collection = TorchProcesses(accelerator).main_first(
        lambda: reranking.collection_of_pieces(
            options.corpus_file,
            options.id_column,
            options.text_column,
            retriever,
            options.cache_dir,
        )
    )
    candidates = {query: ranked(scores)[: options.top_k] for query, scores in before.items()}
    after = reranking.rerank(
        candidates, queries, collection, retriever, accelerator, batch_size=options.batch_size
    )
    if accelerator.is_main_process:
        write_run(Path(options.output), after.items())
    say(f"Reranked {len(after):,} queries. The run is in {options.output}")
    if qrels:
        show_metrics({"before": before, "COIL": after}, qrels)


def score(options: ScoreOptions) -> None:
    """The `score` command."""
    run = read_run(options.run_file, "--run_file")
    show_metrics({"value": run}, read_qrels(options.qrels_file, "--qrels_file"))


def export(options: ExportOptions, accelerator: Accelerator) -> None:
    """The `export` command."""
    index = Index(options.index_dir, device=accelerator.device)
    if options.qdrant_url:
        name = options.qdrant_collection or Path(options.index_dir).resolve().name
        export_qdrant(index, options.qdrant_url, name)
        say(f"{len(index):,} passages are in the collection {name!r} of {options.qdrant_url}")
    elif options.output:
        queries = read_queries(options.queries_file) if options.queries_file else None
        export_anserini(index, Path(options.output), queries)
        say(f"Written to {options.output}")


def main(options: CommandOptions) -> None:
    several_processes = isinstance(options, IndexOptions | RerankOptions)
    with pt.launch_job(
        several_processes=several_processes, num_threads=options.num_threads
    ) as accelerator:
        match options:
            case IndexOptions():
                build(options, accelerator)
            case SearchOptions():
                search(options, accelerator)
            case RerankOptions():
                rerank(options, accelerator)
            case ScoreOptions():
                score(options)
            case ExportOptions():
                export(options, accelerator)


if __name__ == "__main__":
    main(OPTIONS)
