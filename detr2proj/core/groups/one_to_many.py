"""H-DETR's extra queries, several of which are matched to each object."""

from dataclasses import dataclass

from ..structures import QueryGroup


@dataclass(frozen=True)
class OneToMany:
    """Extra queries that follow the main queries in one initialiser, so the main group gets the top proposals."""

    num_queries: int
    repeats: int
    weight: float

    def create_group(self, span: slice) -> QueryGroup:
        return QueryGroup("one2many", span, repeats=self.repeats, weight=self.weight)
