import bz2
import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripts import real_data

from byolkit.core import lines
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.readers import json_values
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows
from byolkit.readers.trec import read_qrels

TEXT = Column(("text",), "--text_column")
SCORED = [Column(("sentence1",)), Column(("sentence2",)), Column(("score",), kind="number")]
TEXTS = ["Un café, s’il vous plaît.", "NA", "007", 'She said "no"; twice.', "null"]  # noqa: RUF001


def read(name, content, columns=(TEXT,), **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = [row.values for row in read_rows([Path(name)], columns, **settings)]
    return [row[0] for row in rows] if len(columns) == 1 else rows


def table(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
FORMS = {
    "a.txt": "\n".join(TEXTS),
    "a.raw": "\r".join(TEXTS) + "\r",
    "a.csv": table(ROWS),
    "A.CSV": table([["ID", " Text "], *ROWS[1:]], delimiter=";"),
    "tabs.csv": table(ROWS, delimiter="\t"),
    "titled.csv": "sep=;\nMy export;\n;\n"
    + table([*ROWS[:3], [], ["", ""], *ROWS[3:]], delimiter=";"),
    "joined.csv": table(ROWS[:3]) + table([ROWS[0], *ROWS[3:]]),
    "one.csv": table([[text] for text in ["text", *TEXTS]]),
    "one-titled.csv": table([[text] for text in ["My export", "", "text", *TEXTS]]),
    "one-marked.csv": "sep=,\n" + table([[text] for text in ["text", *TEXTS]]),
    "unnamed-notes.csv": table([["id", "text", ""], *([*row, "1"] for row in ROWS[1:])]),
    "one-semicolon.csv": table([[text] for text in ["text", *TEXTS]], delimiter=";"),
    "one-headless.csv": table([[text] for text in TEXTS]),
    "bare.tsv": "".join(f"{number}\t{text}\n" for number, text in ROWS),
    "quoted.tsv": table(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": "\n\n".join(json.dumps({"Text": text}, ensure_ascii=False) for text in TEXTS),
    "lines.json": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "wrapped-strings.json": json.dumps({"data": TEXTS}, indent=1),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_every_form_in_every_encoding_gives_the_clean_result(encoding):
    for name, content in FORMS.items():
        assert read(name, content.encode(encoding)) == TEXTS, name
        assert read(f"{name}.gz", gzip.compress(content.encode(encoding))) == TEXTS, name


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "mały żółw śpi"),
        ("cp1254", "Teşekkürler, kartım yok"),  # noqa: RUF001
        ("cp1250", "Erdős és Győr"),
        ("cp1252", "Call Mr Peña: I don’t have £5 – or 5"),  # noqa: RUF001
        ("cp1251", "Привет, мир"),
        ("cp1253", "καλημέρα κόσμε"),
        ("cp1254", "ığdır şehri çok güzel"),  # noqa: RUF001
        ("shift_jis", "こんにちは世界"),
        ("gbk", "怎样重置密码"),
        *(("cp1252", text) for text in ("naïve", "così è più", "price 5 €", "déjà vu", "på øen")),
    ],
)
def test_a_code_page_is_read_and_named_once_however_late_it_shows(encoding, text, capsys):
    rows = "".join(f"{number},plain\n" for number in range(30_000))
    assert read("a.csv", f'id,text\n{rows}0,"{text}"\n'.encode(encoding))[-1] == text
    assert capsys.readouterr().err.count("is not UTF-8, and is read as") == 1


def test_an_empty_cell_keeps_its_row_in_a_table_of_one_column():
    assert read("a.csv", table([["text"], ["A b."], [""], [], ["C d."]])) == ["A b.", "", "C d."]


def test_the_content_tells_the_compression_and_control_codes_are_text():
    assert read("unpacked.txt.gz", b"one\ntwo\n") == ["one", "two"]
    assert read("packed.txt", gzip.compress(b"one\ntwo\n")) == ["one", "two"]
    assert read("log.txt", b"\x1b[31mred\x1b[0m\n") == ["\x1b[31mred\x1b[0m"]


def test_bz2_and_parquet():
    assert read("quick.txt.bz2", bz2.compress(b"text", 1)) == ["text"]
    assert read("a.csv.bz2", bz2.compress(FORMS["a.csv"].encode())) == TEXTS
    pq.write_table(pa.table({"id": range(6), "TEXT": [*TEXTS, None]}), "a.parquet")
    assert read("b.parquet", Path("a.parquet").read_bytes()) == [*TEXTS, ""]


def test_rows_know_their_lines():
    Path("a.csv").write_text('text,id\n"two\nlines",1\n\nnext,2\n')
    Path("a.json").write_text('[\n{"text":\n"a"},\n\n{"text": "b"}]')
    places = [row.place for row in read_rows([Path("a.csv"), Path("a.json")], [TEXT])]
    assert places == [
        "a.csv, line 2",
        "a.csv, line 5",
        "a.json, line 1, item 1",
        "a.json, line 1, item 2",
    ]


def test_bare_quotes_in_a_tsv_stay_and_swallow_no_row():
    texts = ['"Opens here', 'and closes here"', '"Whole"', '5" nail']
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


@pytest.mark.parametrize(
    "content",
    [
        'a b,"c, d",2.5\ne f,g h,4\n',
        "a b;c, d;2,5\ne f;g h;4\n",
        "Score\tSentence 1\tSentence 2\n2.5\ta b\tc, d\n4\te f\tg h\n",
        "Satz A;Satz B;Wert\na b;c, d;2,5\ne f;g h;4\n",
        "A title;;\n\na b;c, d;2,5\ne f;g h;4,0\n",
    ],
)
def test_scored_pairs_with_or_without_a_header(content):
    assert read("s.csv", content, SCORED, by_position=True) == [
        ("a b", "c, d", 2.5),
        ("e f", "g h", 4),
    ]


def test_a_first_row_without_a_score_is_no_header():
    with pytest.raises(UserError, match="line 1, column 'score': 'NaN' is not a number"):
        read("s.csv", "A text.,Its twin.,NaN\nMore.,Again.,1\n", SCORED, by_position=True)


def test_a_first_row_with_a_gap_is_no_title():
    with pytest.raises(UserError, match="line 1, column 'score': an empty cell"):
        read("s.csv", "A text.,Its twin.,\nMore.,Again.,1\nOne.,Two.,2\n", SCORED, by_position=True)


def test_columns_by_number():
    columns = [TEXT, Column(("pair",), "--pair_column", "2")]
    assert read("a.tsv", "One.\tEins.\nTwo.\tZwei.\n", columns) == [
        ("One.", "Eins."),
        ("Two.", "Zwei."),
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            "id,body\n1,a\n",
            "line 1: no column 'text'; there are 'id', 'body'. Choose one with --text_column",
        ),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "a.csv, line 3: 3 cells where the table has 2"),
        ("a.csv", "id,text\n1,a\n2\n", "a.csv, line 3: 1 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a cell opens with a quote"),
        ("a.csv", "apple\npear\n", "say that there is none: --text_column 1"),
        (
            "a.tsv",
            "A sentence that is rather long, really.\tIts twin.\n",
            "number with --text_column",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "a.jsonl, line 2: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "a.jsonl, line 2: no column 'text'"),
        ("a.jsonl", '{"text": ["a"]}\n', "holds a list, not a text"),
        ("a.jsonl", "17\n", "line 1: not a JSON object"),
        ("a.json", '[{"text": "a"},', "a.json, line 1: broken JSON"),
        ("a.json", '{"a":' * 200_000, "nested too deeply"),
        ("a.txt", "café\n".encode() + "café\n".encode("cp1252"), "a.txt, line 2: not UTF-8"),
        ("a.txt", "Привет, мир".encode() + b"\xd0", "Save it as UTF-8"),
        ("a.txt", "The first line.\nPadded\0\n", "a.txt, line 2: holds a NUL byte"),
        ("a.ods", b"PK\x03\x04rest", "not a text file"),
        ("a.xlsx", b"PK\x03\x04rest", "cannot be read as a workbook"),
        ("a.txt.gz", gzip.compress(b"text\n" * 1000, mtime=0)[:-12], "cut short or damaged"),
        ("a.parquet", b"PAR1 cut", "not a whole parquet file"),
        (
            "a.txt",
            "ok\n" + "x" * (lines.MAX_LINE_CHARACTERS + 9),
            "line 2: longer than a line may be",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_names_the_place_and_the_cause(name, content, expected):
    with pytest.raises(UserError) as error:
        read(name, content)
    assert expected in str(error.value)


def test_json_500_levels_deep_is_read_and_an_endless_value_is_refused(monkeypatch):
    assert read("a.jsonl", '{"text": "a", "b": ' + "[" * 499 + "]" * 499 + "}") == ["a"]
    monkeypatch.setattr(json_values, "MAX_DOCUMENT_CHARACTERS", 2_000_000)
    with pytest.raises(UserError, match="longer than a line may be"):
        read("a.json", '{"text": "' + "x" * 5_000_000)
    with pytest.raises(UserError, match="longer than JSON may be"):
        read("a.json", "[\n" + f'"{"x" * 999}",\n' * 5_000)


def test_a_folder_is_read_in_path_order_without_its_strays():
    for name in ["d/b.txt", "d/a/c.txt", "d/.hidden.txt", "d/README.md", "d/.git/x"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")
    Path("d/logo.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("d/a/loop").symlink_to("..")
    assert find_data_files("d", "--f") == [Path("d/a/c.txt"), Path("d/b.txt")]
    assert find_data_files("d/*.txt", "--f") == [Path("d/b.txt")]
    with pytest.raises(
        UserError, match=r"--f: there is no file or folder d/b.tx. Did you mean b.txt"
    ):
        find_data_files("d/b.tx", "--f")


CELLS = st.text('ab é,;\t"\n|', min_size=1, max_size=12).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(rows, separator):
    content = table([("text", "other"), *rows], delimiter=separator)
    assert read("a.csv", content, [TEXT, Column(("other",))]) == rows


@given(st.lists(st.text(max_size=30), max_size=8), st.sampled_from([None, 0, 2]), st.booleans())
def test_json_is_read_back_as_a_list_or_as_one_value_after_another(texts, indent, is_list):
    rows = [{"n": 1.5e3, "ok": False, "text": text} for text in texts]
    content = "\n".join(json.dumps(value, indent=indent) for value in ([rows] if is_list else rows))
    assert read("a.json", content) == [text.strip() for text in texts]


@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [
        ("wikitext2/wiki.valid.raw", [None], 3760),
        ("sentences/wiki.txt", [None], 29958),
        ("sentences/wiki-pairs.tsv", ["1", "2"], 15000),
        ("sentences/caption-pairs.tsv", ["1", "2"], 28400),
        ("sentences/nli.tsv", ["sentence1", "sentence2"], 11191),
        ("mrpc/train.tsv", ["#1 String", "#2 String"], 3668),
        ("sst2/dev.tsv", ["sentence"], 872),
        ("scifact/corpus.jsonl", [None], 5183),
        ("stsb/train.csv", ["1", "2"], 5749),
    ],
)
def test_public_data_sets_have_their_published_sizes(name, columns, count):
    numbered = [Column(("text",), given=given) for given in columns]
    assert sum(1 for _ in read_rows([real_data(name)], numbered)) == count


@pytest.mark.parametrize("header", ["", "query-id\tcorpus-id\tscore\n"])
@pytest.mark.parametrize("grade", ["NaN", "n/a"])
def test_a_first_judgment_without_a_grade_is_no_header(header, grade):
    Path("a.tsv").write_text(f"{header}q1\td1\t{grade}\nq1\td2\t1\n")
    with pytest.raises(UserError, match="is not a number"):
        read_qrels("a.tsv", "--qrels_file")
