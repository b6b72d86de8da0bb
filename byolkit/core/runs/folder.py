"""The run folder: claiming it, finding where the run goes on, and writing to it.

Whatever a run would replace and cannot write again is moved to `set-aside-N/`.
"""

import json
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from byolkit.checkpoints import checkpoint_step, list_checkpoints, rotate_checkpoints
from byolkit.core.atomic import disk_errors, recover, unused_path, whole_folder, write_whole
from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.lock import LOCK, FolderLock
from byolkit.core.manifests import MANIFEST, DamagedError, read_manifest, write_manifest
from byolkit.core.runs import checkpoints
from byolkit.core.runs.checkpoints import Progress, Writer, files_in, read_progress, texts_in
from byolkit.core.runs.hardware import describe_environment
from byolkit.core.runs.log import strict_json
from byolkit.core.runs.resuming import Request
from byolkit.formats.models import (
    BASE_MODEL_FOLDER,
    CHECKPOINT_MANIFEST,
    best_manifest,
    best_model,
    named_checkpoint,
)

_ENVIRONMENT = "environment.json"
_REWOUND_TO = ".byolkit-rewound-to"
_WRITTEN_BY_A_RUN = ("config.yaml", _ENVIRONMENT, "metrics.jsonl", "results.json", "best", "model")


