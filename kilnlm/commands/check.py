"""usage: kilnlm check --config FILE [--job_idx K] [--json] [key=value ...]

Measure a config's peak memory and time on this device, try its model and optimizer on a few rows,
and write no run. Given vocab_size, it works before the data exists. With --json it prints one object.
The exit code is 2 if a probe fails that would make this config's results wrong."""

from kilnlm.cli import parse_train_command
from kilnlm.messages import UserError
from kilnlm.settings_checks import NoTrainingData


def main(argv: list[str]) -> None:
    arguments = [argument for argument in argv if argument != "--json"]
    try:
        given, _ = parse_train_command(arguments, __doc__, record=False)
    except NoTrainingData:
        given, _ = parse_train_command([*arguments, "trainset_path=trainset_path"], __doc__, record=False)
    if given.mode != "pretrain":
        raise UserError(f"check probes language models, and this is mode={given.mode}")

    # Imported only now, so that --help and mistakes in the settings don't wait for torch.
    from kilnlm.check import check_config

    check_config(given, as_json="--json" in argv)
