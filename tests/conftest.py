import gc
import os
import signal
import sys
import tempfile

# Before any library reads them: no test may reach the network or the user's caches.
_HOME = tempfile.mkdtemp(prefix="byolkit-tests-")
os.environ.update(
    HF_HOME=f"{_HOME}/huggingface",
    XDG_CACHE_HOME=f"{_HOME}/cache",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONFIG_DIR=f"{_HOME}/wandb",
    WANDB_CACHE_DIR=f"{_HOME}/wandb",
    WANDB_DATA_DIR=f"{_HOME}/wandb",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    ACCELERATE_MIXED_PRECISION="no",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TF_CPP_MIN_LOG_LEVEL="2",
)

gc.set_threshold(100_000, 20, 100)  # as in sitecustomize.py

# A shell's background job ignores Ctrl-C, and the launchers that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import shutil  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model("bert") is the folder of a tiny random masked LM with its tokenizer."""
    from support.models import save_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(kind="roberta", dropout=0.1):
        path = root / f"{kind}-{dropout}"
        if not path.exists():
            save_tiny_model(path, kind, dropout)
        return path

    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from support.models import sentences

    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(sentences(42)) + "\n")
    return path


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    from support.images import save_shapes

    return save_shapes(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def beir(tmp_path_factory):
    from support.retrieval import save_beir

    return save_beir(tmp_path_factory.mktemp("beir"))


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    from support.labelled import save_labelled

    return save_labelled(tmp_path_factory.mktemp("labelled"))


@pytest.fixture
def four_threads():
    """Tests run on one thread, where nothing is done in parallel."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(usual)
