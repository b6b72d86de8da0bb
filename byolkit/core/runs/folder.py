"""The run folder: claiming it, finding where the run goes on, and writing to it.

Whatever a run would replace and cannot write again is moved to `set-aside-N/`.
"""

import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from byolkit.checkpoints import checkpoint_step, list_checkpoints, rotate_checkpoints
from byolkit.core.atomic import disk_errors, recover, unused_path, whole_folder, write_whole
from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.lock import LOCK, FolderLock
from byolkit.core.manifests import (
    CHECKPOINT_MANIFEST,
    FORMAT_VERSION,
    MANIFEST,
    DamagedError,
    Manifest,
    read_any_manifest,
    save_manifest,
)
from byolkit.core.options import RunOptions
from byolkit.core.options.stored import named_checkpoint
from byolkit.core.outcome import (
    BASE_MODEL_FOLDER,
    ENVIRONMENT,
    RESULTS,
    best_manifest,
    decide_outcome,
    read_environment,
    read_outcome,
)
from byolkit.core.runs import resuming
from byolkit.core.runs.checkpoints import (
    Progress,
    Writer,
    editable_checksums,
    files_in,
    is_only_ours,
    read_progress,
    write_checkpoint,
)
from byolkit.core.runs.hardware import describe_environment
from byolkit.core.runs.log import METRICS, strict_json

_REWOUND_TO = ".byolkit-rewound-to"  # so that repeating a command does not rewind again
_WRITTEN_BY_A_RUN = ("config.yaml", ENVIRONMENT, METRICS, RESULTS, "best", "model")


