"""The groups of parameters that any optimizer is given, and how one is constructed and checked."""

import contextlib
import fnmatch
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kilnlm.layers.roles import Role, parameter_roles
from kilnlm.messages import UserError, did_you_mean, first_line
from kilnlm.plugins import accepts, describe, find, passes_through_a_plugin, their_traceback
from kilnlm.settings import Settings, optimizer_names
from torch_utils import derive_seed, seeded

Groups = list[dict[str, Any]]


def parameter_groups(model: nn.Module, cfg: Settings) -> dict[str, Groups]:
    """For each optimizer's name, its groups. A group's learning rate is its `lr_scale` times the schedule's."""
    main, rest = optimizer_names(cfg)
    patterns_of = _matching_patterns(model, cfg)
    groups: dict[str, dict[Any, dict[str, Any]]] = {}
    for name, role in parameter_roles(model).items():
        param = model.get_parameter(name)
        if not param.requires_grad:
            continue
        # Convolutions and stacked experts are not matrices, so they are trained like the vectors.
        optim = main if role is Role.HIDDEN and param.ndim == 2 else rest
        lr_scale = _lr_scale(model, name, role, cfg, with_main_optimizer=optim == main)
        lr_scale *= math.prod(patterns_of[name].values())
        weight_decay = 0.0 if role is Role.VECTOR else cfg.weight_decay
        if role is Role.HIDDEN and cfg.width_ratio != 1:
            mup_rule = find("optimizer", optim).mup
            if not mup_rule:
                raise UserError(f"kilnlm has no muP rule for {optim}, which would train {name}: set another")
            if mup_rule == "adam":
                lr_scale, weight_decay = lr_scale / cfg.width_ratio, weight_decay * cfg.width_ratio
        module = model.get_submodule(name.rpartition(".")[0])
        transposed = optim != rest and type(module).__name__ == "Conv1D"  # GPT-2 stores its matrices as [in, out].

        options = {"role": role.value, "lr_scale": lr_scale, "weight_decay": weight_decay, "transposed": transposed}
        # Even a factor of 1 makes a group of its own, so that a branch with other factors has its parent's groups.
        key = (*options.values(), *patterns_of[name])
        new_group = options | {"params": [], "names": [], "lr": cfg.lr * lr_scale}
        group = groups.setdefault(optim, {}).setdefault(key, new_group)
        group["params"].append(param)
        group["names"].append(name.removeprefix("lm."))  # A plugin's or a Hugging Face model is wrapped under `lm`.
    return {optim: list(by_key.values()) for optim, by_key in groups.items()}


def _matching_patterns(model: nn.Module, cfg: Settings) -> dict[str, dict[str, float]]:
    """For each trained parameter, the entries of lr_scales that match its name, or another name of a shared one."""
    trained = [(name, param) for name, param in model.named_parameters(remove_duplicate=False) if param.requires_grad]
    found: dict[nn.Parameter, dict[str, float]] = {param: {} for _, param in trained}
    for pattern, factor in (cfg.lr_scales or {}).items():
        matched = [
            param
            for name, param in trained
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name.removeprefix("lm."), pattern)
        ]
        if not matched:
            hint = did_you_mean(pattern, [name.removeprefix("lm.") for name, _ in trained])
            raise UserError(f"lr_scales: {pattern} matches no trained parameter's whole name (* is a wildcard); {hint}")
        for param in matched:
            found[param][pattern] = factor
    return {name: found[param] for name, param in trained}


