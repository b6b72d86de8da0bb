import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from support.models import sentences, tiny_tokenizer
from support.scripts import TEXT, import_script

from byolkit.text.corpus import Corpus
from byolkit.tokens.tokenizing import TextTokenizer

Options = import_script(TEXT).Options


def load(max_length=8, **options):
    tokenizer = TextTokenizer(tiny_tokenizer().backend_tokenizer, max_length)
    return Corpus(Options(cache_dir="cache", **options)).load(tokenizer)


def everything(examples):
    return examples.take(range(len(examples)))


def test_long_texts_are_split_evenly_and_blank_lines_counted():
    Path("a.txt").write_bytes(b"w0 w1 w2 w3 w4 w5 w6 w7\r\n\r\n  \t\r\nw9\r\n")
    data = load(train_file="a.txt", eval_file="a.txt")
    ids = [example["first"] for example in everything(data.train)]
    assert ids == [[0, 5, 6, 7, 8, 2], [0, 9, 10, 11, 12, 2], [0, 14, 2]]
    assert "2 blank rows skipped; 1 long texts split" in data.summary["data"]


def test_long_pairs_are_cut_and_counted():
    Path("a.csv").write_text("text,twin\nw0 w1 w2 w3 w4 w5 w6 w7,w9\nw1,\n")
    data = load(train_file="a.csv", eval_file="a.csv", pair_column="twin")
    assert everything(data.train) == [
        {"first": [0, 5, 6, 7, 8, 9, 10, 2], "second": [0, 14, 2]},
        {"first": [0, 6, 2], "second": None},
    ]
    assert "1 long pairs cut; 1 rows without a second text" in data.summary["data"]


def test_the_cache_knows_data_by_content(monkeypatch):
    Path("a.txt").write_text("\n".join(sentences(30)))
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences(30)))
    first = load(train_file="a.txt").train
    assert load(train_file="a.jsonl").train.fingerprint == first.fingerprint
    assert load(train_file="a.txt", max_length=9).train.fingerprint != first.fingerprint

    shutil.move("a.txt", "moved.txt")
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "_rows", None)
        assert everything(load(train_file="moved.txt").train) == everything(first)
    Path("moved.txt").write_text("\n".join(sentences(30, seed=1)))
    assert everything(load(train_file="moved.txt").train) != everything(first)


def test_a_damaged_cache_is_made_again(capsys):
    Path("a.txt").write_text("\n".join(sentences(30)))
    expected = everything(load(train_file="a.txt").train)
    [file] = Path("cache").glob("*/rows.arrow")
    file.write_bytes(file.read_bytes()[:900])
    assert everything(load(train_file="a.txt").train) == expected
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_folder_uses_its_validation_split(streaming):
    Path("set").mkdir()
    for split, words in {"train": "w0", "validation": "w1", "test": "w2"}.items():
        Path(f"set/{split}.jsonl").write_text(json.dumps({"text": words}) + "\n")
    data = load(dataset_name="set", streaming=streaming)
    train = list(data.train.read()) if streaming else everything(data.train)
    assert [example["first"] for example in train + everything(data.evaluation)] == [
        [0, 5, 2],
        [0, 6, 2],
    ]


def test_a_stream_never_trains_on_what_it_holds_out():
    Path("a.txt").write_text("\n".join(f"w{number}" for number in range(100)))
    data = load(train_file="a.txt", streaming=True)
    ids = [example["first"][1] for example in everything(data.evaluation) + list(data.train.read())]
    assert (len(data.evaluation), ids) == (5, list(range(5, 105)))


def test_ten_times_the_corpus_allocates_no_more():
    peaks = []
    for count in (30, 3000, 30_000):  # the first only loads modules
        Path("a.txt").write_text("\n".join(sentences(count)))
        tracemalloc.start()
        load(train_file="a.txt", max_length=64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
