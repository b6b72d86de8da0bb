"""Single files of a model in a folder or on the Hub. A failed download is an error."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from byolkit.core.errors import UserError, first_line, refusing

Json = dict[str, Any]  # another library's settings, whose keys and types vary with its version

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".safetensors")
_FIRST_FILES = ("config.json", "tokenizer_config.json", "modules.json")  # a model has one at least
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def model_file(name: str | Path, file: str) -> str | None:
    """The path of one of a model's files, after any download. None if the model has no such file.

    The Hub is asked once for a model's newest commit, and then only for what the cache does not
    know about that commit. So a cached model loads at once while the Hub is down.
    """
    if Path(name).exists() or Path(name).suffix in _WEIGHTS_SUFFIXES:
        path = Path(name, file)
        return str(path) if path.is_file() else None
    import huggingface_hub as hub

    try:
        _update_commit(str(name))
        cached = hub.try_to_load_from_cache(str(name), file)
    except hub.errors.HFValidationError:  # no model can have that name
        return None
    if cached is hub._CACHED_NO_EXIST:
        return None
    return cached or _download(str(name), file)


def has_cached_tokenizer(name: str | Path) -> bool:
    """Whether this is a model on the Hub, whose newest tokenizer has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists() or not model_file(name, "tokenizer_config.json"):
        return False
    return isinstance(try_to_load_from_cache(str(name), "tokenizer.json"), str)


def model_json(name: str | Path, file: str) -> Json:
    """One of a model's JSON files. It is empty if the model has no such file."""
    return _parsed(model_file(name, file)) or {}


def sentence_modules(name: str | Path) -> list[Json]:
    """The entries of a sentence encoder's modules.json. Other models have none."""
    return _parsed(model_file(name, "modules.json")) or []


def module_kinds(name: str | Path) -> list[str]:
    """Their class names, such as Transformer and Pooling."""
    return [module["type"].rpartition(".")[2] for module in sentence_modules(name)]


def sentence_config(name: str | Path) -> Json:
    """A sentence encoder's settings for its transformer. The file once had the family's name."""
    config: Json = {}
    if sentence_modules(name):
        configs = (model_json(name, f"sentence_{family}_config.json") for family in _FAMILIES)
        config = next(filter(None, configs), {})
    return {"tokenizer_args": config.get("processor_kwargs") or {}} | config


def is_static(name: str | Path) -> bool:
    """Whether it is a table with a row for each token, as model2vec and train_static.py save it."""
    is_model2vec = model_json(name, "config.json").get("model_type") == "model2vec"
    return is_model2vec or module_kinds(name)[:1] == ["StaticEmbedding"]


def _parsed(path: str | None) -> Any:
    with refusing(f"{path} is damaged", "Copy the model again.", ValueError):
        return json.loads(Path(path).read_bytes()) if path else None


@cache
def _update_commit(name: str) -> None:
    """Ask for a file that is in the cache: if that fails, huggingface_hub does not try again."""
    import huggingface_hub as hub

    if file := _cached_file(name):
        with suppress(Exception):  # the cached commit will do
            hub.hf_hub_download(name, file)


def _cached_file(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    cached = (file for file in _FIRST_FILES if isinstance(try_to_load_from_cache(name, file), str))
    return next(cached, None)


def _download(name: str, file: str) -> str | None:
    import huggingface_hub as hub

    try:
        return hub.hf_hub_download(name, file)
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the Hub's errors and the connection's share no class
        cause = error.__cause__ or error
        if type(cause) is hub.errors.HfHubHTTPError and cause.response.status_code == 404:
            return None  # as a mirror says it, without the Hub's header
        is_cached = _cached_file(name) is not None
        if is_cached and hub.is_offline_mode():
            return None
        if isinstance(error, hub.errors.GatedRepoError):
            cure = "It is gated: accept its terms on its page, and log in with: hf auth login"
        elif isinstance(error, hub.errors.RepositoryNotFoundError):
            cure = "Check the name. If the model is private, log in with: hf auth login"
        elif is_cached:
            cure = "Try again, or set HF_HUB_OFFLINE=1 if the cache has the whole model."
        else:
            cure = "Check the name and the connection, and try again."
        raise UserError(
            f"cannot load {name}: it is no folder, and the Hub did not give its {file} "
            f"({first_line(cause)}). {cure}"
        ) from None
