"""Open a trained memory, for use."""

import dataclasses
from typing import Any

from checkpoint_utils import load_weights, read_tensors
from kilnlm import files
from kilnlm.experiment.identity import check_code
from kilnlm.memory.model import MemoryModel
from kilnlm.messages import UserError
from kilnlm.settings.plugins import refuse_others_patches
from kilnlm.transfer.source import find_checkpoint, inherited_settings
from torch_utils import pytorch_setup


def open_memory(name: str, **changes: Any) -> tuple[MemoryModel, str]:
    """The model, and what a bank knows its checkpoint by."""
    checkpoint = find_checkpoint(files.user_path(name))
    if not checkpoint or checkpoint.record.settings.mode != "amortize":
        raise UserError(f"{name} is no run or checkpoint of mode=amortize")
    cfg = dataclasses.replace(inherited_settings(checkpoint), **changes)
    refuse_others_patches(cfg)
    check_code(checkpoint.record, checkpoint.path.parent, cfg, trains=False)
    model, weights = MemoryModel(cfg), read_tensors(checkpoint)
    if {"base": model.base.checksum} != checkpoint.record.data.hf_config:
        raise UserError(f"{cfg.base} has other weights than the base that {name} was trained with: set base=")
    load_weights(model, weights, name)
    return model.to(pytorch_setup(cfg).device).eval(), "".join(file["sha256"] for file in checkpoint.files.values())
