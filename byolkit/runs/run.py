"""The run as a script sees it: where it starts, what is due at each step, and what is written.

It holds no model, optimizer or evaluator, and it never saves or evaluates unless the script asks.
All processes call every method, in the same order.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from byolkit.atomic import write_whole
from byolkit.console import format_number, say
from byolkit.data.examples import Stream
from byolkit.data.order import DataOrder
from byolkit.errors import UserError
from byolkit.metrics.monitor import Monitor, Record
from byolkit.options import RunOptions
from byolkit.options.config_file import dump_config
from byolkit.runs import checkpoints, compatibility
from byolkit.runs.checkpoints import Writer
from byolkit.runs.closing import Conclusion, comparison_table
from byolkit.runs.environment import describe_environment
from byolkit.runs.folder import RunFolder, best_stamp, default_folder
from byolkit.runs.lifetime import EarlyExit, StopRequest, resume_command
from byolkit.runs.log import RunLog, Tracker, strict_json
from byolkit.runs.outputs import write_evaluation, write_model
from byolkit.runs.processes import Processes
from byolkit.runs.profiling import Tracer, traced
from byolkit.runs.progress import Progress
from byolkit.runs.rotation import rotate_checkpoints
from byolkit.runs.summary import describe_disk, describe_steps, show_summary

T = TypeVar("T", covariant=True)


class StepSource(Protocol[T]):
    order: DataOrder

    def after(self, steps_done: int) -> Iterable[tuple[int, float, T]]:
        """The step, its epoch and its micro-batches, for each later step."""


class Run:
    """`launch` makes one. `checkpoint` is where it resumes from, or None."""

    def __init__(
        self,
        options: RunOptions,
        script: Path,
        processes: Processes,
        open_trackers: Callable[["Run"], Sequence[Tracker]],
        tracer: Tracer,
    ) -> None:
        self.options = options
        self.processes = processes
        self.total_steps = 0
        self._script = script
        self._open_trackers, self._tracer = open_trackers, tracer
        self._claimed: RunFolder | None = None
        self._log: RunLog | None = None
        self._stop = StopRequest()
        self._stopping = self._save_is_overdue = False
        self._monitor = Monitor(options.metric_for_best_model)
        self._measured: list[tuple[str, Any]] = []
        self._latest_evaluation: dict[str, float] = {}
        self._evaluated_step = -1
        self._conclusion = Conclusion("")
        self.folder, self.checkpoint, self._progress, self._has_results = processes.on_main(
            self._open
        )
        if self.checkpoint and not self.checkpoint.is_dir():
            raise UserError(
                f"this machine cannot see {self.checkpoint}. All must share that folder."
            )

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._progress.step

    @property
    def first_evaluation(self) -> Mapping[str, float]:
        """The metrics before any training."""
        return self._progress.first_evaluation

    def start(
        self,
        loader: StepSource[Any],
        *,
        summary: Mapping[str, str],
        evaluation_data: str,
        checkpoint_bytes: int,
        default_metric: str | None = None,
    ) -> None:
        """Check that the run can go on, and only then write to its folder.

        `evaluation_data` is a fingerprint. `best/` follows `default_metric` if the options name
        none. A run that has finished says so and exits.
        """
        order, options = loader.order, self.options
        lines = {**summary, **self.processes.describe()}
        if not options.do_train:
            self.total_steps = self.step
            show_summary(lines | ({"evaluating": str(self.checkpoint)} if self.checkpoint else {}))
            return
        self.total_steps, self._steps_per_epoch = order.total_steps, order.steps_per_epoch
        data = {"training": order.examples.fingerprint, "evaluation": evaluation_data}
        now = dataclasses.replace(self._progress, global_batch=order.global_batch, data=data)
        if self.checkpoint:
            compatibility.check_data(self.checkpoint, self._progress, now, self.total_steps)
        if self._has_results and (self.step == self.total_steps or not self.checkpoint):
            compatibility.check_finished(self.folder, options, resumable=bool(self.checkpoint))
            say(f"This run has finished; its results are in {self.folder}. Nothing was changed.")
            raise EarlyExit(0)
        self._progress = now
        if default_metric and not options.metric_for_best_model:
            self._monitor = Monitor([default_metric])
        kept, is_new = options.save_total_limit, self.checkpoint is None
        disk = describe_disk(self.folder, checkpoint_bytes, kept, is_new=is_new)
        show_summary(lines | describe_steps(order, self.checkpoint) | {"folder": disk})
        self._monitor.records = self.processes.on_main(self._begin)
        if isinstance(order.examples, Stream) and self.step:
            say(f"Replaying the stream up to step {self.step}.")

    def steps(self, loader: StepSource[T]) -> Iterator[tuple[int, T]]:
        """Each step from where the last launch stopped. After a stop signal it exits."""
        if self.step == self.total_steps:
            return
        self._stop.listen()
        self._last_save = self._step_began = time.monotonic()
        steps = loader.after(self.step)
        if self.options.profile and self.processes.rank == 0:
            steps = traced(steps, self.total_steps - self.step, self._tracer, self.folder)
        for step, epoch, batches in steps:
            self._data_seconds = time.monotonic() - self._step_began
            self._epoch, self._progress.step = epoch, step
            self._progress.evaluation_due = self._is_due(step, self.options.eval_steps)
            yield step, batches
            if self._stopping:
                command = resume_command(self.folder, names_folder=bool(self.options.output_dir))
                say(f"Stopped after step {step}. To resume:\n  {command}")
                raise EarlyExit(128 + (self._stop.signal or 15))
            self._step_began = time.monotonic()
        self._stop.close()

    def measure(self, **parts: Any) -> None:
        """Add a micro-batch's parts to this step's numbers. Tensors stay on their device."""
        self._measured.extend(parts.items())

    def agree(self, **measured: Any) -> bool:
        """Average the step's numbers over the processes, and say whether all are finite.

        They go into the log. The processes also agree here on stopping and on a timed save, so
        this is a step's only wait for the device.
        """
        parts, self._measured = [*self._measured, *measured.items()], []
        minutes = self.options.save_minutes
        overdue = minutes > 0 and time.monotonic() - self._last_save >= 60 * minutes
        flags = [float(self._stop.signal > 0), float(overdue)]
        *means, stopping, overdue_share = self.processes.mean([part for _, part in parts] + flags)
        self._stopping, self._save_is_overdue = stopping > 0, overdue_share > 0
        values: dict[str, float] = {}
        for (name, _), mean in zip(parts, means, strict=True):
            values[name] = values.get(name, 0.0) + mean
        return self._progress.count_step(values, self.total_steps)

    def log(self, step: int, **settings: float) -> None:
        """End the step's timing. A logged step shows `settings`, and means since the last one."""
        seconds = time.monotonic() - self._step_began
        self._progress.add_to_means({"step_seconds": seconds, "data_seconds": self._data_seconds})
        if self._log:
            self._log.advance()
        if step not in (1, self.total_steps) and step % self.options.logging_steps:
            return
        means = self._progress.take_means(self.processes.count)
        if self._log:
            self._log.step(step, {"epoch": self._epoch, **settings, **means})

    def log_image(self, step: int, name: str, pixels: Any) -> None:
        """Show a uint8 array of shape (height, width, 3) in the trackers."""
        if self._log:
            self._log.image(step, name, pixels)

    def should_save(self, step: int) -> bool:
        due = self._is_due(step, self.options.save_steps)
        return due or self._save_is_overdue or self._stopping

    def save_checkpoint(self, step: int, *writers: Writer) -> None:
        """Write `checkpoint-N/` whole, through `writers`, and only then remove old ones."""
        self._progress.best = {n: [r.value, r.step] for n, r in self._monitor.records.items()}

        def save() -> None:
            assert self._log is not None
            self._log.sync()
            path = self.folder / f"checkpoint-{step}"
            checkpoints.write_checkpoint(path, self._progress, self._config(), writers)
            rotate_checkpoints(self.folder, keep=self.options.save_total_limit)

        self.processes.on_main(save)
        self._last_save = time.monotonic()

    def should_evaluate(self, step: int) -> bool:
        """Ask before the loop too: step 0 is due, as is an evaluation that a stop put off."""
        due = self._progress.evaluation_due or step == self.total_steps
        return due and not self._stopping

    def log_evaluation(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record an evaluation. True if `best/` should be this model."""
        self._latest_evaluation, self._evaluated_step = dict(metrics), step
        if not self.options.do_train:
            return False
        if not self.options.metric_for_best_model:
            self._monitor.fall_back(metrics, "eval_accuracy")
        improved = self._monitor.improved({**metrics, "eval_step": step}, step)
        if step == 0:
            self._progress.first_evaluation = dict(metrics)
        if self._log:
            self._log.evaluation(step, metrics)
        return improved

    def save_best(self, export: Writer) -> None:
        metric = self._monitor.leading
        assert metric is not None
        facts = {"step": self.step, "metric": metric, "value": self._monitor.records[metric].value}
        self.processes.on_main(lambda: write_model(self.folder / "best", [export], **facts))

    def conclude(self, conclusion: Conclusion) -> None:
        """What the scores mean, for `finish` to show and store."""
        self._conclusion = conclusion

    def report(self) -> dict[str, object]:
        """For a model's card: its step and, if that step has been evaluated, the result."""
        facts: dict[str, object] = {"Steps": f"{self.step:,} of {self.total_steps:,}"}
        if self._evaluated_step == self.step:
            for name, value in self._latest_evaluation.items():
                before = format_number(self.first_evaluation.get(name))
                facts[name] = f"{format_number(value)} (at the start: {before})"
        conclusion = self._conclusion
        return facts | {"Result": conclusion.verdict and f"{conclusion.sentence} {conclusion.note}"}

    def finish(self, *writers: Writer, **more_results: float) -> None:
        """Write `model/`, then `results.json`, and show how the model changed."""
        final = self._latest_evaluation | more_results
        results: dict[str, Any] = {"step": self.step, **final}
        conclusion = self._conclusion
        if not self.options.do_train:
            path = self.processes.on_main(lambda: write_evaluation(self.folder, results))
            table = comparison_table({"value": final})
            say(
                "\n" + "\n\n".join(filter(None, [table, conclusion.sentence, f"Written to {path}"]))
            )
            return
        results["train_loss"] = self._progress.train_loss
        results |= {"skipped_steps": self._progress.skipped_steps, **self._monitor.results()}
        results |= conclusion.results()

        def write() -> None:
            write_model(self.folder / "model", writers, step=self.step)
            write_whole(self.folder / "results.json", strict_json(results, indent=2))

        self.processes.on_main(write)
        self.close()
        columns = {"before": self.first_evaluation, "after": final}
        where = f"The model is in {self.folder / 'model'}"
        best = self._monitor.records.get(self._monitor.leading or "")
        if conclusion.verdict and best and best.step != self.step:
            untrained = " (the starting model)" * (best.step == 0)
            where += (
                f"\nStep {best.step:,}{untrained} had a better {self._monitor.leading}, "
                f"{format_number(best.value)}, and is in {self.folder / 'best'}"
            )
        table = comparison_table(columns, conclusion.intervals)
        say("\n" + "\n\n".join(filter(None, [table, conclusion.note, conclusion.sentence, where])))

    def close(self) -> None:
        self._stop.close()
        if self._log:
            self._log.close()
        if self._claimed:
            self._claimed.release()
        self._log = self._claimed = None

    def _open(self) -> tuple[Path, Path | None, Progress, bool]:
        options = self.options
        folder = Path(options.output_dir or default_folder(self._script)).expanduser()
        if not options.do_train:
            named = options.resume_from_checkpoint
            checkpoint = checkpoints.named_checkpoint(named) if named else None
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

    def _begin(self) -> dict[str, Record]:
        assert self._claimed is not None
        environment = describe_environment(self._script, self.processes.describe())
        self._claimed.begin(self._config(), environment, resumed=self.checkpoint is not None)
        self._log = RunLog(self.folder, self.step, self.total_steps, self._open_trackers(self))
        records = {name: Record(v, int(step)) for name, (v, step) in self._progress.best.items()}
        # best/ may be newer than the checkpoint, or set aside, so it speaks for its own metric.
        if leading := self._monitor.leading:
            records.pop(leading, None)
            best = best_stamp(self.folder)
            if best.get("metric") == leading:
                records = {leading: Record(best["value"], best["step"]), **records}
        return records

    def _is_due(self, step: int, every: int | None) -> bool:
        every = every or self._steps_per_epoch
        return step == self.total_steps or (every is not None and step % every == 0)

    def _config(self) -> str:
        values = dataclasses.asdict(self.options)
        del values["output_dir"], values["resume_from_checkpoint"]
        return dump_config(values)
