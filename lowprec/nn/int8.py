"""Which of a linear layer's products are rounded to eight bits."""

from typing import NamedTuple

from torch import Tensor, nn

from lowprec.kernels.joint import JointWeights


class PanelCache:
    """Frozen weights, rounded and packed at their first use. They give the same bits as packing at each use does."""

    def __init__(self) -> None:
        self._kept: dict[bool, tuple[list[tuple[int, int]], Tensor | None]] = {}

    def of(self, joint: JointWeights, backward: bool) -> Tensor | None:
        contents = [(weight.data_ptr(), weight._version) for weight in joint.weights]
        if backward not in self._kept or self._kept[backward][0] != contents:
            self._kept[backward] = contents, joint.panels(backward)
        return self._kept[backward][1]


class Int8(NamedTuple):
    forward: bool = False
    backward: bool = False
    panels: PanelCache | None = None

    def packed(self, joint: JointWeights, backward: bool) -> Tensor | None:
        """The weights for that product, if they are packed once."""
        return self.panels.of(joint, backward) if self.panels and (backward or self.forward) else None

    @staticmethod
    def turn_on(layer: nn.Module, packs_once: bool) -> None:
        layer.__dict__["_int8"] = Int8(True, True, PanelCache() if packs_once else None)

    @staticmethod
    def turn_off(layer: nn.Module) -> None:
        layer.__dict__.pop("_int8", None)

    @staticmethod
    def of(layer: nn.Module) -> "Int8":
        """Rounding a forward product adds noise, as dropout does, so a layer in eval mode keeps 16 bits there."""
        chosen = layer.__dict__.get("_int8", _OFF)
        return chosen if layer.training or not chosen.forward else chosen._replace(forward=False)


_OFF = Int8()
