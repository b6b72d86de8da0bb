"""What a run keeps on disk. The main process writes it, and the others wait."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from byolkit.base.atomic import unused_path, whole_folder, write_whole
from byolkit.base.errors import UserError
from byolkit.checkpoints import rotate_checkpoints
from byolkit.formats.models import best_stamp, named_checkpoint
from byolkit.formats.stamps import read_stamp, write_stamp
from byolkit.options import RunOptions
from byolkit.options.config_file import dump_config
from byolkit.runs import checkpoints, compatibility
from byolkit.runs.checkpoints import Writer
from byolkit.runs.environment import describe_environment
from byolkit.runs.folder import RunFolder, default_folder
from byolkit.runs.log import strict_json
from byolkit.runs.processes import Processes
from byolkit.runs.progress import Progress


class Store:
    """Making one claims the folder and finds the checkpoint. Nothing is written before `begin`."""

    def __init__(self, options: RunOptions, script: Path, processes: Processes) -> None:
        self.options, self._script, self._processes = options, script, processes
        self._claimed: RunFolder | None = None
        self.folder, self.checkpoint, self.progress, self._has_results = processes.on_main(
            self._open
        )
        if self.checkpoint and not self.checkpoint.is_dir():
            raise UserError(
                f"this machine cannot see {self.checkpoint}. All must share that folder."
            )

    def has_work(self, global_batch: int, data: dict[str, str], total_steps: int) -> bool:
        """False for a run that has finished. Raises if it cannot go on with this data."""
        now = dataclasses.replace(self.progress, global_batch=global_batch, data=data)
        if self.checkpoint:
            compatibility.check_data(self.checkpoint, self.progress, now, total_steps)
        if self._has_results and (now.step == total_steps or not self.checkpoint):
            resumable = bool(self.checkpoint)
            compatibility.check_finished(self.folder, self.options, data, resumable=resumable)
            return False
        self.progress.global_batch, self.progress.data = global_batch, data
        return True

    def begin(self, leading: str | None) -> None:
        """`best/` may be newer than the checkpoint, or set aside, so it speaks for `leading`."""

        def begin() -> dict[str, Any]:
            assert self._claimed is not None
            environment = describe_environment(self._script, self._processes.describe())
            self._claimed.begin(self._config(), environment, resumed=self.checkpoint is not None)
            return best_stamp(self.folder)

        best, records = self._processes.on_main(begin), self.progress.best
        if leading:
            records.pop(leading, None)
            if best.get("metric") == leading:
                self.progress.best = {leading: [best["value"], best["step"]], **records}

    def save_checkpoint(self, step: int, writers: Sequence[Writer]) -> None:
        def save() -> None:
            path = self.folder / f"checkpoint-{step}"
            checkpoints.write_checkpoint(path, self.progress, self._config(), writers)
            rotate_checkpoints(self.folder, keep=self.options.save_total_limit)

        self._processes.on_main(save)

    def save_model(self, name: str, writers: Sequence[Writer], **facts: Any) -> None:
        def save() -> None:
            with whole_folder(self.folder / name) as staging:
                for write in writers:
                    write(staging)
                stamp = {"kind": "model", **read_stamp(staging), "step": self.progress.step}
                write_stamp(staging, **stamp, **facts)

        self._processes.on_main(save)

    def save_final_model(self, writers: Sequence[Writer]) -> None:
        """It notes what the run read, for a later launch that finds no checkpoint."""
        inputs = self.progress.data | compatibility.asked_files(self.options)
        self.save_model("model", writers, inputs=inputs)

    def save_results(self, results: Mapping[str, Any]) -> Path:
        """results.json marks a run as finished, so an evaluation beside other files avoids it."""

        def save() -> Path:
            path = self.folder / "results.json"
            if not self.options.do_train and any(self.folder.glob("*")):
                path = unused_path(self.folder, "evaluation-{}.json")
            write_whole(path, strict_json(results, indent=2))
            return path

        return self._processes.on_main(save)

    def close(self) -> None:
        if self._claimed:
            self._claimed.release()
        self._claimed = None

    def _open(self) -> tuple[Path, Path | None, Progress, bool]:
        options = self.options
        folder = Path(options.output_dir or default_folder(self._script)).expanduser()
        if not options.do_train:
            named = options.resume_from_checkpoint
            checkpoint = named_checkpoint(named) if named else None
            progress = checkpoints.read_progress(checkpoint) if checkpoint else Progress()
            return folder, checkpoint, progress, False
        self._claimed = RunFolder(folder, self._script)
        try:
            checkpoint, progress = self._claimed.resume_point(options.resume_from_checkpoint)
            if checkpoint:
                compatibility.check_options(checkpoint, options)
        except UserError:
            self.close()
            raise
        return folder, checkpoint, progress, self._claimed.has_results

    def _config(self) -> str:
        values = dataclasses.asdict(self.options)
        del values["output_dir"], values["resume_from_checkpoint"]
        return dump_config(values)
