"""The moving average of the weights."""

import copy

import torch
from rounding import assert_close, close, in_float64

from kilnlm.corpus.shards import open_shards


@in_float64()
def test_the_average_has_no_bias_resumes_exactly_and_changes_no_bit_of_training(lab, kilnlm):
    settings = {"steps_budget": 6, "eval_every_steps": 2}
    lab.run("plain", **settings)
    lab.run("straight", ema_decay=0.7, save_every_steps=1, **settings)
    lab.run(ema_decay=0.7, stop_at_step=3, **settings)
    lab.run(ema_decay=0.7, **settings)
    lab.assert_identical("a", "straight")
    assert all(torch.equal(tensor, lab.tensors()[key]) for key, tensor in lab.tensors("plain").items())
    from kilnlm.transfer.load import open_with_values

    models = [open_with_values(str(lab.out / "straight" / f"ckpt_step_{step}"), {}).load() for step in range(1, 7)]
    shares = 0.7 ** torch.arange(5.0, -1, -1)
    expected = {
        name: sum(share * model.get_parameter(name) for share, model in zip(shares, models, strict=True)) / shares.sum()
        for name, _ in models[0].named_parameters()
    }
    lab.run("light", ema_decay=0.7, save_optim=False, **settings)
    assert_close({name: lab.tensors("light")[f"ema.{name}"] for name in expected}, expected)
    average = copy.deepcopy(models[0])
    average.load_state_dict(expected)
    ids = torch.tensor(open_shards(lab.root / "valid").read(0, 70))
    total = sum(average(x[None], y[None]) for x, y in zip(ids[:-1].split(16), ids[1:].split(16), strict=True))
    assert lab.column("valid/ema_loss")[-1] == close(total.item() / 69)
    assert lab.column("valid/ema_loss")[-1] != close(lab.column("valid/loss")[-1])
