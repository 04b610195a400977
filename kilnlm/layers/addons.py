"""Layers that change a tensor on its way through the model, at one of the places in kilnlm/settings/registry.py."""

from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.init import build_module
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import find, listed


class Addons(nn.ModuleDict):
    """Those of `addons` that act at one place, in their order. With none it holds nothing and does nothing."""

    def __init__(self, place: str, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        self.place = place
        for name in listed(cfg.addons):
            if build := find("addon", name, cfg.plugins).places.get(place):
                self[name] = build_module(build, f"layers.{layer_index}.{place}.{name}", cfg, layer_index)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, addon in self.items():
            x = addon(x, context.for_part(f"{self.place}.{name}"))
        return x
