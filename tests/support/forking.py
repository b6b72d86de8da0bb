"""Starting a script as a fork of a server that has imported its framework, and done no more.

The test process itself cannot be forked: it has threads.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

_PRELOADED = {
    "torch": [
        *("accelerate", "torch._dynamo", "torchvision"),
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.bert.modeling_bert",
        "transformers.models.roberta.modeling_roberta",
    ],
    "tensorflow": ["tensorflow", "keras", "sklearn.metrics"],
}


@cache
def _server(framework):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*_PRELOADED[framework], "pyarrow", __name__])
    tests = Path(__file__).parents[1]
    settings = {"PYTHONPATH": f"{tests.parent}{os.pathsep}{tests}", "CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, settings):
        server.ensure_running()
    return server


def fork_script(argv, environment, log):
    """A started multiprocessing.Process. What libraries read at import is not taken anew."""
    is_tensorflow = "import tensorflow" in Path(argv[0]).read_text()
    server = _server("tensorflow" if is_tensorflow else "torch")
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run, args=(argv, dict(environment), log))
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        process.start()
    return process


def _run(argv, environment, log):
    gc.freeze()  # a collection would copy every page that is shared with the server
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they always do
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
