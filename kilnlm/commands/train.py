"""`kilnlm train` is train.py. Its help is printed here, which saves importing torch."""

from kilnlm.cli import HELP_FLAGS, parse_train_command


def main(argv: list[str]) -> None:
    if HELP_FLAGS & set(argv):
        parse_train_command(argv)  # This prints the help and exits.
    from train import main as train

    train(argv)
