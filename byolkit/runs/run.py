"""The run as a script sees it: a thin front for its clock, its meter and its store.

It holds no model, optimizer or evaluator, and it never saves or evaluates unless the script asks.
All processes call every method, in the same order.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from byolkit.base.console import format_number, say, warn
from byolkit.base.errors import UserError
from byolkit.data.examples import Stream, fingerprints
from byolkit.data.order import DataOrder
from byolkit.options import RunOptions
from byolkit.runs.checkpoints import Writer
from byolkit.runs.clock import Clock
from byolkit.runs.closing import Conclusion, closing_words, comparison_table
from byolkit.runs.lifetime import EarlyExit, Stopped, resume_command
from byolkit.runs.log import RunLog
from byolkit.runs.meter import VETOES, Meter
from byolkit.runs.monitor import Monitor, Record
from byolkit.runs.processes import Processes
from byolkit.runs.profiling import Tracer, traced
from byolkit.runs.store import Store
from byolkit.runs.summary import describe_disk, describe_steps, show_summary
from byolkit.runs.trackers import Tracker

T = TypeVar("T", covariant=True)

_IF_OMITTED = {
    "agree": "a step whose loss or gradient is not finite is not skipped",
    "log": "no loss is logged",
    "save_checkpoint": "a stop would lose the run",
    "log_evaluation": "there are no scores and no best/",
    "finish": "model/ and results.json are not written",
}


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
        self.options, self.processes = options, processes
        self._open_trackers, self._tracer = open_trackers, tracer
        self._store = Store(options, script, processes)
        self.folder, self.checkpoint = self._store.folder, self._store.checkpoint
        self._progress = self._store.progress
        self._clock = Clock(options, self._progress)
        self._meter = Meter(self._progress, processes, options.metric_for_best_model or ())
        self._log: RunLog | None = None  # on the main process
        self._conclusion = Conclusion("")
        self._called: dict[str, int] = {}  # the latest step at which each method was
        self._reminded: set[str] = set()

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._progress.step

    @property
    def total_steps(self) -> int:
        return self._clock.total_steps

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
    ) -> None:
        """Check that the run can go on, and only then write to its folder.

        `evaluation_data` is a fingerprint. `best/` follows `default_metric` if the options name
        none. A script that has called `fill` gives the `options` that it will train with, so that
        the run stores those. A run that has finished says so and exits.
        """
        order, options = loader.order, options or self.options
        self.options = self._store.options = self._clock.options = options
        self._called["start"], lines = self.step, {**summary, **self.processes.describe()}
        if not options.do_train:
            self._clock.total_steps = self.step
            show_summary(lines | ({"evaluating": str(self.checkpoint)} if self.checkpoint else {}))
            return
        self._clock.total_steps = order.total_steps
        self._clock.steps_per_epoch = order.steps_per_epoch
        data = fingerprints(order.examples) | {"evaluation": evaluation_data}
        if not self._store.has_work(order.global_batch, data, order.total_steps):
            say(f"This run has finished; its results are in {self.folder}. Nothing was changed.")
            raise EarlyExit(0)
        kept, is_new = options.save_total_limit, self.checkpoint is None
        disk = describe_disk(self.folder, checkpoint_bytes, kept, is_new=is_new)
        show_summary(lines | describe_steps(order, self.checkpoint) | {"folder": disk})
        followed = options.metric_for_best_model or filter(None, [default_metric])
        self._meter.monitor = Monitor(list(followed))
        self._store.begin(self._meter.monitor.leading)
        records = self._progress.best.items()
        self._meter.monitor.records = {name: Record(v, int(at)) for name, (v, at) in records}
        self.processes.on_main(self._open_log)
        if isinstance(order.examples, Stream) and self.step:
            say(f"Replaying the stream up to step {self.step}.")

    def steps(self, loader: StepSource[T]) -> Iterator[tuple[int, T]]:
        """Each step from where the last launch stopped.

        Ctrl-C and SIGTERM wait for the step's end, and then come as a KeyboardInterrupt.
        """
        if "start" not in self._called:
            raise UserError("the script must call run.start before run.steps.")
        if self.step == self.total_steps:
            return
        clock = self._clock
        clock.stop_request.listen()
        clock.last_save = self._step_began = time.monotonic()
        steps = loader.after(self.step)
        if self.options.profile and self.processes.rank == 0:
            steps = traced(steps, self.total_steps - self.step, self._tracer, self.folder)
        for step, epoch, batches in steps:
            self._data_seconds = time.monotonic() - self._step_began
            self._epoch, self._progress.step = epoch, step
            self._progress.evaluation_due = clock.evaluates_at(step)
            yield step, batches
            self._check_calls(step)
            if clock.is_stopping:
                command = resume_command(self.folder, names_folder=bool(self.options.output_dir))
                say(f"Stopped after step {step}. To resume:\n  {command}")
                raise Stopped(clock.stop_request.signal or 15)
            self._step_began = time.monotonic()
        clock.stop_request.close()

    def measure(self, **parts: Any) -> None:
        """Add a micro-batch's parts to this step's numbers. Tensors stay on their device."""
        self._meter.parts.extend(parts.items())

    def agree(self, **measured: Any) -> bool:
        """Whether to update: true if `loss` and `grad_norm` are finite on every process.

        It averages the step's numbers over the processes, and is its only wait for the device.
        """
        self._called["agree"] = self.step
        self.measure(**measured)
        values, wishes = self._meter.exchange(self._clock.wish())
        self._clock.granted(*wishes)
        if not values.keys() & VETOES:
            self._remind("measure(loss=...)", _IF_OMITTED["agree"])
        return self._meter.count_step(values, self.total_steps)

    def log(self, step: int, **settings: float) -> None:
        """End the step's timing. A logged step shows `settings`, and means since the last one."""
        self._have_agreed()
        self._called["log"], seconds = step, time.monotonic() - self._step_began
        self._meter.add_to_means({"step_seconds": seconds, "data_seconds": self._data_seconds})
        means = self._meter.take_means() if self._clock.logs_at(step) else None
        if self._log:
            self._log.advance()
            if means:
                self._log.step(step, {"epoch": self._epoch, **settings, **means})

    def log_image(self, step: int, name: str, pixels: Any) -> None:
        """Show a uint8 array of shape (height, width, 3) in TensorBoard."""
        if self._log:
            self._log.image(step, name, pixels)

    def should_save(self, step: int) -> bool:
        """True every `--save_steps` and `--save_minutes`, at the end, and before a stop."""
        self._have_agreed()
        return self._clock.saves_at(step)

    def save_checkpoint(self, step: int, *writers: Writer) -> None:
        """Write `checkpoint-N/` whole, through `writers`, and only then remove old ones."""
        syncing = [self._log.sync] if self._log else []
        self._store.save_checkpoint(step, [*syncing, *writers])
        self._called["save_checkpoint"], self._clock.last_save = step, time.monotonic()

    def should_evaluate(self, step: int) -> bool:
        """Ask before the loop too: step 0 is due, as is an evaluation that a stop put off."""
        return self._clock.evaluates_at(step) and not self._clock.is_stopping

    def log_evaluation(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Record an evaluation. True if `best/` should be this model."""
        self._called["log_evaluation"] = self._meter.evaluated_step = step
        self._meter.latest_evaluation = dict(metrics)
        if not self.options.do_train:
            return False
        if not self.options.metric_for_best_model:
            self._meter.monitor.fall_back(metrics, "eval_accuracy")
        is_best = self._meter.is_best(step, metrics)
        if self._log:
            self._log.evaluation(step, metrics)
        return is_best

    def save_best(self, export: Writer) -> None:
        monitor = self._meter.monitor
        value = monitor.records[monitor.leading or ""].value
        self._store.save_model("best", [export], metric=monitor.leading, value=value, is_judge=True)

    def conclude(self, conclusion: Conclusion) -> None:
        """What the scores mean, for `finish` to show and store."""
        self._conclusion = conclusion

    def report(self) -> tuple[dict[str, object], dict[str, float]]:
        """For a model's card: facts about it, and its scores if this step has been evaluated."""
        scores = self._meter.latest_evaluation if self._meter.evaluated_step == self.step else {}
        facts: dict[str, object] = {"Steps": f"{self.step:,} of {self.total_steps:,}"}
        for name, value in scores.items():
            before = format_number(self.first_evaluation.get(name))
            facts[name] = f"{format_number(value)} (at the start: {before})"
        conclusion = self._conclusion
        facts["Result"] = conclusion.verdict and f"{conclusion.sentence} {conclusion.note}"
        return facts, scores

    def finish(self, *writers: Writer, **more_results: float) -> None:
        """Write `model/`, then `results.json`, and show how the model changed."""
        self._called["finish"], meter, conclusion = self.step, self._meter, self._conclusion
        final = meter.latest_evaluation | more_results
        results: dict[str, Any] = {"step": self.step, **final}
        if self.options.do_train:
            results |= {"train_loss": meter.train_loss}
            results |= {"skipped_steps": self._progress.skipped_steps}
            self._store.save_final_model(writers)
            self._store.save_results(results | meter.monitor.results() | conclusion.results())
            ending = closing_words(
                self.first_evaluation, final, conclusion, meter.monitor, self.folder
            )
        else:
            written = f"Written to {self._store.save_results(results)}"
            ending = [comparison_table({"value": final}), conclusion.sentence, written]
        self.close()
        say("\n" + "\n\n".join(filter(None, ending)))

    def close(self) -> None:
        self._clock.stop_request.close()
        if self._log:
            self._log.close()
        self._log = None
        self._store.close()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, fault: object, *details: object) -> None:
        if fault is None and "start" in self._called and "finish" not in self._called:
            self._remind("finish")
        self.close()

    def _open_log(self) -> None:
        self._log = RunLog(self.folder, self.step, self.total_steps, self._open_trackers(self))

    def _have_agreed(self) -> None:
        """A loop without `agree` must still log, stop and save in time."""
        if self._called.get("agree", self._called.get("start")) != self.step:
            self._remind("agree")
            self.agree()

    def _check_calls(self, step: int) -> None:
        due = {"log": True, "save_checkpoint": self.should_save(step)}
        for name, is_due in (due | {"log_evaluation": self.should_evaluate(step)}).items():
            if is_due and self._called.get(name) != step:
                self._remind(name)

    def _remind(self, call: str, consequence: str = "") -> None:
        if call not in self._reminded:
            self._reminded.add(call)
            warn(f"the script did not call run.{call}, so {consequence or _IF_OMITTED[call]}.")
