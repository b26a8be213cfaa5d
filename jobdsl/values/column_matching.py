"""The rule that matches the columns of new rows to those of the table or file that receives them."""

from collections import defaultdict
from collections.abc import Sequence

from jobdsl.errors import Error
from jobdsl.values.context import get_context

_MAX_LISTED_NAMES = 10


def match_columns(target_names: Sequence[str], source_names: Sequence[str], hint: str = "") -> list[int]:
    """Return the index in `source_names` for each of `target_names`, ignoring letter case.

    The same names in another order match by name. Other names match by position. Raise `Error`, ending in `hint`, if
    the counts differ or if a name that both sides have would match a different column.
    """
    positions = list(range(len(target_names)))
    if target_names == source_names:
        return positions
    target_indices = {name.lower(): index for index, name in enumerate(target_names)}
    source_indices = {name.lower(): index for index, name in enumerate(source_names)}
    missing = [name for name in target_names if name.lower() not in source_indices]
    unexpected = [name for name in source_names if name.lower() not in target_indices]
    details = f"{_format_names('Missing', missing)}{_format_names('Unexpected', unexpected)} {hint}".rstrip()
    if len(target_names) != len(source_names):
        raise Error(f"The table has {len(target_names)} columns, but the new rows have {len(source_names)}.{details}")
    if not (missing or unexpected):
        return [source_indices[name.lower()] for name in target_names]
    for source_index, name in enumerate(source_names):
        if (target_index := target_indices.get(name.lower(), source_index)) != source_index:
            raise Error(
                f"The column '{name}' is at index {target_index} in the table but {source_index} in the new rows, "
                f"so the columns match neither by name nor by position.{details}"
            )
    return positions


def _format_names(label: str, names: Sequence[str]) -> str:
    if not names:
        return ""
    ending = ", ..." if len(names) > _MAX_LISTED_NAMES else "."
    return f" {label}: {', '.join(names[:_MAX_LISTED_NAMES])}{ending}"


def rename_case_collisions(names: Sequence[str]) -> list[str]:
    """Return `names`, with its index appended to each name that differs from another only in letter case.

    Column lookup ignores case, so if one of them kept its name, it would be returned in place of the others.
    """
    variants: dict[str, set[str]] = defaultdict(set)
    for name in names:
        variants[name.lower()].add(name)
    new_names = list(names)
    for index, name in enumerate(names):
        if len(variants[name.lower()]) > 1:
            while new_names[index].lower() in variants:
                new_names[index] += f"_{index}"
            get_context().log(
                f"The column '{name}' is named '{new_names[index]}', because another differs only in case."
            )
    return new_names
