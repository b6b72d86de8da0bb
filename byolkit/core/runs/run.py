"""The run as a script sees it: which step it is, and what is due at it.

It holds no model, optimizer or evaluator, and it never saves or evaluates unless the script asks.
All processes call every method, in the same order.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from byolkit.core.console import format_number, say
from byolkit.core.data.examples import Stream, fingerprints
from byolkit.core.data.order import DataOrder
from byolkit.core.errors import UserError
from byolkit.core.options import RunOptions
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.folder import RunFolder
from byolkit.core.runs.lifetime import EarlyExit, Stopped, StopRequest, resume_command
from byolkit.core.runs.log import RunLog, Tracer, traced
from byolkit.core.runs.meter import Meter
from byolkit.core.runs.monitor import Monitor
from byolkit.core.runs.processes import Processes
from byolkit.core.runs.resuming import Request, check_data
from byolkit.core.runs.summary import (
    Conclusion,
    closing_words,
    describe_disk,
    describe_steps,
    show_lines,
)

T = TypeVar("T", covariant=True)


class StepSource(Protocol[T]):
    order: DataOrder

    def after(self, steps_done: int) -> Iterable[tuple[int, float, T]]:
        """The step, its epoch and its micro-batches, for each later step."""


class Run:
    """`launch` makes one. `checkpoint` is where it resumes from, or None."""

    def __init__(
        self, options: RunOptions, script: Path, processes: Processes, tracer: Tracer
    ) -> None:
        self.options, self.processes, self._tracer = options, processes, tracer
        self._files = RunFolder(script, Request(options))  # only the main process opens it
        places = options.output_dir, options.resume_from_checkpoint
        opened = processes.on_main(lambda: self._files.open(*places, trains=options.do_train))
        self.folder, self.checkpoint, self._progress = opened
        if self.checkpoint and not self.checkpoint.is_dir():
            raise UserError(f"this machine cannot see {self.checkpoint}. All must share it.")
        self.total_steps = self._resumed_at = self._agreed_at = self._evaluated_at = self.step
        self._owes_evaluation = self._progress.evaluation_due
        self._order: DataOrder | None = None
        self._meter = Meter(self._progress, processes)
        self._monitor = Monitor([])
        self._log: RunLog | None = None  # on the main process
        self._scores: dict[str, float] = {}  # of the latest evaluation
        self._conclusion = Conclusion("")
        self._stop_request = StopRequest()
        self._is_stopping = self._save_is_overdue = False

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
        options: RunOptions | None = None,
        teacher: str = "",
    ) -> None:
        """Check that the run can go on, and only then write to its folder.

        `evaluation_data` and `teacher` are fingerprints. `best/` follows `default_metric` if the
        options name none; the folder then stands for `best/`, so that must really judge the model.
        A script that has called `fill` gives the `options` that it will train with, so that the
        run stores those. A run that has finished says so and exits.
        """
        self._order = order = loader.order
        self.options = options = options or self.options
        self._files.request = Request(options)
        hardware, on_main = self.processes.describe(), self.processes.on_main
        if not options.do_train:
            evaluating = {"evaluating": str(self.checkpoint)} if self.checkpoint else {}
            show_lines({**summary, **hardware, **evaluating})
            return
        self.total_steps = order.total_steps
        data = fingerprints(order.examples) | {"evaluation": evaluation_data}
        data |= {"teacher's": teacher} if teacher else {}
        if self.checkpoint:
            check_data(self.checkpoint, self._progress, order, data)
        self._progress.global_batch, self._progress.data = order.global_batch, data
        if on_main(lambda: self._files.has_finished(self.total_steps)):
            say(f"This run has finished; its results are in {self.folder}. Nothing was changed.")
            raise EarlyExit(0)
        disk = describe_disk(self.folder, checkpoint_bytes, options.save_total_limit, self.step)
        show_lines({**summary, **hardware, **describe_steps(order, self.checkpoint), **disk})
        followed = options.metric_for_best_model or filter(None, [default_metric])
        self._monitor = monitor = Monitor(list(followed))
        best = on_main(lambda: self._files.begin(hardware, monitor.leading))
        monitor.resume(self._progress.best, best)
        on_main(self._open_log)
        if isinstance(order.examples, Stream) and self.step:
            say(f"Replaying the stream up to step {self.step}.")

    def steps(self, loader: StepSource[T]) -> Iterator[tuple[int, T]]:
        """Each step from where the last launch stopped.

        Ctrl-C and SIGTERM wait for the step's end, and then come as a KeyboardInterrupt.
        """
        if self._order is None:
            raise UserError("the script must call run.start before run.steps.")
        if self.step == self.total_steps:
            return
        self._stop_request.listen()
        self._last_save = self._step_began = time.monotonic()
        steps = loader.after(self.step)
        if self.options.profile and self.processes.rank == 0:
            steps = traced(steps, self.total_steps - self.step, self._tracer, self.folder)
        for step, epoch, batches in steps:
            self._data_seconds = time.monotonic() - self._step_began
            self._epoch, self._progress.step = epoch, step
            self._progress.evaluation_due = self._evaluates_at(step)
            yield step, batches
            if self._agreed_at != step:  # without it, nothing would hear Ctrl-C
                raise UserError("the script must call run.all_finite in every step.")
            if self._is_stopping:
                command = resume_command(self.folder, names_folder=bool(self.options.output_dir))
                say(f"Stopped after step {step}. To resume:\n  {command}")
                raise Stopped(self._stop_request.signal or 15)
            self._step_began = time.monotonic()
        self._stop_request.close()

    def measure(self, **parts: Any) -> None:
        """Add a micro-batch's parts to this step's numbers. Tensors stay on their device."""
        self._meter.parts.extend(parts.items())

    def all_finite(self, **measured: Any) -> bool:
        """Whether to update: true if `loss` and `grad_norm` are finite on every process.

        It averages the step's numbers over the processes, and is its only wait for the device.
        """
        self._agreed_at, minutes = self.step, self.options.save_minutes
        self.measure(**measured)
        # Each process notices a signal and the time by itself. One is enough to decide for all.
        is_overdue = 0 < 60 * minutes <= time.monotonic() - self._last_save
        values, wishes = self._meter.exchange([float(self._stop_request.signal), float(is_overdue)])
        self._is_stopping, self._save_is_overdue = map(bool, wishes)
        return self._meter.count_step(values, self.total_steps)

    def log(self, step: int, **settings: float) -> None:
        """End the step's timing. A logged step shows `settings`, and means since the last one."""
        seconds = time.monotonic() - self._step_began
        self._meter.add_to_means({"step_seconds": seconds, "data_seconds": self._data_seconds})
        is_logged = step == 1 or self._is_due(step, self.options.logging_steps)
        means = self._meter.take_means() if is_logged else None
        if self._log:
            self._log.advance()
            if means:
                self._log.step(step, {"epoch": self._epoch, **settings, **means})

    def log_image(self, step: int, name: str, pixels: Any) -> None:
        """Show a uint8 array of shape (height, width, 3) in TensorBoard."""
        if self._log and self._log.board:
            self._log.board.image(step, name, pixels)

    def should_save(self, step: int) -> bool:
        """True every `--save_steps` and `--save_minutes`, at the end, and before a stop."""
        is_due = self._is_due(step, self.options.save_steps)
        return is_due or self._save_is_overdue or self._is_stopping

    def save_checkpoint(self, step: int, *writers: Writer) -> None:
        """Write `checkpoint-N/` whole, through `writers`, and only then remove old ones."""
        writers = (self._log.sync, *writers) if self._log else writers
        keep = self.options.save_total_limit
        self.processes.on_main(lambda: self._files.save_checkpoint(step, writers, keep))
        self._last_save = time.monotonic()

    def should_evaluate(self, step: int) -> bool:
        """Ask before the loop too: step 0 is due, as is an evaluation that a stop put off."""
        return self._evaluates_at(step) and not self._is_stopping

    def log_evaluation(
        self, step: int, metrics: Mapping[str, float], *, may_be_best: bool = True
    ) -> bool:
        """Record an evaluation. True if `best/` should be this model."""
        self._evaluated_at, self._scores = step, dict(metrics)
        if not self.options.do_train:
            return False
        is_best = self._monitor.improved({**metrics, "eval_step": step}, step, may_lead=may_be_best)
        if step == 0:
            self._progress.first_evaluation = dict(metrics)
        if self._log:
            self._log.evaluation(step, metrics)
        return is_best

    def save_best(self, export: Writer, *, is_judge: bool = True) -> None:
        """Unless the score `is_judge`, the run's folder goes on standing for its final model."""
        metric = self._monitor.leading or ""
        facts = {"metric": metric, "value": self._monitor.records[metric][0], "is_judge": is_judge}
        self.processes.on_main(lambda: self._files.save_model("best", [export], **facts))

    def conclude(self, conclusion: Conclusion) -> None:
        """What the scores mean, for `finish` to show and store."""
        self._conclusion = conclusion

    def report(self) -> tuple[dict[str, object], dict[str, float]]:
        """For a model's card: facts about it, and its scores if this step has been evaluated."""
        scores = self._scores if self._evaluated_at == self.step else {}
        facts: dict[str, object] = {"Steps": f"{self.step:,} of {self.total_steps:,}"}
        for name, value in scores.items():
            before = format_number(self.first_evaluation.get(name))
            facts[name] = f"{format_number(value)} (at the start: {before})"
        conclusion = self._conclusion
        facts["Result"] = conclusion.verdict and f"{conclusion.sentence} {conclusion.note}"
        return facts, scores

    def finish(self, *writers: Writer, **more_results: float) -> None:
        """Write `model/`, then `results.json`, and show how the model changed."""
        first, final = self.first_evaluation, self._scores | more_results
        conclusion, on_main = self._conclusion, self.processes.on_main
        results = {"step": self.step, **final}
        if self.options.do_train:
            results |= self._meter.results() | self._monitor.results() | conclusion.results()
            on_main(lambda: self._files.finish(writers, results))
            ending = closing_words(first, final, conclusion, self._monitor, self.folder)
        else:
            if late := conclusion.reevaluation:
                base_model = [late.export_base_model] if conclusion.verdict == "worse" else []
                on_main(lambda: self._files.record_reevaluation(late.model, base_model))
            written = on_main(lambda: self._files.save_evaluation(results | conclusion.results()))
            ending = [*conclusion.paragraphs(conclusion.before, final), f"Written to {written}"]
        self.close()
        say("\n" + "\n\n".join(filter(None, ending)))

    def close(self) -> None:
        self._stop_request.close()
        if self._log:
            self._log.close()
        self._log = None
        self._files.close()

    def _open_log(self) -> None:
        self._log = RunLog(self.folder, self.step, self.total_steps, self._files.request.values)

    def _evaluates_at(self, step: int) -> bool:
        """A checkpoint is written before its step's evaluation, and notes that it owes one."""
        if step == self._resumed_at:
            return self._owes_evaluation or step == self.total_steps
        return step == 0 or self._is_due(step, self.options.eval_steps)

    def _is_due(self, step: int, every: int | None) -> bool:
        every = every or (self._order.steps_per_epoch if self._order else None)
        return step == self.total_steps or (every is not None and step % every == 0)
