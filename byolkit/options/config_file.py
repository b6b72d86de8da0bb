"""Options in a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from byolkit.console.errors import UserError, suggestion
from byolkit.options.fields import Spec
from byolkit.readers.lines import read_lines

MAX_CONFIG_CHARACTERS = 1_000_000
_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path, specs: Mapping[str, Spec], *, strict: bool = True) -> dict[str, Any]:
    """The options that a file sets. Unless `strict`, keys that are no options are passed over.

    Values are converted by the option's type, as flags are, and not by YAML's guesses: `1e-4` is
    a number where one is wanted, and `no` or `007` stay text where text is.
    """
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lower().replace("-", "_")
        if name not in specs:
            if not strict:
                continue
            hint = suggestion(name, specs) or " --help lists the options."
            raise UserError(f"{place}: unknown key {key.value!r}.{hint}")
        if name in values:
            raise UserError(f"{place}: {name} is set twice. Keep one.")
        try:
            values[name] = specs[name].convert(_written(node))
        except ValueError as error:
            raise UserError(f"{place}: {name}: {error}.") from None
    return values


def dump_config(values: Mapping[str, Any]) -> str:
    plain = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    lines, size = [], 0
    for _, line in read_lines(path):
        lines.append(line)
        size += len(line) + 1
        if size > MAX_CONFIG_CHARACTERS:
            raise UserError(
                f"{path} is longer than a config may be ({MAX_CONFIG_CHARACTERS:,} characters). "
                "Give --config a YAML file of options."
            )
    text = "\n".join(lines)
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL]
    except RecursionError:
        raise UserError(f"{path}: nested too deeply. Write one `name: value` a line.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or "unreadable"
        raise UserError(f"{place}: not YAML ({problem}). Write `name: value` lines.") from None
    if len(documents) > 1 or not all(isinstance(node, yaml.MappingNode) for node in documents):
        raise UserError(f"{path} is not a list of options. Write one `name: value` a line.")
    return documents[0].value if documents else []


def _written(node: yaml.Node) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise ValueError("options do not nest. Write each as `name: value`, without indentation")
