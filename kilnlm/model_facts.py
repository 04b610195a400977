"""What a run prints and records about its model before the first step: its size, its cost and its parameters."""

from engine import TorchEngine
from kilnlm.experiment.overview import RunFacts
from kilnlm.layers.roles import Role, idle_params, parameter_roles
from kilnlm.messages import table
from torch_utils import full_tensor


def model_facts(engine: TorchEngine) -> RunFacts:
    world, params = engine.world, engine.params
    roles, flops = parameter_roles(engine.model), engine.flops_per_token
    return RunFacts(
        hardware={
            "device": world.device_name,
            "processes": world.size,
            "parallel": engine.cfg.parallel if world.size > 1 else None,
            "dtype": str(world.dtype).removeprefix("torch."),
            "compiled": engine.compiled,
        },
        n_params=sum(param.numel() for param in params.values()) + getattr(engine.model, "n_frozen_params", 0),
        n_trainable_params=sum(param.numel() for param in params.values() if param.requires_grad),
        n_body_params=sum(p.numel() for name, p in params.items() if roles[name] in (Role.HIDDEN, Role.VECTOR)),
        peak_tokens_per_s=world.peak_flops / flops if world.peak_flops and flops else None,
        n_idle_params=idle_params(engine.model),
        flops_per_token=flops,
    )


def parameter_table(engine: TorchEngine) -> str:
    """Every rank must call it."""
    groups = [group for optimizer in engine.optimizers for group in optimizer.param_groups]
    peak_lrs = {param: engine.cfg.lr * group["lr_scale"] for group in groups for param in group["params"]}
    rows = [["parameter", "shape", "role", "mean", "std", "peak lr"]]
    for name, role in parameter_roles(engine.model).items():
        weight = full_tensor(engine.params[name].detach()).float()
        figures = (weight.mean(), weight.std() if weight.numel() > 1 else 0, peak_lrs.get(engine.params[name], 0))
        rows.append([name, " x ".join(map(str, weight.shape)), role.value, *(f"{x:.3g}" for x in figures)])
    return table(rows)
