"""Nothing that a command writes or prints destroys something else."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.scripts import EMBED, SEARCH, refusal, run_here, started, wait_for

from byolkit.core.atomic import whole_file, whole_folder, write_whole
from byolkit.core.console import say, warn
from byolkit.core.errors import UserError, plain_errors


@pytest.mark.parametrize(
    ("words", "options", "expected"),
    [
        ([EMBED], {"input": "p.names.txt", "output": "p.npy"}, "overwrite p.names.txt"),
        ([EMBED], {"input": ".", "output": "p.npy"}, "overwrite p.names.txt"),
        ([SEARCH, "search"], {"queries_file": "p.names.txt", "output": "link"}, "overwrite"),
        ([SEARCH, "export"], {"queries_file": "p.*", "output": "./p.names.txt"}, "overwrite"),
        ([SEARCH, "export"], {"output": "."}, "is a folder"),
        ([SEARCH, "export"], {"output": "pipe"}, "is a pipe"),
    ],
)
def test_an_output_that_is_not_free_is_refused_at_once(words, options, expected, capsys):
    Path("p.names.txt").write_text("mine")
    Path("link").symlink_to("p.names.txt")
    os.mkfifo("pipe")
    absent = {"model": "none"} if words == [EMBED] else {"index_dir": "none"}
    assert expected in refusal(capsys, *words, **options, **absent)


def test_vectors_in_the_inputs_folder_are_not_embedded_the_next_time(tiny_model):
    write_whole(Path("docs/a.txt"), "w1\n" + "w2 " * 50_000 + "\n" + "w2 " * 200)
    for _ in range(2):
        options = {"input": "docs", "output": "docs/vectors.npy", "num_threads": 1}
        assert run_here(EMBED, model=tiny_model(), **options) == 0
        _, long, short = np.load("docs/vectors.npy")
        np.testing.assert_allclose(long, short, atol=1e-6)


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
