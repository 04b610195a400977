"""A callback that writes every logged number to TensorBoard files in the run's folder.

pip install tensorboard
kilnlm train plugins=examples/tensorboard_log.py callbacks=tensorboard exp_name=watched
tensorboard --logdir runs
"""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

import kilnlm


@kilnlm.callback("tensorboard")
class TensorBoard:
    def __init__(self, cfg, model):
        self.folder = Path(cfg.out_dir, cfg.exp_name, "tensorboard").expanduser()
        self.writer = None  # Every rank builds the callback, but only rank 0 calls on_log, so that opens the file.

    def on_log(self, row):
        if self.writer is None:
            # After a crash, a resumed run repeats some steps. purge_step hides what was written for them before.
            self.writer = SummaryWriter(self.folder, purge_step=row["step"])
        for name, value in row.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(name, value, row["step"])
        self.writer.flush()
