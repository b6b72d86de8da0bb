"""One option: its help, its bounds, and how a written value becomes a typed one."""

import dataclasses
import inspect
import math
import operator
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from byolkit.core.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")

Written = str | list[str] | None  # a value as it stands in a flag or in a config
OptionValues = dict[str, Any]  # by name; each value has its own option's type

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
# No shell expands the ~ of --flag=~/x, or of a config.
_NAMES_A_PATH = re.compile(
    r"(file|dir|_path|_name|model|input|output|checkpoint|init_from|teacher|classifier)$"
)


def option(
    default: object,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    may_change: bool = False,
    verbatim: bool = False,
) -> Any:  # as `dataclasses.field`, it must pass for a value of the field's type
    """A field of an options dataclass. A default of `...` makes the flag required.

    A default of None under a type without None leaves the option open, until `fill` gives it the
    value that suits the model or the data.

    - `may_change`: a run may resume with another value. `adjustable` makes such an option.
    - `verbatim`: the value is the user's own text, which may be empty, or `none`, or hold spaces
      and commas. A list's flag may then stand several times.

    A subclass that gives no help, as in `learning_rate: float = 1e-3`, keeps its parent's settings.
    """
    if not help:
        return dataclasses.field(default=default)
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    metadata = {
        "help": help,
        "may_change": may_change,
        "verbatim": verbatim,
        "bounds": {name: bound for name, bound in bounds.items() if bound is not None},
    }
    return dataclasses.field(default=default, metadata=metadata)


adjustable = partial(option, may_change=True)


def fill(options: Options, **defaults: object) -> Options:
    """A copy of `options` in which each of these that is still None has the given value."""
    missing = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return dataclasses.replace(options, **missing)


def refuse_changed(
    options: object,
    group: type | Iterable[str],
    cure: str,
    defaults: Mapping[str, object] | None = None,
) -> None:
    """Raise UserError if an option was set that belongs to a method which is not in use.

    `group` is the dataclass that declares those options, or their names. `defaults` replaces their
    declared defaults, as a recipe does. In `cure`, "{default}" stands for the option's.
    """
    specs = specs_of(type(options))
    names = inspect.get_annotations(group) if isinstance(group, type) else group
    for name in filter(specs.__contains__, names):
        default = (defaults or {}).get(name, specs[name].default)
        if getattr(options, name) not in (default, specs[name].default):
            raise UserError(f"--{name} {cure.replace('{default}', as_typed(default))}")


def as_typed(value: object) -> str:
    """A value as the user would type it after its flag."""
    if isinstance(value, tuple | list):
        return " ".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that is declared about one option."""

    name: str
    kind: type  # of the value, or of each item if `many`
    many: bool
    optional: bool
    default: object
    group: type  # the class under whose title --help lists it
    help: str = ""
    bounds: dict[str, float] = dataclasses.field(default_factory=dict)
    may_change: bool = False
    verbatim: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the script must `fill` it."""
        return self.default is None and not self.optional

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def convert(self, written: Written) -> object:
        """The typed value, or a ValueError that says what is expected."""
        if written is None:
            return self._empty_value()
        if self.many:
            return self._convert_many([written] if isinstance(written, str) else written)
        if not isinstance(written, str):
            raise ValueError("it takes one value, not a list")
        if self.optional and not self.verbatim and written.lower() in ("none", "null", ""):
            return None
        return self._convert_one(written)

    def _empty_value(self) -> tuple[()] | None:
        if self.many and not self.is_open and self.default is not None:
            return ()
        if self.optional or self.is_open:
            return None
        raise ValueError("it needs a value")

    def _convert_many(self, items: Sequence[str]) -> tuple[object, ...]:
        if self.verbatim:
            return tuple(map(self._convert_one, items))
        words = []
        for item in items:
            is_path = self._names_a_path and os.path.exists(os.path.expanduser(item))
            words += [item] if is_path else item.replace(",", " ").split()
        return tuple(self._convert_one(word) for word in words if word.lower() != "none")

    @property
    def _names_a_path(self) -> bool:
        return self.kind is Path or bool(_NAMES_A_PATH.search(self.name))

    def _convert_one(self, word: str) -> object:
        if self.choices:
            for choice in self.choices:
                if choice.lower() == word.lower():
                    return choice
            raise ValueError(f"{word!r} is not one of {', '.join(self.choices)}")
        if self.kind is bool:
            if word.strip().lower() not in _TRUE + _FALSE:
                raise ValueError(f"{word!r} is neither true nor false")
            return word.strip().lower() in _TRUE
        if self.kind in (int, float):
            return self._bounded(_number(word, self.kind))
        return self.kind(os.path.expanduser(word) if self._names_a_path else word)

    def _bounded(self, number: float) -> float:
        if not all(_BOUNDS[name](number, bound) for name, bound in self.bounds.items()):
            limits = [f"{name.replace('_', ' ')} {bound}" for name, bound in self.bounds.items()]
            raise ValueError(f"{number} is impossible: it must be {' and '.join(limits)}")
        return number


def _number(word: str, kind: type) -> float:
    try:
        number = float(word)
    except ValueError:
        advice = " (write decimals with a point)" if "," in word else ""
        raise ValueError(f"{word!r} is not a number{advice}") from None
    if not math.isfinite(number):
        raise ValueError(f"{word!r} is not a finite number")
    if kind is int:
        if not number.is_integer():
            raise ValueError(f"{word!r} is not a whole number")
        return int(word) if word.isdigit() else int(number)
    return number


def specs_of(options_class: type) -> dict[str, Spec]:
    """Every option of a dataclass, by name."""
    hints = typing.get_type_hints(options_class)
    specs = {}
    for field in dataclasses.fields(options_class):
        kind = hints[field.name]
        optional = typing.get_origin(kind) in (types.UnionType, typing.Union)
        if optional:
            kind = next(part for part in typing.get_args(kind) if part is not types.NoneType)
        many = typing.get_origin(kind) in (tuple, list)
        if many:
            kind = typing.get_args(kind)[0]
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        elif default is dataclasses.MISSING:
            default = ...
        group, metadata = _declaration(options_class, field.name)
        specs[field.name] = Spec(field.name, kind, many, optional, default, group, **metadata)
    return specs


def _declaration(options_class: type, name: str) -> tuple[type, OptionValues]:
    """The nearest class that gives the option a help text, and what it declares."""
    for owner in options_class.__mro__:
        if name in inspect.get_annotations(owner):
            metadata = vars(owner)["__dataclass_fields__"][name].metadata
            if metadata:
                return owner, dict(metadata)
    return options_class, {}
