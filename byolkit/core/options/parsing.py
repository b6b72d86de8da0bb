"""The command line: argparse, built from an options dataclass."""

import argparse
import atexit
import gc
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from byolkit.core.errors import UserError, plain_errors, suggestion
from byolkit.core.options.config_file import read_config
from byolkit.core.options.fields import Spec, specs_of

T = TypeVar("T")
Recipes = Mapping[str, Mapping[str, Any]]

_LAUNCHER_FLAGS = {"cpu", "multi_gpu", "num_processes", "num_machines", "mixed_precision"}
_LAUNCHER_FLAGS |= {"config_file", "machine_rank", "main_process_ip", "main_process_port"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the options.")


def parse_options(
    options_class: type[T],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    demo: Mapping[str, Any] | None = None,
    recipes: Recipes | None = None,
) -> T:
    """Merge the layers: defaults < `demo`, without data < a stored run < `--config` < flags.

    Two methods of the class are called if it has them. `fallbacks()` returns the stored run's
    layer, and `check()` raises UserError for values that do not go together. `recipes` are only
    shown in --help: the script applies one with `fill`, once it knows its model and data.
    """
    # Every script passes here before its slow imports. Full collections find nothing while
    # the frameworks load, nor at the exit, and would cost two seconds.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    with plain_errors():
        specs = specs_of(options_class)
        given = _given(specs, sys.argv[1:] if argv is None else argv, description, recipes or {})
        for spec in specs.values():
            if spec.default is ... and spec.name not in given:
                raise UserError(f"--{spec.name} is missing: {spec.help}")
        given = getattr(options_class(**given), "fallbacks", dict)() | given
        options: Any = options_class(**given)
        if demo and not (options.has_data or getattr(options, "labels_file", None)):
            options = options_class(**{**demo, **given})
        if hasattr(options, "check"):
            options.check()
        return options


def parse_command(
    commands: Mapping[str, type], *, description: str | None = None
) -> tuple[str, Any]:
    """For a script whose first word chooses among several options dataclasses."""
    parser = _Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=list(commands))
    with plain_errors():
        command = parser.parse_args(sys.argv[1:2]).command
    return command, parse_options(commands[command], sys.argv[2:])


def _given(
    specs: Mapping[str, Spec], argv: Sequence[str], description: str | None, recipes: Recipes
) -> dict[str, Any]:
    parser = _build_parser(specs, description, recipes)
    namespace, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if unknown:
        raise UserError(_unknown_flag(unknown[0], specs))
    flags = vars(namespace)
    given = read_config(Path(flags.pop("config")).expanduser(), specs) if "config" in flags else {}
    for name, written in flags.items():
        try:
            given[name] = specs[name].convert(written)
        except ValueError as error:
            raise UserError(f"--{name}: {error}.") from None
    return given


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _unknown_flag(word: str, specs: Mapping[str, Spec]) -> str:
    if not word.startswith("-"):
        return (
            f"{word!r} follows no flag. Put a flag before it, and quotes around a value with "
            "spaces or a pattern such as 'data/*.txt'."
        )
    name = word.lstrip("-").partition("=")[0]
    if name in ("fp16", "bf16"):
        return f"precision is the launcher's: accelerate launch --mixed_precision {name} SCRIPT"
    if name in _LAUNCHER_FLAGS:
        return f"--{name} belongs to `accelerate launch`. Put it before the script's name."
    hint = suggestion(name, specs, "--") or " --help lists the options."
    return f"unknown flag {word.partition('=')[0]}.{hint}"


def _build_parser(
    specs: Mapping[str, Spec], description: str | None, recipes: Recipes
) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="%(prog)s [--config FILE.yaml] [--option value ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of options. Flags win.")
    for owner in reversed(dict.fromkeys(spec.group for spec in specs.values())):
        title = (inspect.getdoc(owner) or "").partition("\n")[0].rstrip(".")
        has_docstring = not title.startswith(f"{owner.__name__}(")
        group = parser.add_argument_group(title if has_docstring else "This script")
        for spec in specs.values():
            if spec.group is owner:
                group.add_argument(f"--{spec.name}", **_argument(spec, recipes))
    return parser


def _argument(spec: Spec, recipes: Recipes) -> dict[str, Any]:
    def shown(value: Any) -> str:
        written = " ".join(map(str, value)) if spec.many else str(value)
        return written.lower() if spec.kind is bool else written

    text = spec.help
    if spec.default not in (None, ..., (), "") and "Default:" not in text:
        text += f" Default: {shown(spec.default)}."
    if cases := [
        f"{name}: {shown(row[spec.name])}" for name, row in recipes.items() if spec.name in row
    ]:
        text += f" ({'; '.join(cases)})"
    metavar = "|".join(spec.choices) or {int: "N", float: "X", bool: "BOOL"}.get(spec.kind, "TEXT")
    argument: dict[str, Any] = {"help": text.replace("%", "%%"), "metavar": metavar}
    if spec.many:
        argument |= {"nargs": "+", "action": "extend" if spec.verbatim else "store"}
    elif spec.kind is bool:
        argument |= {"nargs": "?", "const": "true"}
    return argument
