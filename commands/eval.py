"""usage: kilnlm eval MODEL [key=value ...]

Print the validation loss, perplexity, bits per byte and next-token accuracy as one JSON line. MODEL is a run
folder, a checkpoint, or a Hugging Face name or folder. Under torchrun the processes share the work.

Keys: validset_path, valid_tokens, seq_len, intra_doc_masking, separator_id and token_dtype, which default to the
run's; plugins, micro_batch_size, dtype, device, tokenizer, trust_remote_code and import_packages."""

import dataclasses
import json
import math

from absl import flags

from corpus.datasets import open_validation
from experiment.cli import parse_model_command
from experiment.run_log import perplexity
from support.messages import RunError, UserError

KEYS = (
    "validset_path",
    "valid_tokens",
    "seq_len",
    "intra_doc_masking",
    "separator_id",
    "token_dtype",
    "dtype",
    "micro_batch_size",
)
BATCH_TOKENS = 2048  # Accuracy needs the logits whole, so batches are small.


def main(argv: list[str]) -> None:
    name, overrides = parse_model_command(flags.FlagValues(), argv, __doc__)

    import torch
    import torch.nn.functional as F

    from data import ValidLoader
    from layers.loss import IGNORE
    from torch_utils import all_sum, destroy_ddp, explain_failures, pytorch_setup
    from transfer.source import open_with_overrides

    source = open_with_overrides(name, overrides, KEYS)
    cfg = source.settings
    if not cfg.validset_path:
        raise UserError(f"{name} names no validation data: set validset_path to a folder that `kilnlm prepare` wrote")
    datasets = open_validation(cfg, source.vocabulary)
    source.check_fits(datasets.vocabulary, cfg.validset_path)
    world = pytorch_setup(cfg)
    given = any(text.lower().startswith("micro_batch_size=") for text in overrides)
    rows = cfg.micro_batch_size if given else math.ceil(BATCH_TOKENS / cfg.seq_len)
    loader = ValidLoader(datasets, dataclasses.replace(cfg, micro_batch_size=rows, batch_size=rows * world.size), world)

    sums = [0.0, 0.0, 0.0]
    with explain_failures(), torch.no_grad():
        model = source.load().to(world.device)
        for batch in loader:
            with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
                logits = model.logits(*(x.to(world.device) for x in (batch.inputs, batch.positions) if x is not None))
            logits, targets = logits.float().flatten(0, 1), batch.targets.flatten().to(world.device)
            loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
            parts = (loss, (logits.argmax(-1) == targets).sum(), (targets != IGNORE).sum())
            sums = [total + part.item() for total, part in zip(sums, parts, strict=True)]
        total, hits, tokens = all_sum(list(sums), world)
    destroy_ddp()
    if not math.isfinite(total):
        raise RunError(f"the loss is {total}: try dtype=float32")
    if world.rank == 0:
        more = {"valid/ppl": perplexity(total / tokens), "valid/accuracy": hits / tokens, "tokens": round(tokens)}
        print(json.dumps(datasets.valid_metrics(total / tokens) | more | {"seq_len": cfg.seq_len}))
