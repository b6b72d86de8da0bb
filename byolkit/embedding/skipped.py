"""One warning for all the inputs that got no vector."""

from collections.abc import Sequence

from byolkit.readers.inputs import Input

_MOST_IDS = 10  # for each fault
_MOST_FAULTS = 10


def describe_skipped(skipped: Sequence[Input]) -> str:
    """Their number, and for each fault the first few ids."""
    by_fault: dict[str, list[Input]] = {}
    for item in skipped:
        by_fault.setdefault(item.fault, []).append(item)
    parts = [_describe(fault, items) for fault, items in by_fault.items()]
    if len(parts) > _MOST_FAULTS:
        parts[_MOST_FAULTS:] = [f"and {len(parts) - _MOST_FAULTS:,} more faults"]
    count = "1 row has" if len(skipped) == 1 else f"{len(skipped):,} rows have"
    return f"{count} no vector. {'; '.join(parts)}."


def _describe(fault: str, items: list[Input]) -> str:
    ids = ", ".join(item.id or item.name for item in items[:_MOST_IDS])
    if len(items) > _MOST_IDS:
        ids += f" and {len(items) - _MOST_IDS:,} more"
    first = items[0]
    if first.id in (None, first.name):
        return f"{ids}: {fault}"
    if len(items) == 1:
        return f"Id {ids} ({first.name}): {fault}"
    return f"Ids {ids} (the first is {first.name}): {fault}"
