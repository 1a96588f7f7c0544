import torch
from torch import Tensor

from ..structures import QueryGroup


def build_attention_mask(groups: tuple[QueryGroup, ...], device: torch.device) -> Tensor | None:
    """Returns a mask [Q, Q] that is True where the row's query may not attend to the column's query.

    Returns None if only the main group has queries.
    """
    main, total = groups[0].span, groups[-1].span.stop
    if total == main.stop:
        return None
    blocked = torch.ones(total, total, dtype=torch.bool, device=device)
    for group in groups:
        block = group.block_index
        blocked[group.span, group.span] = False if block is None else block[:, None] != block
        if group.attends_to_main:
            blocked[group.span, main] = False
    return blocked
