"""usage: kilnlm check --config FILE [--job_idx K] [key=value ...]

Try a config's model and optimizer on a few rows, and write no run. The exit code is 2 if a probe
fails that would make this config's results wrong."""

from kilnlm.cli import parse_train_command
from kilnlm.experiment.record import Progress, Record
from kilnlm.messages import UserError
from kilnlm.settings.checks import refuse_layers_for_hugging_face
from kilnlm.settings.resolve import resolve


def main(argv: list[str]) -> None:
    given, _ = parse_train_command(argv, __doc__, record=False)
    if given.mode != "pretrain":
        raise UserError(f"check probes language models, and this is mode={given.mode}")

    from data import TrainLoader
    from kilnlm.layers.roles import idle_params
    from kilnlm.optim.optimizers import with_tried_optimizers
    from kilnlm.pretraining import Pretraining
    from kilnlm.probes.runner import run_probe
    from kilnlm.probes.suite import BATCHES, ROWS, all_probes
    from models import construct_model
    from torch_utils import World, explain_failures, pytorch_setup

    found = pytorch_setup(given)
    given = with_tried_optimizers(given, found.device)
    mode = Pretraining(given)
    facts, world = mode.facts(), World(found.device, found.dtype)
    if facts.hf_config:
        refuse_layers_for_hugging_face(given)
    record = Record.new(given, cfg := resolve(given, facts.vocab_size, facts.n_rows, 1), facts)
    small = Record.new(given, cfg.replace(batch_size=ROWS, micro_batch_size=ROWS, num_workers=0), facts)
    with explain_failures():
        model = construct_model(cfg, meta=True, hf_config=facts.hf_config)
        total, idle = sum(param.numel() for param in model.parameters()), idle_params(model)
        lines = [("parameters", f"{total:,}, {total - idle:,} active for a token" if idle else f"{total:,}")]
        flops, tokens = model.flops_per_token(), cfg.rows_in(0, cfg.steps_budget) * cfg.seq_len
        lines.append(("FLOPs", f"{flops:,} a token, {flops * tokens:.3g} in all" if flops else "not known"))
        for label, text in [*lines, *mode.datasets.describe(record, Progress())]:
            print(f"{label:<17}{text}", flush=True)
        del model

        loader, failed = TrainLoader(mode.datasets, small, world), []
        batches = [loader.micro_batches(index * ROWS)[0] for index in range(BATCHES)]
        for probe in all_probes(lambda cfg: construct_model(cfg, hf_config=facts.hf_config), cfg, world, batches):
            verdict = run_probe(probe)
            print(f"{probe.name:<17}{verdict}", flush=True)
            if verdict.outcome == "FAILED":
                failed.append(probe.name)
    if failed:
        raise UserError(f"this config's results would be wrong: see {', '.join(failed)}")
