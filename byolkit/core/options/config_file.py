"""Options in a YAML file."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from byolkit.core.errors import UserError, suggestion
from byolkit.core.lines import read_lines
from byolkit.core.manifests import CHECKPOINT_MANIFEST
from byolkit.core.options.fields import OptionValues, Written, specs_of
from byolkit.core.outcome import ENVIRONMENT

CONFIG_VERSION = 4
MAX_CONFIG_BYTES = 1_000_000

WrittenConfig = Mapping[str, Written]

_LAST_UNNUMBERED_VERSION = 2


def read_config(path: Path, options_class: type, *, strict: bool = True) -> OptionValues:
    """The options that a file sets. Unless `strict`, keys that are not options are ignored.

    A config that an earlier release stored goes through the class's `migrate_config`.
    """
    written, lines = _read_entries(path)
    version = _version(path, written)
    config: WrittenConfig = {name: v for name, v in written.items() if name != "format_version"}
    if version < CONFIG_VERSION and hasattr(options_class, "migrate_config"):
        config = options_class.migrate_config(config, version)
    specs = specs_of(options_class)
    values = {}
    for name, value in config.items():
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


def dump_config(values: Mapping[str, object]) -> str:
    plain = {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}
    versioned = {"format_version": CONFIG_VERSION, **plain}
    return yaml.safe_dump(versioned, sort_keys=False, allow_unicode=True)


def _version(path: Path, written: WrittenConfig) -> int:
    """A config without a version is the user's own, unless it lies in a run or a checkpoint."""
    if "format_version" not in written:
        is_stored = any(path.with_name(n).exists() for n in (ENVIRONMENT, CHECKPOINT_MANIFEST))
        if is_stored and path.name == "config.yaml":
            return _LAST_UNNUMBERED_VERSION
        return CONFIG_VERSION
    version = str(written["format_version"])
    if not version.isdecimal():
        raise UserError(f"{path}: format_version is {version!r}, and must be a whole number.")
    if int(version) > CONFIG_VERSION:
        raise UserError(f"{path} has a newer format version. Upgrade byolkit.")
    return int(version)


def _read_entries(path: Path) -> tuple[dict[str, Written], dict[str, int]]:
    """Each key's value, and its line."""
    written: dict[str, Written] = {}
    lines = {}
    for key, value in _parse(path):
        name = str(key.value).strip().lower().replace("-", "_")
        lines[name] = key.start_mark.line + 1
        place = f"{path}, line {lines[name]}: {name}"
        if name in written:
            raise UserError(f"{place} is set twice. Keep one.")
        written[name] = _as_written(value, place)
    return written, lines


def _parse(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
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


def _as_written(node: yaml.Node, place: str) -> Written:
    """Values stay text, to be converted by their options' types and not by YAML's guesses."""
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in ("", "~", "null") else node.value
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise UserError(f"{place}: options do not nest. Write each as `name: value`, unindented.")
    return [item.value for item in node.value]