class RunFolder:
    """Held by the main process. Nothing that is in the folder changes before `begin`."""

    def __init__(self, script: Path, request: Request) -> None:
        self._script, self.request, self._progress = script, request, Progress()
        self._checkpoint: Path | None = None
        self._lock: FolderLock | None = None
        self._outdated: list[Path] = []
        self._rewinding_to: str | None = None

    def open(
        self, output_dir: str | None, named: str | None, *, trains: bool
    ) -> tuple[Path, Path | None, Progress]:
        """The folder, the checkpoint to go on from if there is one, and its counters."""
        self.path = Path(output_dir or _default_folder(self._script)).expanduser()
        self._is_new = not (output_dir and self.path.exists())
        if trains:
            self._refuse_foreign_files()
            self._lock = FolderLock(self.path)
            try:
                self._find_checkpoint(named)
                if self._checkpoint:
                    self.request.check_resumes(self._checkpoint)
            except UserError:
                self.close()
                raise
        elif named:
            self._take(named_checkpoint(named))
        return self.path, self._checkpoint, self._progress

    def has_finished(self, total_steps: int) -> bool:
        """Raises if it has, and is asked for other work."""
        resumable = self._checkpoint is not None
        has_steps_left = self._rewinding_to or (resumable and self._progress.step < total_steps)
        if has_steps_left or not (self.path / "results.json").exists():
            return False
        self.request.check_finished(self.path, self._progress.data, resumable=resumable)
        return True

    def begin(self, hardware: Mapping[str, str], leading: str | None) -> dict[str, Any]:
        """Make the folder describe the run that starts or goes on. Returns `best/`'s manifest."""
        path, best, environment = self.path, best_manifest(self.path), self.path / _ENVIRONMENT
        # First, because this file is what marks the folder as a run's.
        write_whole(environment, strict_json(describe_environment(self._script, hardware), 2))
        if not self._checkpoint:  # an earlier start may have had other options
            is_replaced_at_once = leading and best.get("step") == 0
            self._outdated += [path / "model"] + [path / "best"] * (not is_replaced_at_once)
        elif not best:
            self._outdated.append(path / "best")
        if read_manifest(path / BASE_MODEL_FOLDER).get("beats"):  # a model that is about to change
            self._outdated.append(path / BASE_MODEL_FOLDER)
        source, copy = self._script.read_text(encoding="utf-8"), path / self._script.name
        if copy.exists() and copy.read_text(encoding="utf-8") != source:
            warn(f"{self._script} has changed since this run last started.")
            self._outdated.append(copy)
        with disk_errors(path):
            self._set_aside(self._outdated)
            if self._rewinding_to:
                self._inherit_best()
                write_whole(path / _REWOUND_TO, self._rewinding_to)
            (path / "results.json").unlink(missing_ok=True)
        write_whole(path / "config.yaml", self.request.config())
        if not copy.exists():
            write_whole(copy, source)
        return best_manifest(path) if self._checkpoint else {}

    def save_checkpoint(self, step: int, writers: Sequence[Writer], keep: int) -> None:
        path = self.path / f"checkpoint-{step}"
        checkpoints.write_checkpoint(path, self._progress, self.request.config(), writers)
        spared = [old for old in list_checkpoints(self.path) if not checkpoints.is_only_ours(old)]
        rotate_checkpoints(self.path, keep=keep, protect=[path, *spared])

    def save_model(self, name: str, writers: Sequence[Writer], **facts: Any) -> None:
        path = self.path / name
        with whole_folder(path) as staging:
            for write in writers:
                write(staging)
            manifest = {"kind": "model", **read_manifest(staging), "step": self._progress.step}
            texts = {name: own for name, own in texts_in(staging).items() if name != MANIFEST}
            write_manifest(staging, **manifest, **facts, checksums=texts)
            if files_in(path) - files_in(staging) or _was_edited(path):
                self._set_aside([path])

    def finish(self, writers: Sequence[Writer], results: Mapping[str, Any]) -> None:
        """The model notes what the run read, for a later launch that finds no checkpoint."""
        inputs = self._progress.data | self.request.scored_files()
        self.save_model("model", writers, inputs=inputs)
        write_whole(self.path / "results.json", strict_json(results, 2))

    def save_evaluation(self, results: Mapping[str, Any]) -> Path:
        """results.json marks a run as finished, so an evaluation beside other files avoids it."""
        path = self.path / "results.json"
        if any(self.path.glob("*")):
            path = unused_path(self.path, "evaluation-{}.json")
        write_whole(path, strict_json(results, 2))
        return path

    def record_reevaluation(self, model: Path, start: Sequence[Writer]) -> None:
        """If the run's own best model was scored, the run keeps a `start` that beat it."""
        is_own = model.parent.resolve() == self.path.resolve()
        step = (
            checkpoint_step(model)
            if (model / CHECKPOINT_MANIFEST).exists()
            else read_manifest(model).get("step")
        )
        best, kept = best_model(self.path)[0], self.path / BASE_MODEL_FOLDER
        if not (is_own and step == read_manifest(best).get("step")):
            return
        if start:
            without_card = [*start, lambda folder: (folder / "README.md").unlink()]  # of its rival
            self._progress.step = 0
            self.save_model(BASE_MODEL_FOLDER, without_card, beats=best.name)
        elif read_manifest(kept).get("beats"):
            self._set_aside([kept])

    def close(self) -> None:
        """Unlock. A new folder in which nothing was written is not left behind."""
        if self._lock:
            with suppress(OSError):
                if [entry.name for entry in self.path.iterdir()] == [LOCK]:
                    (self.path / LOCK).unlink()
                    if self._is_new:
                        self.path.rmdir()
            self._lock.release()
        self._lock = None

    def _take(self, checkpoint: Path) -> None:
        self._progress, self._checkpoint = read_progress(checkpoint), checkpoint

    def _find_checkpoint(self, named: str | None) -> None:
        with disk_errors(self.path):
            recover(self.path)
        own, marker = list_checkpoints(self.path), self.path / _REWOUND_TO
        wanted = str(Path(named).expanduser().resolve()) if named else None
        was_applied = own and marker.exists() and marker.read_text(encoding="utf-8") == wanted
        if named and wanted != str(self.path.resolve()) and not was_applied:
            self._rewinding_to = wanted
            self._rewind(named_checkpoint(named))
            return
        for checkpoint in reversed(own):
            try:
                self._take(checkpoint)
                return
            except DamagedError as error:
                cause = str(error).rpartition(". ")[0]
                warn(f"{cause}. Setting {checkpoint.name} aside, and going back to before it.")
                self._outdated.append(checkpoint)

    def _rewind(self, checkpoint: Path) -> None:
        self._take(checkpoint)
        is_own = checkpoint.resolve().parent == self.path.resolve()
        kept_until = self._progress.step if is_own else -1
        self._outdated = [c for c in list_checkpoints(self.path) if checkpoint_step(c) > kept_until]
        if best_manifest(self.path).get("step", -1) > kept_until:
            self._outdated.append(self.path / "best")
        self._outdated += [self.path / "model", self.path / "results.json"]
        if not is_own:
            self._outdated += [self.path / "metrics.jsonl", self.path / "tensorboard"]

    def _inherit_best(self) -> None:
        """A run that goes on from another's checkpoint knows what that one knew by then."""
        source = (self._checkpoint or self.path).parent
        step = best_manifest(source).get("step", math.inf)
        if step <= self._progress.step and not (self.path / "best").exists():
            with whole_folder(self.path / "best") as staging:
                shutil.copytree(source / "best", staging, dirs_exist_ok=True)

    def _set_aside(self, paths: list[Path]) -> None:
        if not (paths := [path for path in paths if path.exists()]):
            return
        aside = unused_path(self.path, "set-aside-{}")
        aside.mkdir()
        log = self.path / "metrics.jsonl"
        if log.exists() and log not in paths:
            (aside / log.name).write_bytes(log.read_bytes())
        for path in paths:
            path.rename(aside / path.name)
        warn(f"moved {', '.join(path.name for path in paths)} to {aside}.")

    def _refuse_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output_dir: {self.path} is a file. Name a folder.")
        with suppress(OSError, ValueError, KeyError, TypeError):
            json.loads((self.path / _ENVIRONMENT).read_text(encoding="utf-8"))["byolkit"]
            return
        if any(
            (checkpoint / CHECKPOINT_MANIFEST).exists()
            for checkpoint in list_checkpoints(self.path)
        ):
            return
        taken = [self.path / name for name in _WRITTEN_BY_A_RUN] + list_checkpoints(self.path)
        copy = self.path / self._script.name
        if copy.exists() and not copy.samefile(self._script):
            taken.append(copy)
        if names := [path.name for path in taken if path.exists()]:
            raise UserError(
                f"--output_dir: {self.path} is not a byolkit run, and a run would overwrite its "
                f"{', '.join(names)}. Choose another folder."
            )


def _default_folder(script: Path) -> Path:
    """A new folder, even if two runs start in the same second."""
    parent = Path("runs") / script.stem
    while True:
        path = parent / time.strftime("%Y%m%d-%H%M%S")
        with disk_errors(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        time.sleep(0.5)


def _was_edited(model: Path) -> bool:
    """The manifest is written last, so a newer file is the user's. A moved one keeps its time."""
    with suppress(DamagedError):
        if not read_manifest(model).get("checksums", {}).items() <= texts_in(model).items():
            return True
    changed = {name: (model / name).stat().st_mtime_ns for name in files_in(model)}
    return max(changed.values(), default=0) > changed.get(MANIFEST, 0)
