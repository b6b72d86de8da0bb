"""One option: its help, its bounds, and how a written value becomes a typed one."""

import dataclasses
import inspect
import math
import operator
import os
import re
import types
import typing
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from byolkit.core.errors import UserError

T = TypeVar("T")

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
# No shell expands the ~ of --flag=~/x, or of a config.
_NAMES_A_PATH = re.compile(
    r"(file|dir|_path|_name|model|input|output|checkpoint|init_from|teacher|classifier)$"
)


def option(
    default: Any,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    may_change: bool = False,
    verbatim: bool = False,
) -> Any:
    """A field of an options dataclass. A default of `...` makes the flag required.

    A default of None under a type without None leaves the option open, until `fill` gives it the
    value that suits the model or the data.

    - `may_change`: a run may resume with another value. `adjustable` makes such an option.
    - `verbatim`: the value is the user's own text, which may be empty, or `none`, or hold spaces
      and commas. A list's flag may then stand several times.

    A subclass that gives no help, as in `learning_rate: float = 1e-3`, keeps its parent's settings.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    said = {"help": help, "may_change": may_change, "verbatim": verbatim, "bounds": bounds}
    return dataclasses.field(default=default, metadata=said if help else {})


adjustable = partial(option, may_change=True)


def fill(options: T, **defaults: Any) -> T:
    """A copy in which those of these options that are None have these values."""
    open_ones = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return dataclasses.replace(options, **open_ones)  # type: ignore[type-var]


def refuse_changed(options: object, group: type, cure: str) -> None:
    """For the options of a method that is not in use: another value would do nothing."""
    specs = specs_of(type(options))
    for name in inspect.get_annotations(group):
        if getattr(options, name) != specs[name].default:
            raise UserError(f"--{name} {cure}")


@dataclasses.dataclass(frozen=True)
class Spec:
    name: str
    kind: Any  # of the value, or of each item if `many`
    many: bool
    optional: bool
    default: Any
    group: type
    help: str = ""
    bounds: dict[str, float] = dataclasses.field(default_factory=dict)
    may_change: bool = False
    verbatim: bool = False

    @property
    def is_open(self) -> bool:
        return self.default is None and not self.optional

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def convert(self, written: str | Sequence[str] | None) -> Any:
        """The typed value, or a ValueError that says what is expected."""
        if written is None:
            if self.many or self.optional or self.is_open:
                return () if self.many and not self.is_open else None
            raise ValueError("it needs a value")
        if self.many:
            items = [written] if isinstance(written, str) else written
            if self.verbatim:
                return tuple(map(self._convert_one, items))
            words = [word for item in items for word in item.replace(",", " ").split()]
            return tuple(self._convert_one(word) for word in words if word.lower() != "none")
        if not isinstance(written, str):
            raise ValueError("it takes one value, not a list")
        if self.optional and not self.verbatim and written.lower() in ("none", "null", ""):
            return None
        return self._convert_one(written)

    def _convert_one(self, word: str) -> Any:
        if self.choices:
            for choice in self.choices:
                if choice.lower() == word.lower():
                    return choice
            raise ValueError(f"{word!r} is not one of {', '.join(self.choices)}")
        if self.kind is bool:
            if word.strip().lower() not in _BOOLEANS:
                raise ValueError(f"{word!r} is neither true nor false")
            return _BOOLEANS[word.strip().lower()]
        if self.kind in (int, float):
            return self._bounded(_number(word, self.kind))
        is_path = self.kind is Path or _NAMES_A_PATH.search(self.name)
        return self.kind(os.path.expanduser(word) if is_path else word)

    def _bounded(self, number: float) -> float:
        if not all(_BOUNDS[name](number, bound) for name, bound in self.bounds.items()):
            wanted = [f"{name.replace('_', ' ')} {bound}" for name, bound in self.bounds.items()]
            raise ValueError(f"{number} is impossible: it must be {' and '.join(wanted)}")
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


def _declaration(options_class: type, name: str) -> tuple[type, dict[str, Any]]:
    """The nearest class that gives the option a help text, and what it says."""
    for owner in options_class.__mro__:
        is_own = name in inspect.get_annotations(owner)
        if is_own and (said := vars(owner)["__dataclass_fields__"][name].metadata):
            return owner, dict(said)
    return options_class, {}
