"""The run folder: claiming it, and finding the place in it where the run goes on."""

import json
import time
from contextlib import suppress
from pathlib import Path

from byolkit.base.atomic import disk_errors, recover, remove_folder, unused_path, write_whole
from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.base.lock import LOCK, FolderLock
from byolkit.checkpoints import checkpoint_step, list_checkpoints
from byolkit.formats.models import best_stamp, named_checkpoint
from byolkit.formats.stamps import DamagedError
from byolkit.runs.checkpoints import read_progress
from byolkit.runs.progress import Progress

_ENVIRONMENT = "environment.json"
_REWOUND_TO = ".byolkit-rewound-to"
_WRITTEN_BY_A_RUN = ("config.yaml", _ENVIRONMENT, "metrics.jsonl", "results.json", "best", "model")


def default_folder(script: Path) -> Path:
    """A new folder, even if two runs start in the same second."""
    parent = Path("runs") / script.stem
    while True:
        path = parent / time.strftime("%Y%m%d-%H%M%S")
        with disk_errors(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        time.sleep(0.5)


class RunFolder:
    """Held by the main process while it trains. Nothing changes on disk before `begin`."""

    def __init__(self, path: Path, script: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UserError(f"--output_dir: {path} is a file. Name a folder.")
        self.path = path
        self._script = script
        self._refuse_foreign_files()
        self._lock = FolderLock(path)
        with disk_errors(path):
            recover(path)
        self._outdated: list[Path] = []
        self._rewinding_to: str | None = None

    @property
    def has_results(self) -> bool:
        return (self.path / "results.json").exists() and self._rewinding_to is None

    def resume_point(self, named: str | None) -> tuple[Path | None, Progress]:
        """The checkpoint to go on from, if any, and its counters."""
        marker = self.path / _REWOUND_TO
        wanted = str(Path(named).expanduser().resolve()) if named else None
        already_applied = marker.exists() and marker.read_text(encoding="utf-8") == wanted
        is_elsewhere = wanted != str(self.path.resolve())
        if named and is_elsewhere and not (already_applied and list_checkpoints(self.path)):
            self._rewinding_to = wanted
            return self._rewind(named_checkpoint(named))
        for checkpoint in reversed(list_checkpoints(self.path)):
            try:
                return checkpoint, read_progress(checkpoint)
            except DamagedError as error:
                cause = str(error).rpartition(". ")[0]
                warn(f"{cause}. Setting {checkpoint.name} aside, and going back to before it.")
                self._outdated.append(checkpoint)
        return None, Progress()

    def _rewind(self, checkpoint: Path) -> tuple[Path, Progress]:
        progress = read_progress(checkpoint)
        is_own = checkpoint.resolve().parent == self.path.resolve()
        kept_until = progress.step if is_own else -1
        self._outdated = [c for c in list_checkpoints(self.path) if checkpoint_step(c) > kept_until]
        if best_stamp(self.path).get("step", -1) > kept_until:
            self._outdated.append(self.path / "best")
        self._outdated += [self.path / "model", self.path / "results.json"]
        if not is_own:
            self._outdated += [self.path / "metrics.jsonl", self.path / "tensorboard"]
        return checkpoint, progress

    def begin(self, config: str, environment: dict[str, object], *, resumed: bool) -> None:
        """Make the folder describe the run that now starts or goes on."""
        with disk_errors(self.path):
            # First, because this file is what marks the folder as a run's.
            write_whole(self.path / _ENVIRONMENT, json.dumps(environment, indent=2) + "\n")
            if not resumed:
                self._retire_best()
            elif not best_stamp(self.path):
                self._outdated.append(self.path / "best")
            self._set_aside([path for path in self._outdated if path.exists()])
            if self._rewinding_to:
                write_whole(self.path / _REWOUND_TO, self._rewinding_to)
            (self.path / "results.json").unlink(missing_ok=True)
            write_whole(self.path / "config.yaml", config)
            self._copy_script(resumed)

    def release(self) -> None:
        """Unlock. A folder in which nothing was written is not left behind."""
        with suppress(OSError):
            if [entry.name for entry in self.path.iterdir()] == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()
        self._lock.release()

    def _retire_best(self) -> None:
        """A start from step 0 may have other options, so an earlier start's best/ cannot stand."""
        best = self.path / "best"
        if best_stamp(self.path).get("step") == 0:  # only the untrained model
            remove_folder(best)
        else:
            self._outdated.append(best)

    def _set_aside(self, paths: list[Path]) -> None:
        if not paths:
            return
        aside = unused_path(self.path, "set-aside-{}")
        aside.mkdir()
        log = self.path / "metrics.jsonl"
        if log.exists() and log not in paths:
            (aside / log.name).write_bytes(log.read_bytes())
        for path in paths:
            path.rename(aside / path.name)
        warn(f"moved {', '.join(path.name for path in paths)} to {aside}.")

    def _copy_script(self, resumed: bool) -> None:
        source, copy = self._script.read_text(encoding="utf-8"), self.path / self._script.name
        if copy.exists():
            if copy.read_text(encoding="utf-8") == source:
                return
            if resumed:
                warn(f"{self._script} has changed since this run last started.")
                self._set_aside([copy])
        write_whole(copy, source)

    def _refuse_foreign_files(self) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            json.loads((self.path / _ENVIRONMENT).read_text(encoding="utf-8"))["byolkit"]
            return
        if any(
            (checkpoint / "checkpoint.json").exists() for checkpoint in list_checkpoints(self.path)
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
