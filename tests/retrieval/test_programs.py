"""Search as a program uses it, and updates that lose or leak nothing."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support.encoders import save_sentence_encoder
from support.formats import unpack
from support.models import sentences
from support.retrieval import toy_options
from support.scripts import COIL, SEARCH, flags, refusal, run_here, run_process

from byolkit.core.atomic import write_whole
from byolkit.core.errors import UserError
from byolkit.readers.trec import read_run
from byolkit.retrieval import Index, building, document_files
from byolkit.retrieval.documents import Line, markdown
from byolkit.retrieval.matches import snippet
from byolkit.retrieval.passages import Passage

KEYS = ["query", "rank", "id", "score", "path", "heading", "text", "line_start", "line_end", "page"]
FOLLOWING = {"docs_dir": "docs", "index_dir": "index"}


@pytest.fixture
def index(encoder):
    for n, name in enumerate(["a/0.md", "a/1.md", "b/2.md", "c/3.md"]):
        write_whole(Path("docs", name), f"# w{n}\nw7 w1{n}\n\n# w2{n}\nw7 w3{n}\n")
    return Index.build("index", docs_dir="docs", model="encoder")


def texts(folder="index"):
    return set(Index(folder).collection.scan("text"))


def test_json_has_each_hit_whole_and_in_its_place(index, capsys):
    asking = {"index_dir": "index", "query": "w32 w7"}
    hits = index.search("w32 w7", 5)
    capsys.readouterr()
    assert run_here(SEARCH, "search", "--json", **asking) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(hit["rank"], hit["id"]) for hit in printed] == [
        (n + 1, h.id) for n, h in enumerate(hits)
    ]
    values = "w32 w7", 1, hits[0].id, pytest.approx(hits[0].score), "b/2.md", "w22"
    assert printed[0] == dict(zip(KEYS, [*values, "w22\nw7 w32", 4, 5, None], strict=True))
    for name in ("o.json", "o.jsonl", "o.trec"):
        assert run_here(SEARCH, "search", output=name, **asking) == 0
    assert json.loads(Path("o.json").read_text()) == printed
    assert list(map(json.loads, Path("o.jsonl").read_text().splitlines())) == printed
    assert list(read_run("o.trec", "")["1"]) == [hit.id for hit in hits]


def test_choices_apply_before_the_best_are_taken(index, capsys):
    everything = index.search("w7", 100)
    paths = [index.passage(hit).path for hit in everything]
    firsts = [hit for n, hit in enumerate(everything) if paths[n] not in paths[:n]]
    assert index.search("w7", 4, one_per_file=True) == firsts
    assert index.search("w7", min_score=everything[2].score) == everything[:3]
    chosen = [hit for hit in firsts if not hit.id.startswith("b/")]
    assert index.search("w7", path=["a", Path("c")], one_per_file=True) == chosen
    assert index.search("") == index.search(" \n") == index.search("w7", path=[]) == []
    capsys.readouterr()
    words = "--path", "./a/", "--path", "c/*", "--one_per_file", "--json"
    floor = (chosen[1].score + chosen[2].score) / 2
    assert run_here(SEARCH, "search", *words, index_dir="index", query="w7", min_score=floor) == 0
    printed = map(json.loads, capsys.readouterr().out.splitlines())
    assert [hit["id"] for hit in printed] == [hit.id for hit in chosen[:2]]


def test_standard_input_is_answered_line_by_line_from_the_newest_index(index, capsys, monkeypatch):
    answers = []

    def queries():
        for step in ("ask", "blank", "delete", "remove"):
            if step == "delete":
                index.delete([answers[0][0]["id"]])
            elif step == "remove":
                shutil.rmtree("index")
            capsys.readouterr()
            yield "\n" if step == "blank" else "w32\n"
            *lines, last = capsys.readouterr().out.splitlines()
            answers.append(list(map(json.loads, lines)))
            assert last == ""

    monkeypatch.setattr(sys, "stdin", queries())
    assert run_here(SEARCH, "search", "--json", index_dir="index") == 0
    before, blank, after, without = ([hit["text"] for hit in hits] for hits in answers)
    assert (before[0], blank, without) == ("w22\nw7 w32", [], after)
    assert len(after) == 5
    assert before[0] not in after


def test_refresh_takes_up_changes_and_another_model_but_not_inside_an_answer(index, tiny_model):
    before, pending = index.search("w32"), index.search_many(["w32"])
    assert not index.refresh()
    Path("docs/b/2.md").unlink()
    updated = Index.build("index", docs_dir="docs")
    assert index.search("w32") == before
    assert (index.refresh(), index.search("w32"), next(pending)) == (
        True,
        updated.search("w32"),
        before,
    )
    with pytest.raises(KeyError):
        index.passage(before[0])
    shutil.rmtree("index")
    save_sentence_encoder("other", tiny_model())
    rebuilt = Index.build("index", docs_dir="docs", model="other")
    assert (index.refresh(), index.search("w7")) == (True, rebuilt.search("w7"))


def test_an_unchanged_folder_needs_no_torch_and_anything_else_is_noticed(index, capsys):
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules)); del sys.argv[0]\n"
    )
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", code, SEARCH, "index", *flags(FOLLOWING), "--model", "encoder"]
    printed = run_process(command)
    assert "none changed" in printed
    assert "torch" not in printed.split()
    Path("docs/a/0.md").write_text(Path("docs/a/0.md").read_text().replace("w10", "w99"))
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    next(Path("index").glob("shard-*/pooled.npy")).write_bytes(b"cut")
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    assert ("w0\nw7 w99" in texts(), len(texts())) == (True, 8)
    assert "other prompts" in refusal(capsys, SEARCH, "index", query_prompt="w1", **FOLLOWING)


def test_no_link_leads_out_of_the_folder_or_to_something_hidden(index, capsys):
    for name in (".ssh/key", "salaries.txt", "docs/.env", "docs/.git/config", "docs2/a.md"):
        write_whole(Path(name), "w119")
    links = {"keys": "../.ssh", "env": ".env", "a.txt": "../salaries.txt", "git": ".git"}
    links |= {"second.txt": "a.txt", "beside": "../docs2"}
    for name, target in (links | {"loop": ".", "self": "self", "same": "b"}).items():
        Path("docs", name).symlink_to(target)
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    warnings = capsys.readouterr().err
    assert all(f"skipped {name}: the link" in warnings for name in links)
    assert "w119" not in texts()
    assert len(Index("index").search("w7", path="same")) == 2


def test_an_absent_source_wipes_nothing(index, capsys):
    before = texts()
    shutil.rmtree("docs/a")
    Path("docs/a").symlink_to("../not-mounted")
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    shutil.rmtree("docs")
    write_whole(Path("docs/NOT_MOUNTED"), "w1")
    assert "--allow_dropping" in refusal(capsys, SEARCH, "index", **FOLLOWING)
    for nothing in ([], iter(())):
        with pytest.raises(UserError, match="would lose 8 of its 8"):
            Index.build("index", nothing)
    assert texts() == before
    assert run_here(SEARCH, "index", "--allow_dropping", **FOLLOWING) == 0
    assert texts() == {"w1"}


@pytest.mark.parametrize("name", ["docs/a.md", "lines.txt", "rows.tsv"])
def test_edits_outlast_updates_and_damage(encoder, name):
    def update(*numbers):
        form = {"md": "# w{0}\n", "txt": "w{0}\n", "tsv": "p{0}\tw{0}\n"}[name.split(".")[1]]
        write_whole(Path(name), "".join(map(form.format, numbers)))
        source = {"docs_dir": "docs"} if "/" in name else {"corpus_file": name}
        return Index.build("index", model="encoder", **source)

    index = update(1, 2, 3)
    index.delete([hit.id for hit in index.search("w2") if index.text(hit) == "w2"])
    index.add({"mine": "w50", "gone": "w51"})
    index.add({"mine": "w52"})
    index.delete(["gone"])
    Path("index/shard-00000/pooled.npy").write_bytes(b"cut")
    for _ in range(2):
        update(4, 1, 2, 3)
        assert texts() == {"w4", "w1", "w3", "w52"}


def test_an_edit_names_a_text_and_not_its_row_or_its_copy(encoder):
    def update(lines):
        Path("a.txt").write_text("\n".join(lines.split()))
        return Index.build("index", model="encoder", corpus_file="a.txt")

    index = update("w1 w2 w3")
    index.add({"4": "w50", "2": "w51"})
    index.delete(["4"])
    update("w9 w1 w2 w3 w4")
    assert texts() == {"w9", "w1", "w51", "w3", "w4"}

    write_whole(Path("docs/a.md"), "# w1\nw2\n# w3\n# w1\nw2\n")
    index = Index.build("documents", model="encoder", docs_dir="docs")
    index.delete([hit.id for hit in index.search("w2") if hit.id.endswith("-2")])
    index.add({"id": "one", "text": "w7"})
    write_whole(Path("docs/a.md"), "# w1\nw2\n# w4\n# w1\nw2\n")
    assert len(Index.build("documents", docs_dir="docs")) == 3
    assert texts("documents") == {"w1\nw2", "w4", "w7"}


def test_an_output_replaces_no_document_or_file_of_the_index_and_is_not_indexed(index, capsys):
    before = texts()
    asking = {"index_dir": "index", "query": "w1"}
    for output in ("index/byolkit.json", "docs/a/0.md"):
        assert "did not write" in refusal(capsys, SEARCH, "search", output=output, **asking)
    for _ in range(2):
        assert run_here(SEARCH, "search", output="docs/hits.txt", **asking) == 0
    Index.build("index", docs_dir="docs")
    assert texts() == before


def test_a_damaged_document_keeps_its_passages_and_is_never_up_to_date(index, capsys):
    before = texts()
    Path("docs/a/0.md").write_bytes(bytes(100))
    for _ in range(2):
        capsys.readouterr()
        assert run_here(SEARCH, "index", **FOLLOWING) == 0
        printed, warnings = capsys.readouterr()
        assert "up to date" not in printed
        assert "skipped a/0.md" in warnings
        assert "2 passages of the skipped files stay" in warnings
        assert texts() == before
    Path("docs/a/0.md").write_text("w99")
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    assert texts() == before - {"w0\nw7 w10", "w20\nw7 w30"} | {"w99"}


def test_an_index_reads_its_documents_again_when_their_reader_has_changed(encoder):
    write_whole(Path("docs/a.md"), "w1 ~~w2~~")
    with pytest.MonkeyPatch.context() as earlier_release:
        earlier_release.setitem(document_files._READER_VERSIONS, "markdown", 2)
        earlier_release.setattr(markdown, "read_markdown", lambda t, is_mdx: ([Line(t)], {}))
        assert run_here(SEARCH, "index", model="encoder", **FOLLOWING) == 0
    assert texts() == {"w1 ~~w2~~"}
    assert run_here(SEARCH, "index", **FOLLOWING) == 0
    assert texts() == {"w1"}


def test_a_filter_on_a_field_that_no_passage_has_is_refused(index, capsys):
    index.add([{"id": "x", "text": "w1", "title": "Pay"}])
    asking = {"index_dir": "index", "query": "w1"}
    assert "Did you mean title" in refusal(capsys, SEARCH, "search", where="titel=Pay", **asking)
    assert "use --path" in refusal(capsys, SEARCH, "search", where="path=a", **asking)
    with pytest.raises(UserError, match="no passage of this index has a path"):
        Index.build("rows", {"a": "w1"}, model="encoder").search("w1", path="a")


def test_an_index_of_format_2_is_read_again_and_keeps_what_was_added():
    unpack("a35dc10")
    old = Index("document-index")
    [deleted] = [hit for hit in old.search("w1", 100) if hit.id == "0.md#1"]
    text = old.text(deleted)
    old.delete([deleted.id])
    new = Index.build("document-index", docs_dir="docs")
    assert [hit.id for hit in new.search("w1", where={"team": "red"})] == ["added"]
    [page] = map(new.passage, new.search("w1", path="page.html"))
    assert (page.text, page.line_start) == ("w5\nw1 w2 w9", 1)
    assert text not in texts("document-index")


def test_an_index_of_a_runs_final_model_goes_on_when_the_run_means_another(tiny_model, beir):
    options = toy_options(
        tiny_model("bert"), beir, metric_for_best_model="bm25_mrr@10", max_steps=1
    )
    assert run_here(COIL, **options) == 0
    Path("run/results.json").write_text('{"step": 1, "eval_bm25_mrr@10": 0}')
    final = Index.build("final", {"a": "w1"}, model="run/model").search("w1")
    assert Index.build("best", {"a": "w1"}, model="run").search("w1") != final
    assert Index.build("final", {"a": "w1", "b": "w2"}, model="run").search("w1")[0].id
    assert len(Index("final", model="run")) == 2


def test_the_model_must_read_the_texts(encoder, monkeypatch, capsys):
    thai = {"a": "บัตรหาย", "b": "โอนเงิน"}
    shutil.copytree("encoder", "thai")
    file = Path("thai/tokenizer.json")
    file.write_text(file.read_text().replace('"w1"', '"บัตรหาย"').replace('"w2"', '"โอนเงิน"'))
    with pytest.raises(UserError, match=r"cannot read .* Use sentence-transformers/paraphrase"):
        Index.build("index", thai, model="encoder")
    Path("faq.csv").write_text("question,answer\n" + "".join(f"w1,{t}\n" for t in thai.values()))
    assert "Thai" in refusal(capsys, COIL, model_name_or_path="encoder", train_file="faq.csv")
    monkeypatch.setattr(building, "SENTENCE_ENCODER", "encoder")
    monkeypatch.setattr(building, "MULTILINGUAL", "thai")
    index = Index.build("other", ({"id": name, "text": text} for name, text in thai.items()))
    assert index.search("โอนเงิน")[0].id == "b"
    assert Index("other", model="thai")


def test_the_snippet_has_the_lines_that_matched_as_they_were(encoder):
    rows = [f"filler {n}" for n in range(9)] + ["def pay():", "\tif  refund:", "        go()"]
    lines = snippet(
        Passage("a", "\n".join(["Top", *rows, *rows[:9]]), heading="Top"), {"refund": 1}
    )
    assert lines[:2] == ["        if  refund:", "        go()"]
    rows = {str(n): f"w1 {text}" for n, text in enumerate(sentences(60, longest=5))}
    index = Index.build("index", rows | {"x": "w1 w118"}, model="encoder")
    [hit] = index.search("w1 w118", 1)
    assert list(index.matched_tokens("w1 w118", hit)) == ["w118", "w1"]
    assert list(index.matched_tokens("w1 w118", hit, common=False)) == ["w118"]


def test_a_qdrant_server_gets_indexes_and_its_refusal_is_reported(index, capsys):
    requests = []
    refused = []

    class Qdrant(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.partition("?")[0].removeprefix("/collections/index")
            requests.append((self.command, path, json.loads(body or "{}")))
            result = {"/exists": {"exists": False}, "": True}.get(path, {"status": "completed"})
            status = "ok" if (self.command, path) not in refused else {"error": "disk is full"}
            self.send_response(200 if status == "ok" else 400)
            self.end_headers()
            self.wfile.write(json.dumps({"result": result, "status": status}).encode())

        do_GET = do_PUT = do_DELETE = answer
        log_message = staticmethod(lambda *_: None)

    common = {"text": "w1", "year": 2024, "my tags": ["a"], "heading": 3}
    rare = {f"field{number}": number for number in range(120)}
    index.add([{"id": "x", **rare, **common}, {"id": "y", **common}])
    with HTTPServer(("127.0.0.1", 0), Qdrant) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"index_dir": "index", "qdrant_url": f"127.0.0.1:{server.server_port}"}
        assert run_here(SEARCH, "export", **options) == 0
        refused.append(("PUT", ""))
        assert "disk is full" in refusal(capsys, SEARCH, "export", **options)
        server.shutdown()
    kinds = {b["field_name"]: b["field_schema"] for _, path, b in requests if path == "/index"}
    assert kinds.items() >= {"path": "keyword", "year": "integer", '"my tags"': "keyword"}.items()
    assert len(kinds) == 100
    assert kinds["id"] == "keyword"
    assert not kinds.keys() & {"text", "line_start", "line_end"}
    paths = [path for _, path, _ in requests]
    assert "/index" not in paths[paths.index("/points") :]
    assert ("DELETE", "", {}) in requests
    assert not Path(options["qdrant_url"]).exists()


def test_german_documents_get_the_multilingual_model(encoder, tiny_model, monkeypatch):
    save_sentence_encoder("multilingual", tiny_model())
    monkeypatch.setattr(building, "SENTENCE_ENCODER", "encoder")
    monkeypatch.setattr(building, "MULTILINGUAL", "multilingual")
    write_whole(Path("docs/a.md"), "Meine Karte wurde gestern gestohlen, bitte sperren Sie diese.")
    write_whole(Path("docs/b.md"), "Wie kann ich mein Passwort und meine Adresse wieder aendern?")
    Index.build("index", docs_dir="docs")
    assert json.loads(Path("index/byolkit.json").read_text())["model_name"] == "multilingual"
