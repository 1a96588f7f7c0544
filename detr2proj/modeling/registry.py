"""The part registries. Each holds factories, which are called with the config and the arguments noted below."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from ..errors import UserError


class PartRegistry(Registry):
    """A Detectron2 registry whose entry is selected by the config key `<prefix>.<key>`."""

    def __init__(self, key: str, prefix: str = "MODEL.DETR") -> None:
        self.key = f"{prefix}.{key}"
        super().__init__(self.key)

    def named[Factory: Callable[..., Any]](self, name: str) -> Callable[[Factory], Factory]:
        """Returns a decorator that registers a factory under `name` instead of the factory's `__name__`."""

        def register(factory: Factory) -> Factory:
            self._do_register(name, factory)
            return factory

        return register

    def _do_register(self, name: str, factory: Any) -> None:
        """Registers `factory` as `name`. Replaces an entry from the same module, such as a rerun notebook cell."""
        if name in self and getattr(self.get(name), "__module__", None) == getattr(factory, "__module__", ""):
            del self._obj_map[name]
        super()._do_register(name, factory)

    def build(self, cfg: CfgNode, *arguments: Any) -> Any:
        return self.get_factory(attrgetter(self.key)(cfg))(cfg, *arguments)

    def get_factory(self, name: str) -> Callable[..., Any]:
        if name not in self:
            raise UserError(
                f"{self.key} cannot be '{name}'. Choose from: {', '.join(sorted(dict(self)))}. "
                "To register a custom part, import its module first, or pass --import MODULE."
            )
        return self.get(name)


TASK = PartRegistry("TASK")
NECK = PartRegistry("NECK")  # the ShapeSpec of each input map; the set of needs of all other parts
ENCODER = PartRegistry("ENCODER.NAME")
HEADS = PartRegistry("HEADS.NAME")  # whether the queries have references
MASK_HEAD = PartRegistry("MASK_HEAD")  # the ShapeSpec of each map in MASKS.IN_FEATURES
QUERY_INIT = PartRegistry("QUERIES.NAME")  # whether the query position reads an embedding
QUERY_POSITION = PartRegistry("DECODER.POSITION")
ENCODER_ATTENTION = PartRegistry("ENCODER.ATTENTION")  # the layer's index
SELF_ATTENTION = PartRegistry("DECODER.SELF_ATTENTION")  # the layer's index
CROSS_ATTENTION = PartRegistry("DECODER.CROSS_ATTENTION")  # the layer's index
DECODER_PLUGIN = PartRegistry("DECODER.PLUGIN")  # a function from logits to class probabilities
CLASS_LOSS = PartRegistry("LOSS.NAME")
LOSS_TERM = PartRegistry("LOSS.TERMS")  # the class loss
MATCHER = PartRegistry("MATCHER.NAME")  # the loss terms
