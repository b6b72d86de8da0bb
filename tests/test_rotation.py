import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from byolkit import rotate_checkpoints
from byolkit.core.atomic import recover, whole_file, whole_folder, write_whole


def make(folder, steps):
    for age, step in enumerate(steps):
        (folder / f"checkpoint-{step}").mkdir()
        os.utime(folder / f"checkpoint-{step}", (1000 + age, 1000 + age))


def names(folder):
    return {path.name for path in folder.iterdir()}


@given(
    st.lists(st.integers(0, 2000), unique=True, max_size=8),
    st.integers(0, 5),
    st.sampled_from(["step", "mtime"]),
    st.integers(0, 2),
)
def test_the_newest_and_the_protected_stay(steps, keep, by, protected):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make(folder, steps)
        protect = [folder / f"checkpoint-{step}" for step in steps[:protected]]
        removed = rotate_checkpoints(name, keep=keep, by=by, protect=protect)
        staying = (sorted(steps) if by == "step" else steps)[-keep:] + steps[:protected]
        assert names(folder) == {f"checkpoint-{step}" for step in staying}
        assert len(removed) == len(steps) - len(set(staying))


def test_only_checkpoint_folders_are_touched(tmp_path):
    make(tmp_path, [1, 2, 3, "best", "2-old"])
    (tmp_path / "checkpoint-0").write_text("a file")
    rotate_checkpoints(tmp_path, keep=1, protect=["checkpoint-1"])
    assert names(tmp_path) == {f"checkpoint-{name}" for name in (0, 1, 3, "best", "2-old")}


@pytest.mark.parametrize("arguments", [{"keep": -1}, {"keep": 1, "by": "size"}])
def test_impossible_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        rotate_checkpoints(".", **arguments)


def test_a_folder_that_was_being_replaced_comes_back(tmp_path, monkeypatch):
    best = tmp_path / "best"
    with whole_folder(best) as staging:
        (staging / "weights").write_text("old")
    rename = Path.rename

    def die_before_the_new_one_is_in_place(path, to):
        if to == best:
            raise KeyboardInterrupt
        return rename(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", die_before_the_new_one_is_in_place)
        with pytest.raises(KeyboardInterrupt), whole_folder(best) as staging:
            (staging / "weights").write_text("new")
    recover(tmp_path)
    assert names(tmp_path) == {"best"}
    assert (best / "weights").read_text() == "old"


def test_a_replacement_that_fails_again_still_has_the_old_folder(tmp_path):
    (tmp_path / ".best.byolkit-replaced").mkdir()
    (tmp_path / ".best.byolkit-replaced/weights").write_text("old")
    with pytest.raises(KeyError), whole_folder(tmp_path / "best"):
        raise KeyError
    assert (tmp_path / "best/weights").read_text() == "old"


def test_tidying_up_spares_a_file_that_is_being_written(tmp_path):
    (tmp_path / ".dead.byolkit-partial").write_text("half")
    with whole_file(tmp_path / "vectors") as staging:
        staging.write_text("whole")
        recover(tmp_path)
    assert names(tmp_path) == {"vectors"}


def test_a_private_file_stays_private_when_it_is_written_again(tmp_path):
    (tmp_path / "labels").touch(0o600)
    write_whole(tmp_path / "labels", "new")
    assert (tmp_path / "labels").stat().st_mode & 0o777 == 0o600
