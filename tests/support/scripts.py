"""Running the scripts: inside this process, which is quick, or as real processes."""

import importlib.util
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import connection
from pathlib import Path
from unittest import mock

import psutil
import pytest

from support.forking import fork_script

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts"
TEXT = SCRIPTS / "pretrain_roberta_byol.py"
IMAGE = SCRIPTS / "pretrain_image_byol.py"
COIL = SCRIPTS / "train_coil.py"
SEARCH = SCRIPTS / "search_coil.py"
TF = SCRIPTS / "train_tf.py"
EMBED = SCRIPTS / "embed.py"
STATIC = SCRIPTS / "train_static.py"
FINETUNE = SCRIPTS / "finetune_text.py"
MINIMAL_TEXT = SCRIPTS / "examples/minimal_text.py"
MINIMAL_SIGNALS = SCRIPTS / "examples/minimal_signals.py"
TIMINGS = ("step_seconds", "data_seconds", "tokens_per_second", "examples_per_second")
_QUIET_RUN = {
    "output_dir": "run",
    "max_steps": 4,
    "per_device_train_batch_size": 6,
    "logging_steps": 1,
    "num_threads": 1,
    "report_to": "none",
}


def real_data(name):
    """A public data set that is kept outside the repository; skips the test if it is absent."""
    path = Path(os.environ.get("BYOLKIT_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not here; BYOLKIT_TEST_DATA names its folder")
    return path


def flags(options):
    words = []
    for name, value in options.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


@cache
def import_script(script):
    name = script.stem
    spec = importlib.util.spec_from_file_location(name, script)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited_copy(script, folder, *replacements):
    """A copy of the script with each (old, new) applied once."""
    source = script.read_text()
    for old, new in replacements:
        assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {script.name}"
        source = source.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / script.name).write_text(source)
    return folder / script.name


def reset_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def run_here(script, *words, env=None, cpu=True, **options):
    """Run the script's main block in this process, and return its exit status."""
    environment = {"ACCELERATE_USE_CPU": "1"} if cpu else {}
    argv = [str(script), *map(str, words), *flags(options)]
    reset_accelerate()
    if Path(script).name == TF.name and "keras" in sys.modules:
        # As in a new process. Layers' names count on, and TensorFlow orders its sums by them.
        sys.modules["keras"].utils.clear_session(free_memory=False)
    try:
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.dict(os.environ, environment | (env or {})),
        ):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    finally:
        reset_accelerate()
    return 0


def refusal(capsys, script, *words, **options):
    """The one message of a command that must end with status 2."""
    capsys.readouterr()
    assert run_here(script, *words, **options) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1
    return errors[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(processes=1, *extra):
    command = [str(Path(sys.executable).with_name("accelerate")), "launch", *map(str, extra)]
    if processes > 1:
        command += [
            "--multi_gpu",
            "--num_processes",
            str(processes),
            "--main_process_ip",
            "127.0.0.1",
        ]
        if "--main_process_port" not in extra:
            command += ["--main_process_port", str(free_port())]
    return command


@contextmanager
def started(command, env=None, cpu=True):
    """A real process whose output goes to `.log`. Nothing that it started outlives the block."""
    log = Path(f"output-{time.monotonic_ns()}.txt")
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | (env or {})
    if cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with log.open("w") as file:
        process = psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
    process.log = log
    try:
        yield process
    finally:
        kill_tree(process)


def kill_descendants(process):
    with suppress(psutil.Error):
        for member in process.children(recursive=True):
            with suppress(psutil.Error):
                member.kill()


def kill_tree(process):
    kill_descendants(process)
    with suppress(psutil.Error):
        process.kill()
    process.wait()


def run_process(command, status=0, timeout=240, **settings):
    """Run to the end, check the exit status, and return the output."""
    with started(command, **settings) as process:
        ended = process.wait(timeout)
    output = process.log.read_text()
    assert ended == status, output
    return output


class Ranks:
    """Forked processes that share one `log`. As under a launcher, one that fails ends the rest."""

    def __init__(self, children, log):
        self._children, self.log = children, log
        self.processes = [psutil.Process(child.pid) for child in children]

    def poll(self):
        statuses = [child.exitcode for child in self._children]
        return next(filter(None, statuses), None if None in statuses else 0)

    def wait(self, timeout=240):
        while self.poll() is None:
            running = [child.sentinel for child in self._children if child.exitcode is None]
            assert not running or connection.wait(running, timeout), self.log.read_text()
        return self.poll()

    def kill(self):
        for child, process in zip(self._children, self.processes, strict=True):
            kill_descendants(process)
            child.kill()
            child.join()


@contextmanager
def forked(script, *words, processes=1, env=None, **options):
    """Real CPU processes that run the script, without the seconds that its imports take."""
    log = Path(f"output-{time.monotonic_ns()}.txt").resolve()
    log.touch()
    argv = [str(script), *map(str, words), *flags(options)]
    environments = [os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})]
    if processes > 1:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes))
        places = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(processes)]
        environments = [shared | place | environments[0] for place in places]
    ranks = Ranks([fork_script(argv, environment, log) for environment in environments], log)
    try:
        yield ranks
    finally:
        ranks.kill()


