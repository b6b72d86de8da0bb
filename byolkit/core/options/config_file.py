"""Options in a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from byolkit.core.errors import UserError, suggestion
from byolkit.core.lines import read_lines
from byolkit.core.options.fields import Spec
from byolkit.formats.configs import CONFIG_VERSION, migrate_config

MAX_CONFIG_BYTES = 1_000_000
_BESIDE_A_STORED_CONFIG = ("environment.json", "checkpoint.json")


def read_config(path: Path, specs: Mapping[str, Spec], *, strict: bool = True) -> dict[str, Any]:
    """The options that a file sets. Unless `strict`, keys that are no options are passed over."""
    written, lines = {}, {}
    for key, value in _entries(path):
        name, line = str(key.value).strip().lower().replace("-", "_"), key.start_mark.line + 1
        if name in written:
            raise UserError(f"{path}, line {line}: {name} is set twice. Keep one.")
        written[name], lines[name] = _as_written(value, f"{path}, line {line}: {name}"), line
    if str(written.get("format_version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(f"{path} has a newer format version. Upgrade byolkit.")
    is_stored = any(path.with_name(name).exists() for name in _BESIDE_A_STORED_CONFIG)
    if "format_version" in written or (is_stored and path.name == "config.yaml"):
        written = migrate_config(written)
    values = {}
    for name, value in written.items():
        place = f"{path}, line {lines.get(name, 1)}"
        if name in specs:
            try:
                values[name] = specs[name].convert(value)
            except ValueError as error:
                raise UserError(f"{place}: {name}: {error}.") from None
        elif strict:
            hint = suggestion(name, specs) or " --help lists the options."
            raise UserError(f"{place}: unknown key {name!r}.{hint}")
    return values


def dump_config(values: Mapping[str, Any]) -> str:
    plain = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
    stamped = {"format_version": CONFIG_VERSION, **plain}
    return yaml.safe_dump(stamped, sort_keys=False, allow_unicode=True)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    advice = "Write one `name: value` a line."
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is longer than a config may be ({MAX_CONFIG_BYTES:,} bytes).")
    try:
        text = "\n".join(line for _, line in read_lines(path))
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except RecursionError:
        raise UserError(f"{path}: nested too deeply. {advice}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise UserError(f"{place}: not YAML ({getattr(error, 'problem', '')}). {advice}") from None
    if len(documents) > 1 or not all(isinstance(node, yaml.MappingNode) for node in documents):
        raise UserError(f"{path} is not a list of options. {advice}")
    return documents[0].value if documents else []


def _as_written(node: yaml.Node, place: str) -> Any:
    """Values stay text, to be converted by their options' types and not by YAML's guesses."""
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in ("", "~", "null") else node.value
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise UserError(f"{place}: options do not nest. Write each as `name: value`, unindented.")
    return [item.value for item in node.value]