def choose_folder(output_dir: str | None, script: Path) -> Path:
    """`output_dir`, or else a new folder, even if two runs start in the same second."""
    if output_dir:
        return Path(output_dir).expanduser()
    while True:
        path = Path("runs", script.stem, time.strftime("%Y%m%d-%H%M%S"))
        with disk_errors(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        time.sleep(0.5)


class RunFolder:
    """Only the main process uses it. Nothing that is in the folder changes before `begin`."""

    def __init__(self, path: Path, script: Path, options: RunOptions) -> None:
        self.path = path
        self.options = options  # the script may replace them, once it has filled the open ones
        self._script = script
        self._is_new = not (options.output_dir and path.exists())
        self._progress = Progress()
        self._checkpoint: Path | None = None
        self._lock: FolderLock | None = None
        self._outdated: list[Path] = []  # what `begin` sets aside
        self._rewinding_to: str | None = None

    def open(self) -> tuple[Path | None, Progress]:
        """The checkpoint to go on from, if there is one, and its counters."""
        named = self.options.resume_from_checkpoint
        if self.options.do_train:
            self._refuse_foreign_files()
            self._warn_of_another_script()
            self._lock = FolderLock(self.path)
            try:
                self._find_checkpoint(named)
                if self._checkpoint:
                    resuming.check_options(self._checkpoint, self.options)
            except UserError:
                self.close()
                raise
        elif named:
            self._take(named_checkpoint(named))
        return self._checkpoint, self._progress

    def has_finished(self, total_steps: int) -> bool:
        """Raises UserError if it has, and either failed or is asked for other work."""
        resumable = self._checkpoint is not None
        has_steps_left = self._rewinding_to or (resumable and self._progress.step < total_steps)
        if has_steps_left or not (self.path / RESULTS).exists():
            return False
        resuming.check_finished(self.path, self.options, self._progress.data, resumable=resumable)
        if failure := read_outcome(self.path).failure:
            raise UserError(f"the run in {self.path} has finished, and failed. {failure}")
        return True

    def begin(self, hardware: Mapping[str, str], *, keeps_best: bool) -> Manifest:
        """Make the folder describe the run that starts or goes on. Returns `best/`'s manifest."""
        path = self.path
        # First, because this file is what marks the folder as a run's.
        environment = describe_environment(self._script, hardware)
        write_whole(path / ENVIRONMENT, strict_json(environment, indent=2))
        self._outdated += self._outdated_models(keeps_best)
        source = self._script.read_text(encoding="utf-8")
        copy = path / self._script.name
        if copy.exists() and copy.read_text(encoding="utf-8") != source:
            warn(f"{self._script} has changed since this run last started.")
            self._outdated.append(copy)
        with disk_errors(path):
            self._set_aside(self._outdated)
            if self._rewinding_to:
                self._inherit_best()
                write_whole(path / _REWOUND_TO, self._rewinding_to)
            (path / RESULTS).unlink(missing_ok=True)
        write_whole(path / "config.yaml", resuming.stored_config(self.options))
        if not copy.exists():
            write_whole(copy, source)
        return best_manifest(path) if self._checkpoint else {}

    def save_checkpoint(self, step: int, writers: Sequence[Writer]) -> None:
        path = self.path / f"checkpoint-{step}"
        write_checkpoint(path, self._progress, resuming.stored_config(self.options), writers)
        edited = [old for old in list_checkpoints(self.path) if not is_only_ours(old)]
        rotate_checkpoints(self.path, keep=self.options.save_total_limit, protect=[path, *edited])

    def save_model(self, name: str, writers: Sequence[Writer], **facts: object) -> None:
        """Write the folder `name` whole, and add `facts` to the manifest that its writers made."""
        path = self.path / name
        with whole_folder(path) as staging:
            for write in writers:
                write(staging)
            checksums = editable_checksums(staging)
            checksums.pop(MANIFEST, None)
            manifest = {
                "format_version": FORMAT_VERSION,
                "kind": "model",
                **read_any_manifest(staging),
                "step": self._progress.step,
                **facts,
                "checksums": checksums,
            }
            save_manifest(staging, manifest)
            if files_in(path) - files_in(staging) or _was_edited(path):
                self._set_aside([path])

    def finish(self, writers: Sequence[Writer], results: Mapping[str, object]) -> str | None:
        """Write `model/` and then the results. Returns the folder that the run stands for."""
        # The model notes what the run read, for a later launch that finds no checkpoint.
        facts: dict[str, object] = {
            "inputs": self._progress.data | resuming.hash_scored_files(self.options)
        }
        if "failure" in results:
            facts["failure"] = results["failure"]
        self.save_model("model", writers, **facts)
        stands_for = decide_outcome(self.path, results)
        write_whole(self.path / RESULTS, strict_json({**results, "stands_for": stands_for}, 2))
        return stands_for

    def save_evaluation(self, results: Mapping[str, object]) -> Path:
        """results.json marks a run as finished, so an evaluation beside other files avoids it."""
        path = self.path / RESULTS
        if any(self.path.glob("*")):
            path = unused_path(self.path, "evaluation-{}.json")
        write_whole(path, strict_json(results, indent=2))
        return path

    def record_reevaluation(self, model: Path, export_better_base: Writer | None) -> None:
        """If `model` is the one that the run stands for, keep a base model that scored better."""
        if model.parent.resolve() != self.path.resolve():
            return
        if (model / CHECKPOINT_MANIFEST).exists():
            step = checkpoint_step(model)
        else:
            step = read_any_manifest(model).get("step", -1)
        stands_for = read_outcome(self.path).folder or "model"
        if step != read_any_manifest(self.path / stands_for).get("step"):
            return
        if export_better_base:
            # The card would describe the trained model.
            writers = [export_better_base, lambda folder: (folder / "README.md").unlink()]
            self.save_model(BASE_MODEL_FOLDER, writers, step=0, beats=stands_for)
        elif self._keeps_base_model():
            self._set_aside([self.path / BASE_MODEL_FOLDER])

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
        self._progress = read_progress(checkpoint)
        self._checkpoint = checkpoint

    def _find_checkpoint(self, named: str | None) -> None:
        with disk_errors(self.path):
            recover(self.path)
        checkpoints = list_checkpoints(self.path)
        if named:
            destination = str(Path(named).expanduser().resolve())
            marker = self.path / _REWOUND_TO
            last_rewind = marker.read_text(encoding="utf-8") if marker.exists() else None
            was_applied = checkpoints and last_rewind == destination
            if destination != str(self.path.resolve()) and not was_applied:
                self._rewinding_to = destination
                self._rewind(named_checkpoint(named))
                return
        for checkpoint in reversed(checkpoints):
            try:
                self._take(checkpoint)
                return
            except DamagedError as error:
                cause = str(error).rpartition(". ")[0]
                warn(f"{cause}. Setting {checkpoint.name} aside, and going back to before it.")
                self._outdated.append(checkpoint)

    def _rewind(self, checkpoint: Path) -> None:
        self._take(checkpoint)
        is_of_this_run = checkpoint.resolve().parent == self.path.resolve()
        kept_until = self._progress.step if is_of_this_run else -1
        self._outdated = [c for c in list_checkpoints(self.path) if checkpoint_step(c) > kept_until]
        if best_manifest(self.path).get("step", -1) > kept_until:
            self._outdated.append(self.path / "best")
        self._outdated += [self.path / "model", self.path / RESULTS]
        if not is_of_this_run:
            self._outdated += [self.path / METRICS, self.path / "tensorboard"]

    def _outdated_models(self, keeps_best: bool) -> list[Path]:
        best = best_manifest(self.path)
        names = []
        if not self._checkpoint:  # an earlier launch may have had other options
            names.append("model")
            is_replaced_at_once = keeps_best and best.get("step") == 0
            if not is_replaced_at_once:
                names.append("best")
        elif not best:  # it may be damaged
            names.append("best")
        if self._keeps_base_model():  # the model that it beat is about to change
            names.append(BASE_MODEL_FOLDER)
        return [self.path / name for name in names]

    def _keeps_base_model(self) -> bool:
        return bool(read_any_manifest(self.path / BASE_MODEL_FOLDER).get("beats"))

    def _inherit_best(self) -> None:
        """A run that goes on from another's checkpoint takes the `best/` that it had by then."""
        source = (self._checkpoint or self.path).parent
        step = best_manifest(source).get("step", math.inf)
        if step <= self._progress.step and not (self.path / "best").exists():
            with whole_folder(self.path / "best") as staging:
                shutil.copytree(source / "best", staging, dirs_exist_ok=True)

    def _set_aside(self, paths: list[Path]) -> None:
        paths = [path for path in dict.fromkeys(paths) if path.exists()]
        if not paths:
            return
        aside = unused_path(self.path, "set-aside-{}")
        aside.mkdir()
        log = self.path / METRICS
        if log.exists() and log not in paths:
            shutil.copyfile(log, aside / METRICS)
        for path in paths:
            path.rename(aside / path.name)
        warn(f"moved {', '.join(path.name for path in paths)} to {aside}.")

    def _warn_of_another_script(self) -> None:
        """A renamed copy may go on. Another job will be refused, for what does not fit first."""
        last = read_environment(self.path).get("script", self._script.name)
        if last != self._script.name:
            warn(
                f"the run in {self.path} is {last}'s. Unless {self._script.name} is a copy of "
                "that script, give it a new --output_dir."
            )

    def _refuse_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output_dir: {self.path} is a file. Name a folder.")
        if _is_a_run(self.path):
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


def _is_a_run(folder: Path) -> bool:
    if "byolkit" in read_environment(folder):
        return True
    return any((path / CHECKPOINT_MANIFEST).exists() for path in list_checkpoints(folder))


def _was_edited(model: Path) -> bool:
    """The manifest is written last, so a newer file is the user's. A moved one keeps its time."""
    with suppress(DamagedError):
        recorded = read_any_manifest(model).get("checksums", {})
        if not recorded.items() <= editable_checksums(model).items():
            return True
    changed = {name: (model / name).stat().st_mtime_ns for name in files_in(model)}
    return max(changed.values(), default=0) > changed.get(MANIFEST, 0)
