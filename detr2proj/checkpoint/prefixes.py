"""The prefixes in MODEL.SKIP_WEIGHTS. A prefix consists of whole components of a key; `*` matches any index."""

import re
from collections.abc import Collection, Iterable, Iterator

from ..errors import UserError


def select_keys(keys: Collection[str], prefixes: Iterable[str]) -> set[str]:
    selected = set()
    for prefix in prefixes:
        pattern = re.compile(re.escape(prefix.removesuffix(".")).replace(r"\*", r"\d+") + r"(\.|$)")
        if not (matches := set(filter(pattern.match, keys))):
            raise UserError(
                f"MODEL.SKIP_WEIGHTS has '{prefix}', which matches no weight of the model or the checkpoint."
            )
        selected |= matches
    return selected


def find_covering_prefixes(keys: Collection[str], other_keys: Collection[str]) -> list[str]:
    """Returns the shortest prefixes that match all of `keys` and no other key in `other_keys`."""
    excluded = {prefix for key in set(other_keys) - set(keys) for prefix in _generate_prefixes(key)}
    return sorted({next(prefix for prefix in _generate_prefixes(key) if prefix not in excluded) for key in keys})


def _generate_prefixes(key: str) -> Iterator[str]:
    """Yields the prefixes of `key`, from the most general to `key` itself."""
    components = key.split(".")
    for length in range(1, len(components) + 1):
        yield ".".join("*" if component.isdecimal() else component for component in components[:length])
        yield ".".join(components[:length])
