"""Looped layers: the model has `distinct_blocks` blocks, and runs them again and again until it is `n_layers` deep.

kilnlm train plugins=examples/looped.py block=looped n_layers=6 distinct_blocks=2
"""

import kilnlm

kilnlm.setting("distinct_blocks", 2, "how many blocks have weights of their own", model=True, low=1)


@kilnlm.block("looped")
class Looped(kilnlm.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.period = cfg.distinct_blocks

    def share(self, earlier):
        # To share only a part, assign it and return nothing: self.mlp = earlier[0].mlp
        if len(earlier) >= self.period:
            return earlier[-self.period]
