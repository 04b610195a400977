"""Starting from a trained model, and scoring one, on token files that may not be its own."""

import json
from unittest import mock

import numpy as np

from kilnlm import files


def raw_tokens(path, seed):
    np.random.default_rng(seed).integers(256, size=4000).astype(np.uint16).tofile(path)
    return path


def test_init_from_verifies_its_checkpoint_once(lab):
    lab.run()
    with mock.patch.object(files, "sha256", wraps=files.sha256) as sha256:
        lab.run(exp_name="continued", init_from=lab.out / "a")
    assert sum(call.args[0].is_relative_to(lab.out / "a") for call in sha256.call_args_list) == 1


def test_token_files_that_name_no_tokenizer_need_the_user_to_state_it(lab, kilnlm):
    train, valid = raw_tokens(lab.root / "raw_train.bin", 0), raw_tokens(lab.root / "raw_valid.bin", 1)
    data = {"trainset_path": train, "validset_path": valid, "token_dtype": "uint16", "vocab_size": 257}
    lab.run(**data, tokenizer="bytes")
    own = json.loads(kilnlm("eval", lab.out / "a"))  # The run was told its own files' tokenizer.
    kilnlm("eval", lab.out / "a", f"validset_path={valid}", code=2)
    assert "set tokenizer=bytes" in kilnlm.err
    assert json.loads(kilnlm("eval", lab.out / "a", f"validset_path={valid}", "tokenizer=bytes")) == own

    settings = data | {"exp_name": "continued", "init_from": lab.out / "a"}
    arguments = [f"--config={lab.config}", *(f"{key}={value}" for key, value in settings.items())]
    kilnlm("train", *arguments, code=2)
    assert "set tokenizer=bytes" in kilnlm.err and not (lab.out / "continued").exists()
    kilnlm("train", *arguments, "tokenizer=bytes")