def run_forked(script, *words, status=0, **settings):
    """Run to the end, check the exit status, and return the output."""
    with forked(script, *words, **settings) as ranks:
        ended = ranks.wait()
    output = ranks.log.read_text()
    assert ended == status, output
    return output


def wait_for(condition, process, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None or condition(), process.log.read_text()
        assert time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.005)


def read_log(folder, timings=False):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    return [{k: v for k, v in r.items() if timings or k not in TIMINGS} for r in records]


def logged(folder, name):
    return {r["step"]: r[name] for r in read_log(folder, timings=True) if name in r}


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def weights(folder):
    from safetensors.numpy import load_file

    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_same_run(first, second):
    """Bit-identical final and best weights, log and results."""
    for name in ("model", "best"):
        ours, theirs = weights(Path(first) / name), weights(Path(second) / name)
        assert ours.keys() == theirs.keys()
        assert ours or name == "best"
        assert all(ours[key].tobytes() == theirs[key].tobytes() for key in ours), name
    assert read_log(first) == read_log(second)
    assert results(first) == results(second)


def toy_jobs(model, corpus, pictures, beir, labelled):
    """Each training script, with options for a run of toy size."""
    from support import images, retrieval, text
    from support import labelled as labelled_data

    return {
        "text": (TEXT, text.neighbor_options(model, corpus, num_neighbors=3)),
        "image": (IMAGE, images.toy_options(pictures)),
        "coil": (COIL, retrieval.toy_options(model, beir)),
        "tf": (TF, labelled_data.toy_options(model, labelled)),
        "finetune": (
            FINETUNE,
            _QUIET_RUN | {"model_name_or_path": model, "labels_file": Path(labelled, "texts.csv")},
        ),
        "static": (
            STATIC,
            _QUIET_RUN | {"teacher": model, "train_file": corpus, "dim": 8, "num_lone_words": 20},
        ),
    }


def signals_options():
    return _QUIET_RUN | {"max_train_samples": 40, "max_eval_samples": 9}


def minimal_text_options(model, corpus):
    return _QUIET_RUN | {"model_name_or_path": model, "train_file": corpus, "max_seq_length": 24}


def run_on_two_processes(script, options, modules):
    """Train on two real processes, and check that their `modules` end up equal."""
    line = re.search(r"    run\.finish\(.*\n", script.read_text())[0]
    report = f"""    states = [module.state_dict() for module in [{modules}] if module is not None]
    name = f"{{run.folder}}-{{accelerator.process_index}}-of-{{accelerator.num_processes}}"
    torch.save(states, name)
"""
    reporting = edited_copy(script, Path("reporting"), (line, line + report))
    run_forked(reporting, processes=2, **options)
    import torch

    replicas = [
        torch.load(f"{options['output_dir']}-{rank}-of-2", weights_only=True) for rank in (0, 1)
    ]
    torch.testing.assert_close(*replicas, rtol=0, atol=0)


def assert_close_logs(first, second, rel=2e-3):
    for ours, expected in zip(read_log(first), read_log(second), strict=True):
        assert ours == pytest.approx(expected, rel=rel, abs=1e-5)


def assert_resumes_exactly(script, options, stops):
    assert run_here(script, **options | {"output_dir": "unbroken"}) == 0
    for step in stops:
        with signal_at(step):
            assert run_here(script, **options) == 143
    assert run_here(script, **options) == 0
    assert_same_run("run", "unbroken")


@contextmanager
def signal_at(step, number=15):
    """Send this process a real signal when a run in it is in `step`."""
    from byolkit.core.runs import Run

    all_finite = Run.all_finite

    def signalling(run, **measured):
        if run.step == step:
            os.kill(os.getpid(), number)
        return all_finite(run, **measured)

    with mock.patch.object(Run, "all_finite", signalling):
        yield
