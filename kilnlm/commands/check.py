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

    # Imported only now, so that --help and mistakes in the settings don't wait for torch.
    from data import TrainLoader
    from kilnlm.frozen_models import collecting_frozen_models
    from kilnlm.layers.roles import idle_params
    from kilnlm.optim.optimizers import check_optimizer_settings
    from kilnlm.pretraining import Pretraining, with_tokens_budget
    from kilnlm.probes.flops import planned_flops
    from kilnlm.probes.runner import run_probe
    from kilnlm.probes.suite import BATCHES, ROWS, all_probes
    from kilnlm.settings.registry import find, optimizer_names
    from models import construct_model
    from torch_utils import World, explain_failures, pytorch_setup

    launched = pytorch_setup(given)
    world = World(launched.device, launched.dtype)  # The probes run in one process.
    given = check_optimizer_settings(given, world.device)
    mode = Pretraining(given)
    facts = mode.facts()
    if facts.hf_config:
        refuse_layers_for_hugging_face(given)
    given = with_tokens_budget(given, facts)
    cfg = resolve(given, facts.vocab_size, facts.n_rows, 1)
    record = Record.new(given, cfg, facts)
    small = Record.new(given, cfg.replace(batch_size=ROWS, micro_batch_size=ROWS, num_workers=0), facts)
    with explain_failures(), collecting_frozen_models():
        model = construct_model(cfg, meta=True, hf_config=facts.hf_config)
        total = sum(param.numel() for param in model.parameters())
        idle = idle_params(model)
        print_row("parameters", f"{total:,}, {total - idle:,} active for a token" if idle else f"{total:,}")
        flops = planned_flops(model, world)
        tokens = cfg.rows_in(0, cfg.steps_budget) * cfg.seq_len
        print_row("FLOPs", f"{flops:,} a token, {flops * tokens:.3g} in all" if flops else "not known")
        if any(find("optimizer", name, cfg.plugins).closure for name in optimizer_names(cfg)):
            print_row("", "each call of the optimizer's closure costs as much again")
        for label, text in mode.datasets.describe(record, Progress()):
            print_row(label, text)
        del model

        failed = []
        loader = TrainLoader(mode.datasets, small, world)
        batches = [loader.micro_batches(index * ROWS)[0] for index in range(BATCHES)]
        for probe in all_probes(lambda cfg: construct_model(cfg, hf_config=facts.hf_config), cfg, world, batches):
            verdict = run_probe(probe)
            print_row(probe.name, str(verdict))
            if verdict.outcome == "FAILED":
                failed.append(probe.name)
    if failed:
        raise UserError(f"this config's results would be wrong: see {', '.join(failed)}")


def print_row(label: str, text: str) -> None:
    print(f"{label:<17}{text}", flush=True)
