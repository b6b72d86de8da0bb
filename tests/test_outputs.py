"""Nothing that a command writes or prints destroys something else."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save
from support.scripts import EMBED, SCRIPTS, SEARCH, refusal, run_here, started, wait_for

from byolkit.core import atomic
from byolkit.core.atomic import whole_file, whole_folder, write_whole
from byolkit.core.console import say, warn
from byolkit.core.errors import UserError, plain_errors
from byolkit.core.outputs import check_output, is_unedited, output_file
from byolkit.core.paths import find_files, would_match
from byolkit.formats.outputs import ANSERINI_EXPORT, CLASSIFIER, LABEL_TABLE, SEARCH_RESULTS

CLASSIFY = SCRIPTS / "classify.py"

RELEASED_TABLE = b"id,label,score,guess,runner_up,text\r\n1,a,0.910000,a,b,w1 w2\r\n"


def write(path, content, kind=LABEL_TABLE):
    check_output(Path(path), kind, "--output", {})
    with output_file(Path(path), kind) as staging:
        staging.write_bytes(content)


@pytest.mark.parametrize(
    ("words", "options", "expected"),
    [
        ([EMBED], {"input": "p.names.txt", "output": "p.npy"}, "overwrite p.names.txt"),
        ([EMBED], {"input": ".", "output": "p.npy"}, "overwrite p.names.txt"),
        ([SEARCH, "search"], {"queries_file": "p.names.txt", "output": "link"}, "overwrite"),
        ([SEARCH, "search"], {"query": "w1", "output": "p.names.txt"}, "did not write"),
        ([SEARCH, "export"], {"queries_file": "p.*", "output": "./p.names.txt"}, "overwrite"),
        ([SEARCH, "export"], {"output": "."}, "is a folder"),
        ([SEARCH, "export"], {"output": "pipe"}, "is a pipe"),
        ([SEARCH, "export"], {"output": "link/below"}, "not a writable folder"),
        ([CLASSIFY], {"labels_file": __file__, "save_classifier": "link"}, "did not write"),
        ([CLASSIFY], {"labels_file": __file__, "input": ".", "output": "a.csv"}, "inside --input"),
    ],
)
def test_an_output_that_is_not_free_is_refused_at_once(words, options, expected, capsys):
    Path("p.names.txt").write_text("mine")
    Path("link").symlink_to("p.names.txt")
    os.mkfifo("pipe")
    absent = {"index_dir": "none"} if SEARCH in words else {"model": "none"}
    assert expected in refusal(capsys, *words, **options, **absent)


def test_only_our_own_unedited_output_of_the_same_kind_is_replaced():
    write("a.csv", b"first")
    write("a.csv", RELEASED_TABLE)
    with pytest.raises(UserError, match="did not write"):
        write("a.csv", b"weights", CLASSIFIER)
    edit = RELEASED_TABLE.replace(b"1,a,", b"1,b,")
    Path("a.csv").write_bytes(edit)
    with pytest.raises(UserError, match="was edited"):
        write("a.csv", b"third")
    assert Path("a.csv").read_bytes() == edit
    assert not list(Path().glob(".previous*"))


def test_an_edit_during_the_run_is_kept(capsys):
    write("a.csv", b"first")
    with output_file(Path("a.csv"), LABEL_TABLE) as staging:
        Path("a.csv").write_text("my edit")
        staging.write_text("second")
    assert Path(".previous-1-a.csv").read_text() == "my edit"
    assert ".previous-1-a.csv" in capsys.readouterr().err


def test_a_kill_between_the_record_and_the_file_leaves_it_ours(monkeypatch):
    write("a.csv", b"first")
    replace = Path.replace

    def dying(staging, path):
        if path.name == "a.csv":
            raise KeyboardInterrupt
        return replace(staging, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        write("a.csv", b"second")
    assert (Path("a.csv").read_text(), is_unedited(Path("a.csv"), LABEL_TABLE)) == ("first", True)


@pytest.mark.parametrize(
    ("kind", "content", "is_ours"),
    [
        (LABEL_TABLE, RELEASED_TABLE, True),
        (LABEL_TABLE, RELEASED_TABLE.replace(b"0.910000", b"0.91"), False),  # saved by Excel
        (LABEL_TABLE, b"id,text,label,purpose\r\n1,w1,,fit\r\n", False),
        (CLASSIFIER, save({}, dict.fromkeys(["format_version", "labels", "encoder"], "1")), True),
        (CLASSIFIER, save({"weight": np.zeros(2)}, {"format": "pt"}), False),
        (CLASSIFIER, b"text,label\nw1,a\n", False),
        (SEARCH_RESULTS, b"q1 Q0 p7 1 2.5 byolkit\n", True),
        (SEARCH_RESULTS, b"q1 Q0 p7 1 2.5 anserini\n", False),
        (SEARCH_RESULTS, b'[\n{"query": "a", "rank": 1, "id": "p"}\n]\n', True),
        (SEARCH_RESULTS, b"# A document\n", False),
        (ANSERINI_EXPORT, b"q1\t" + b"w1 " * 30 + b"w2\n", True),
        (ANSERINI_EXPORT, b"q1\twhere is my parcel\n", False),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_earlier_releases_output_is_written_again_and_kept(kind, content, is_ours):
    Path("out").write_bytes(content)
    with nullcontext() if is_ours else pytest.raises(UserError, match="did not write"):
        write("out", b"new", kind)
    assert Path(".previous-1-out" if is_ours else "out").read_bytes() == content


@pytest.mark.parametrize(
    "pattern",
    ["in", "link", "in/*.csv", "in/*.txt", "*/*.csv", "i*", "**/*.csv", "in/**", "in/a.*"],
)
@pytest.mark.parametrize("output", ["in/b.csv", "in/c/b.csv", "b.csv", "in/.b.csv", "input/b.csv"])
def test_an_output_lies_inside_an_input_just_if_that_would_read_it(pattern, output):
    for name in ("in/a.csv", "in/a.txt"):
        write_whole(Path(name), "w1")
    Path("link").symlink_to("in")
    predicted = would_match(pattern, Path(output))
    write_whole(Path(output), "w2")
    assert predicted == any(file.samefile(output) for file in find_files(pattern, "--input"))


def test_vectors_in_the_inputs_folder_are_not_embedded_the_next_time(tiny_model):
    write_whole(Path("docs/a.txt"), "w1\n" + "w2 " * 50_000 + "\n" + "w2 " * 200)
    for _ in range(2):
        options = {"input": "docs", "output": "docs/vectors.npy", "num_threads": 1}
        assert run_here(EMBED, model=tiny_model(), **options) == 0
        _, long, short = np.load("docs/vectors.npy")
        np.testing.assert_allclose(long, short, atol=1e-6)
        for record in Path("docs").glob(".*record"):  # as 0.3 left its vectors
            record.unlink()


def test_a_link_stays_and_a_second_writer_is_refused():
    Path("link").symlink_to("file")
    with whole_file(Path("link")) as staging:
        staging.write_text("first")
        with pytest.raises(UserError, match="another process is writing"):
            write_whole(Path("file"), "second")
    assert (Path("link").is_symlink(), Path("file").read_text()) == (True, "first")


def test_a_killed_writers_cache_entry_goes_and_a_living_ones_stays():
    code = """if True:
        import pathlib, time
        from byolkit.core.atomic import whole_folder
        with whole_folder(pathlib.Path("cache/theirs"), shared=True) as staging:
            (staging / "half").touch()
            time.sleep(60)
    """

    def partial_entries_after_writing(name):
        with whole_folder(Path("cache", name), shared=True):
            pass
        return len(list(Path("cache").glob(".*")))

    with started([sys.executable, "-c", code]) as process:
        wait_for(lambda: any(Path("cache").glob(".*/half")), process)
        assert partial_entries_after_writing("first") == 1
    assert partial_entries_after_writing("second") == 0


def test_a_cache_entry_that_is_being_synced_is_not_taken_for_a_leftover(monkeypatch):
    sync = atomic._sync

    def sync_while_another_writer_tidies_up(path):
        monkeypatch.setattr(atomic, "_sync", sync)
        with whole_folder(Path("cache/theirs"), shared=True):
            pass
        sync(path)

    monkeypatch.setattr(atomic, "_sync", sync_while_another_writer_tidies_up)
    with whole_folder(Path("cache/ours"), shared=True) as staging:
        (staging / "rows").write_text("whole")
    assert Path("cache/ours/rows").read_text() == "whole"


def test_a_users_text_cannot_command_the_terminal_or_forge_a_line(capsys):
    name = "a\x1b[2J\r\udcff\nerror: forged"
    warn(name)
    with pytest.raises(SystemExit), plain_errors():
        raise UserError(name)
    say("two\nlines\x1b")
    shown = r"a\x1b[2J\r\udcff\nerror: forged"
    assert tuple(capsys.readouterr()) == (
        "two\nlines\\x1b\n",
        f"warning: {shown}\nerror: {shown}\n",
    )


def test_work_goes_on_when_the_reader_of_its_output_has_ended():
    code = "from byolkit.core.console import say; say('a'); say('b'); open('saved', 'w')"
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.run([sys.executable, "-c", code], stdout=writing).returncode == 0
    os.close(writing)
    assert Path("saved").exists()
