"""Single files of a model in a folder or on the Hub. A failed download is an error."""

import json
from pathlib import Path
from typing import Any

from byolkit.core.errors import UserError, first_line, refusing

_FIRST_FILES = ("config.json", "tokenizer_config.json", "modules.json")  # a model has one at least
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def model_file(name: str | Path, file: str) -> str | None:
    """Where one file of a model in a folder or on the Hub is; None if it is known to have none."""
    if Path(name).exists() or Path(name).suffix in (".pt", ".pth", ".safetensors"):
        return str(Path(name, file)) if Path(name, file).is_file() else None
    import huggingface_hub as hub

    try:
        return hub.hf_hub_download(str(name), file)
    except (hub.errors.HFValidationError, hub.errors.RemoteEntryNotFoundError):
        return None
    except Exception as error:  # the Hub's and the connection's share no class
        cause = error.__cause__ or error
        if type(cause) is hub.errors.HfHubHTTPError and cause.response.status_code == 404:
            return None  # as a mirror says it, without the Hub's header
        if hub.try_to_load_from_cache(str(name), file) is hub._CACHED_NO_EXIST:
            return None
        is_cached = any(hub.try_to_load_from_cache(str(name), own) for own in _FIRST_FILES)
        if is_cached and hub.is_offline_mode():
            return None
        cure = "Check the name and the connection, and try again."
        if isinstance(error, hub.errors.GatedRepoError):
            cure = "It is gated: accept its terms on its page, and log in with: hf auth login"
        elif isinstance(error, hub.errors.RepositoryNotFoundError):
            cure = "Check the name. If the model is private, log in with: hf auth login"
        elif is_cached:
            cure = "Try again, or set HF_HUB_OFFLINE=1 if the cache has the whole model."
        raise UserError(
            f"cannot load {name}: it is no folder, and the Hub did not give its {file} "
            f"({first_line(cause)}). {cure}"
        ) from None


def model_json(name: str | Path, file: str) -> Any:
    path = model_file(name, file)
    with refusing(f"{path} is damaged", "Copy the model again.", ValueError):
        return json.loads(Path(path).read_bytes()) if path else {}


def sentence_config(name: str | Path) -> dict[str, Any]:
    """A sentence encoder's settings for its transformer, which once had the family's name."""
    files = (f"sentence_{family}_config.json" for family in _FAMILIES)
    configs = (model_json(name, file) for file in files) if model_json(name, "modules.json") else ()
    config: dict[str, Any] = next(filter(None, configs), {})
    return {"tokenizer_args": config.get("processor_kwargs") or {}} | config


def is_static(name: str | Path) -> bool:
    """Whether it is a table with a row for each token, as model2vec and train_static.py save it."""
    first: dict[str, str] = next(iter(model_json(name, "modules.json")), {})
    is_model2vec = model_json(name, "config.json").get("model_type") == "model2vec"
    return is_model2vec or first.get("type", "").endswith(".StaticEmbedding")
