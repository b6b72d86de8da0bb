"""The command line: argparse, built from an options dataclass."""

import argparse
import atexit
import gc
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from byolkit.core.errors import UserError, plain_errors, suggestion
from byolkit.core.options.config_file import read_config
from byolkit.core.options.fields import OptionValues, Spec, as_typed, specs_of

T = TypeVar("T")
Recipes = Mapping[str, Mapping[str, object]]  # for each recipe's name, its options' values

_LAUNCHER_FLAGS = {
    "config_file",
    "cpu",
    "machine_rank",
    "main_process_ip",
    "main_process_port",
    "mixed_precision",
    "multi_gpu",
    "num_machines",
    "num_processes",
}
_METAVARS: dict[type, str] = {int: "N", float: "X", bool: "BOOL"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the options.")


def parse_options(
    options_class: type[T],
    argv: Sequence[str] | None = None,
    *,
    description: str | None = None,
    demo: Mapping[str, object] | None = None,
    recipes: Recipes | None = None,
) -> T:
    """Build the options from the command line, or end the program with a message.

    Later layers win: defaults, `demo` (if no data is named), a stored run, `--config`, flags.
    Two methods of the class are called if it has them. `fallbacks()` returns the stored run's
    layer, and `check()` raises UserError for values that do not go together. `recipes` are only
    shown in --help: the script applies one with `fill`, once it knows its model and data.
    """
    _collect_garbage_rarely()
    with plain_errors():
        parser = _build_parser(options_class, description, recipes or {})
        given = _given_values(options_class, parser, sys.argv[1:] if argv is None else argv)
        options = options_class(**given)
        if hasattr(options, "fallbacks"):
            given = options.fallbacks() | given
            options = options_class(**given)
        has_data = getattr(options, "has_data", True) or getattr(options, "labels_file", None)
        if demo and not has_data:
            options = options_class(**{**demo, **given})
        if hasattr(options, "check"):
            options.check()
        return options


def parse_command(
    commands: Mapping[str, type[T]], *, description: str | None = None
) -> tuple[str, T]:
    """For a script whose first word chooses among several options dataclasses."""
    parser = _Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=list(commands))
    with plain_errors():
        command = parser.parse_args(sys.argv[1:2]).command
    return command, parse_options(commands[command], sys.argv[2:])


def _collect_garbage_rarely() -> None:
    """Every script parses its options before its slow imports.

    Full collections find nothing while the frameworks load, nor at the exit, and would cost two
    seconds.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def _given_values(
    options_class: type, parser: argparse.ArgumentParser, argv: Sequence[str]
) -> OptionValues:
    """What the config and the flags set."""
    specs = specs_of(options_class)
    namespace, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if unknown:
        raise UserError(_unknown_flag(unknown[0], specs))
    flags = vars(namespace)
    given = {}
    if "config" in flags:
        given = read_config(Path(flags.pop("config")).expanduser(), options_class)
    for name, written in flags.items():
        try:
            given[name] = specs[name].convert(written)
        except ValueError as error:
            raise UserError(f"--{name}: {error}.") from None
    for spec in specs.values():
        if spec.default is ... and spec.name not in given:
            raise UserError(f"--{spec.name} is missing: {spec.help}")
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
        return f"the launcher sets the precision: accelerate launch --mixed_precision {name} SCRIPT"
    if name in _LAUNCHER_FLAGS:
        return f"--{name} belongs to `accelerate launch`. Put it before the script's name."
    hint = suggestion(name, specs, "--") or " --help lists the options."
    return f"unknown flag {word.partition('=')[0]}.{hint}"


def _build_parser(
    options_class: type, description: str | None, recipes: Recipes
) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="%(prog)s [--config FILE.yaml] [--option value ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of options. Flags win.")
    for title, specs in _help_sections(options_class):
        section = parser.add_argument_group(title)
        for spec in specs:
            section.add_argument(f"--{spec.name}", **_argument_settings(spec, recipes))
    return parser


def _help_sections(options_class: type) -> list[tuple[str, list[Spec]]]:
    """The usual options, and then each group's others, from the script's own to the shared."""
    specs = specs_of(options_class)
    groups = dict.fromkeys(spec.group for spec in specs.values())
    usual = [
        specs.pop(name) for name in getattr(options_class, "usual_options", ()) if name in specs
    ]
    sections = [("The usual options", usual)]
    for group in reversed(groups):
        title = (inspect.getdoc(group) or "").partition("\n")[0].rstrip(".")
        if title.startswith(f"{group.__name__}("):  # what dataclasses write for a docstring
            title = "This script"
        sections.append((title, [spec for spec in specs.values() if spec.group is group]))
    return sections


def _argument_settings(spec: Spec, recipes: Recipes) -> OptionValues:
    text = spec.help
    if spec.default not in (None, ..., (), "") and "Default:" not in text:
        text += f" Default: {as_typed(spec.default)}."
    by_recipe = [
        f"{name}: {as_typed(recipe[spec.name])}"
        for name, recipe in recipes.items()
        if spec.name in recipe
    ]
    if by_recipe:
        text += f" ({'; '.join(by_recipe)})"
    metavar = "|".join(spec.choices) or _METAVARS.get(spec.kind, "TEXT")
    settings = {"help": text.replace("%", "%%"), "metavar": metavar}
    if spec.many:
        settings |= {"nargs": "+", "action": "extend" if spec.verbatim else "store"}
    elif spec.kind is bool:
        settings |= {"nargs": "?", "const": "true"}
    return settings
