"""Each example gives the losses of a plain PyTorch loop, however its batch is split, and resumes bit for bit.

plain.py says what a file in plain_loops/ must have.
"""

import functools
import json
import runpy
from pathlib import Path
from unittest import mock

import plain
import pytest
import torch
from helpers import ROOT, TINY, Lab, call, random_ids, write_tokens

import train

LOOPS = Path(__file__).parent / "plain_loops"
EXAMPLES = sorted(path.stem for path in LOOPS.glob("*.py"))
N_TOKENS = plain.STEPS * plain.BATCH * plain.SEQ_LEN
IDS = random_ids(N_TOKENS + 1, seed=2) ** 2 % 61  # Some ids are more frequent than others, so there is much to learn.
STOP = 3


class Example:
    """A run of one example in one process, which is called "a", and the losses of its plain loop."""

    def __init__(self, name, folder):
        loop = runpy.run_path(str(LOOPS / f"{name}.py"))
        self.lab = lab = Lab(folder)
        settings = {key: value for key, value in TINY.items() if key not in plain.TRANSFORMER} | plain.COMMON
        settings["trainset_path"] = write_tokens(folder / "skewed", IDS, plain.VOCAB)
        settings |= {"validset_path": str(folder / "valid"), "out_dir": str(lab.out)}
        lab.config.write_text(json.dumps(settings))
        self.settings = {"plugins": ROOT / "examples" / f"{name}.py"} | loop["SETTINGS"]
        if "prepare" in loop:
            self.settings |= loop["prepare"](lab)

        weights, facts = {}, train.model_facts

        def keep_initial_weights(engine):
            weights.update({key: value.detach().clone().requires_grad_() for key, value in engine.params.items()})
            return facts(engine)

        with mock.patch.object(train, "model_facts", keep_initial_weights):
            lab.run("a", **self.settings)
        ids, shape = torch.from_numpy(IDS), (plain.STEPS, plain.BATCH, plain.SEQ_LEN)
        batches = list(zip(ids[:-1].view(shape), ids[1:].view(shape), strict=True))
        self.expected = loop["losses"](weights, batches, folder)

    def assert_follows_the_loop(self, run):
        assert len(self.expected) == plain.STEPS
        assert self.lab.column("train/loss", run) == pytest.approx(self.expected, abs=1e-4), self.settings["plugins"]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return functools.cache(lambda name: Example(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_follows_its_plain_loop_with_any_micro_batch_and_resumes_exactly(example, name):
    case = example(name)
    case.assert_follows_the_loop("a")
    case.lab.run("split", **case.settings, micro_batch_size=1)
    case.assert_follows_the_loop("split")
    for stop in (STOP, None):
        case.lab.run("resumed", **case.settings, stop_at_step=stop)
    case.lab.assert_identical("resumed", "a")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_every_example_does_so_on_two_ranks(example, tmp_path, parallel):
    cases = [example(name) for name in EXAMPLES]
    runs = [(parallel, None), (f"{parallel}_resumed", STOP), (f"{parallel}_resumed", None)]
    commands = [
        case.lab.arguments(run, **case.settings, parallel=parallel, micro_batch_size=1, stop_at_step=stop)
        for case in cases
        for run, stop in runs
    ]
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", tmp_path / "commands.json", ranks=2)
    assert result.returncode == 0 and "error: " not in result.stderr, result.stderr
    for case in cases:
        case.assert_follows_the_loop(parallel)
        assert case.lab.column("flops", parallel) == case.lab.column("flops", "a")
        case.lab.assert_identical(f"{parallel}_resumed", parallel)