def _lr_scale(model: nn.Module, name: str, role: Role, cfg: Settings, with_main_optimizer: bool) -> float:
    """A parameter's peak learning rate divided by lr.

    The peak is the `peak_lr` attribute of the nearest enclosing module that has one, or else its role's setting.
    """
    path = name.split(".")[:-1]
    modules = [model.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    of_role = {
        Role.EMBEDDING: cfg.embedding_lr,
        Role.HEAD: cfg.head_lr,
        Role.VECTOR: cfg.vector_lr,
        Role.HIDDEN: None if with_main_optimizer else cfg.vector_lr,
    }
    candidates = [*(getattr(module, "peak_lr", None) for module in modules), of_role[role]]
    peak_lr = next((lr for lr in candidates if lr is not None), None)
    if peak_lr and not cfg.lr:
        raise UserError(f"the peak_lr of {name} follows the schedule of lr, so lr must be above 0")
    return 1.0 if peak_lr is None else peak_lr / (cfg.lr or 1)


def build_optimizer(name: str, groups: Groups, cfg: Settings) -> Optimizer:
    """Construct an optimizer, and make sure that each of its groups has the right `lr_scale`.

    A user's optimizer may sort the parameters into groups of its own, or change a group's learning rate.
    """
    part = find("optimizer", name)
    label = describe_optimizer(name, cfg)
    if not accepts(part.build, 2):
        raise UserError(f"{label} must take (groups, cfg)")
    optimizer = _construct(name, groups, cfg)
    scale_of = {param: group["lr_scale"] for group in groups for param in group["params"]}
    name_of = {param: one for group in groups for param, one in zip(group["params"], group["names"], strict=True)}
    its_groups = getattr(optimizer, "param_groups", [])
    if sorted(id(param) for group in its_groups for param in group["params"]) != sorted(map(id, scale_of)):
        raise UserError(f"{label} must return a torch optimizer that holds each parameter of `groups` once")
    # torch wraps the step of each subclass, even if it is only the base class's, which is not implemented.
    if not hasattr(optimizer, "step") or inspect.unwrap(optimizer.step) is inspect.unwrap(Optimizer.step):
        raise UserError(f"{label} has no step method: it needs step({'self, closure' if part.closure else 'self'})")
    if part.closure and not accepts(optimizer.step, 1):
        raise UserError(f"{label} is registered with closure=True, so it needs step(self, closure)")
    if not part.closure and "." not in name and not accepts(optimizer.step, 0):
        raise UserError(
            f"{label} has a step that needs an argument: if that is a closure, register it with closure=True"
        )
    for index, group in enumerate(its_groups):
        scales = {scale_of[param] for param in group["params"]}
        if "lr_scale" not in group:
            if len(scales) != 1:
                raise UserError(
                    f"{label} puts parameters with different learning rates into one group: keep kilnlm's groups"
                )
            group["lr_scale"] = next(iter(scales))
        group["names"] = [name_of[param] for param in group["params"]]
        lr = group.get("lr")
        if not cfg.lr or lr is None or lr in [cfg.lr * scale for scale in scales]:
            continue
        # The constructor has put another learning rate here. Keep it, unless it is merely the class's default.
        if lr != getattr(optimizer, "defaults", {}).get("lr") or _follows_lr(name, groups, cfg, index, lr):
            group["lr_scale"] = float(lr) / cfg.lr
    optimizer.kilnlm_name, optimizer.kilnlm_closure = name, part.closure
    return optimizer


def describe_optimizer(name: str, cfg: Settings) -> str:
    """For a message: an installed class by its setting, and a plugin's optimizer with its file."""
    return f"optim={name}" if "." in name else describe("optimizer", name, find("optimizer", name).build)


def _construct(name: str, groups: Groups, cfg: Settings) -> Any:
    copies = [group | {"params": list(group["params"]), "names": list(group["names"])} for group in groups]
    try:
        with seeded(derive_seed(cfg.seed, "optimizer")):
            optimizer = find("optimizer", name).build(copies, cfg)
            if hasattr(optimizer, "eval"):  # A schedule-free optimizer starts in eval mode.
                optimizer.train()
    except Exception as error:
        explain_optimizer_error(error, name, "its constructor")
        raise
    return optimizer


def _follows_lr(name: str, groups: Groups, cfg: Settings, index: int, group_lr: float) -> bool:
    """Whether the constructor derives a group's learning rate from lr, which shows when lr is doubled."""
    doubled = _construct(name, [group | {"lr": 2 * group["lr"]} for group in groups], cfg.replace(lr=2 * cfg.lr))
    return bool(doubled.param_groups[index]["lr"] != group_lr)


def explain_optimizer_error(error: Exception, name: str, where: str) -> None:
    """If the error comes from an installed optimizer class, raise a UserError in its place.

    A class that needs a closure, a Hessian or the model shows that only by failing.
    """
    is_installed = "." in name and not passes_through_a_plugin(error)
    if is_installed and not isinstance(error, UserError | MemoryError | torch.OutOfMemoryError):
        raise UserError(f"optim={name} failed in {where}: {first_line(error)}\n{their_traceback(error)}") from None


@contextlib.contextmanager
def evaluation_weights(optimizers: list[Any]) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Switch to the weights to evaluate, and yield the training weights of the parameters that this changes.

    Only a schedule-free optimizer, which has an `eval` method, trains at one point and is evaluated at another.
    """
    schedule_free = [optimizer for optimizer in optimizers if hasattr(optimizer, "eval")]
    params = [param for optimizer in schedule_free for group in optimizer.param_groups for param in group["params"]]
    train_weights = {param: param.detach().clone() for param in params}
    for optimizer in schedule_free:
        optimizer.eval()
    try:
        yield train_weights
    finally:
        for optimizer in schedule_free:
            optimizer.train()
        with torch.no_grad():  # train() restores them only up to rounding, and evaluating must not change the run.
            for param, weight in train_weights.items():
                param.copy_(weight)
