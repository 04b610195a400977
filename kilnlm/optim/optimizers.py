"""Our optimizers, which kilnlm/settings/registry.py names, and the parameter groups that any optimizer is given."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kilnlm.layers.roles import Role, parameter_roles
from kilnlm.messages import UserError, first_line, import_extra
from kilnlm.optim.muon import Muon
from kilnlm.optim.packing import fingerprint
from kilnlm.settings.decay import optimizers_to_try
from kilnlm.settings.keys import Settings
from kilnlm.settings.plugins import passes_through_a_plugin, their_traceback
from kilnlm.settings.registry import SHARED, find, optimizer_names
from torch_utils import derive_seed, seeded

Groups = list[dict[str, Any]]
OPTIMIZERS = SHARED["optimizer"]
GROUP_STATE = ("k", "weight_sum", "lr_max")  # all that checkpoints of format version 1 have of a group


def adamw(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, fused=cfg.fused_optim or None)


def nadamw(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.NAdam(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, decoupled_weight_decay=True)


def sgd(groups: Groups, cfg: Settings) -> Optimizer:
    fused = cfg.fused_optim and cfg.parallel != "fsdp"  # Its fused kernel doesn't take sharded tensors.
    return torch.optim.SGD(groups, momentum=cfg.beta1, dampening=cfg.dampening, fused=fused or None)


def sfo_adamw(groups: Groups, cfg: Settings) -> Optimizer:
    schedulefree = import_extra("schedulefree", "optim=sfo_adamw", extra="schedulefree")
    optimizer = schedulefree.AdamWScheduleFree(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps)
    optimizer.train()
    return optimizer


def muon(groups: Groups, cfg: Settings) -> Optimizer:
    return Muon(groups, cfg.muon_momentum, together=torch.distributed.is_initialized())


def adafactor(groups: Groups, cfg: Settings) -> Optimizer:
    return torch.optim.Adafactor(groups)


class SignSGD(Optimizer):
    def __init__(self, groups: Groups, cfg: Settings) -> None:
        super().__init__(groups, {"momentum": cfg.beta1, "dampening": cfg.dampening})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                if not self.state[param]:
                    self.state[param]["momentum_buffer"] = torch.zeros_like(param)
                buffer = self.state[param]["momentum_buffer"]
                buffer.mul_(group["momentum"]).add_(param.grad, alpha=1 - group["dampening"])
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(buffer.sign(), alpha=group["lr"])


def with_tried_optimizers(given: Settings, device: torch.device) -> Settings:
    """Refuse settings that an optimizer would ignore, and decide the default weight decay. Every rank must call it."""
    if given.began_in_format < 3 or not optimizers_to_try(given):
        return given.replace(weight_decay=float(given.weight_decay))
    from kilnlm.optim.trials import try_optimizers  # A default run doesn't need it.

    return try_optimizers(given, device)


def construct_optimizers(model: nn.Module, cfg: Settings) -> list[Optimizer]:
    optimizers = []
    for name, groups in parameter_groups(model, cfg).items():
        own = cfg
        if "." in name and cfg.weight_decay and cfg.began_in_format >= 3:
            from kilnlm.optim.trials import with_decoupled_decay  # Only runs with an installed class need it.

            own = with_decoupled_decay(name, cfg, groups[0]["params"][0].device)
        optimizers.append(build_optimizer(name, groups, own))
    return optimizers


def parameter_groups(model: nn.Module, cfg: Settings) -> dict[str, Groups]:
    """By optimizer, a group for each role. A group trains at its `lr_scale` times the schedule's rate."""
    main, rest = optimizer_names(cfg)
    own_rates = {Role.EMBEDDING: cfg.embedding_lr, Role.HEAD: cfg.head_lr, Role.VECTOR: cfg.vector_lr}
    groups: dict[str, Groups] = {}
    for name, role in parameter_roles(model).items():
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        param = model.get_parameter(name)
        if not param.requires_grad:
            continue
        # Convolutions and stacked experts are no matrices, and go with the vectors.
        optim = main if role is Role.HIDDEN and param.ndim == 2 else rest
        rate = own_rates.get(role, cfg.vector_lr if optim != main else None)
        if (peak_lr := _peak_lr(model, name, inherited=cfg.began_in_format >= 3)) is not None:
            rate = peak_lr
        if rate and not cfg.lr:
            raise UserError(f"the peak_lr of {name} follows the schedule of lr, so lr must be above 0")
        scale = 1.0 if rate is None else rate / (cfg.lr or 1)
        decay = 0.0 if role is Role.VECTOR else float(cfg.weight_decay)
        if role is Role.HIDDEN and cfg.width_ratio != 1:
            if not (rule := find("optimizer", optim, cfg.plugins).mup):
                raise UserError(f"kilnlm has no muP rule for {optim}, which would train {name}: set another")
            if rule == "adam":
                scale, decay = scale / cfg.width_ratio, decay * cfg.width_ratio
        transposed = optim != rest and type(owner).__name__ == "Conv1D"  # GPT-2 stores [in, out].
        options = {"role": role.value, "lr_scale": scale, "weight_decay": decay, "transposed": transposed}
        own = groups.setdefault(optim, [])
        if not (group := next((group for group in own if options.items() <= group.items()), None)):
            own.append(group := options | {"params": [], "lr": cfg.lr * scale})
        group["params"].append(param)
    return groups


def _peak_lr(model: nn.Module, parameter: str, inherited: bool) -> float | None:
    """That of the nearest module around the parameter which has one."""
    path = parameter.split(".")[:-1]
    owners = [model.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    rates = [getattr(owner, "peak_lr", None) for owner in (owners if inherited else owners[:1])]
    return next((rate for rate in rates if rate is not None), None)


def build_optimizer(name: str, groups: Groups, cfg: Settings) -> Optimizer:
    optimizer = _construct(name, groups, cfg)
    scales = {param: group["lr_scale"] for group in groups for param in group["params"]}
    held = getattr(optimizer, "param_groups", [])
    if sorted(id(param) for group in held for param in group["params"]) != sorted(map(id, scales)):
        raise UserError(f"optim={name} must return a torch optimizer that holds each parameter of `groups` once")
    for index, group in enumerate(held):  # It may have sorted them into groups of its own, or changed their rates.
        given = {scales[param] for param in group["params"]}
        if "lr_scale" not in group:
            if len(given) != 1:
                raise UserError(f"optim={name} puts parameters of different rates into one group: keep kilnlm's groups")
            group["lr_scale"] = next(iter(given))
        rate = group.get("lr")
        if cfg.began_in_format < 3 or not cfg.lr or rate is None or rate in [cfg.lr * scale for scale in given]:
            continue
        if rate != getattr(optimizer, "defaults", {}).get("lr") or _follows_lr(name, groups, cfg, index, rate):
            group["lr_scale"] = float(rate) / cfg.lr
    optimizer.kilnlm_name = name
    optimizer.kilnlm_configured = [{key: fingerprint(value) for key, value in group.items()} for group in held]
    return optimizer


def _construct(name: str, groups: Groups, cfg: Settings) -> Any:
    copies = [group | {"params": list(group["params"])} for group in groups]
    with wrap_optimizer_errors(name, "its constructor"), seeded(derive_seed(cfg.seed, "optimizer")):
        optimizer = find("optimizer", name, cfg.plugins)(copies, cfg)
        if hasattr(optimizer, "eval"):
            optimizer.train()
    return optimizer


def _follows_lr(name: str, groups: Groups, cfg: Settings, index: int, rate: float) -> bool:
    """Whether a group's rate was derived from lr. If not, it is only the class's default, and no choice."""
    doubled = _construct(name, [group | {"lr": 2 * group["lr"]} for group in groups], cfg.replace(lr=2 * cfg.lr))
    return bool(doubled.param_groups[index]["lr"] != rate)


def trained_group_keys(optimizer: Any) -> list[list[str]]:
    """In each group, the keys that no longer hold what the settings gave them."""
    configured = getattr(optimizer, "kilnlm_configured", [{} for _ in optimizer.param_groups])
    return [
        [
            key
            for key, value in group.items()
            if key not in ("params", "lr") and (isinstance(value, torch.Tensor) or fingerprint(value) != first.get(key))
        ]
        for group, first in zip(optimizer.param_groups, configured, strict=True)
    ]


@contextlib.contextmanager
def wrap_optimizer_errors(name: str, where: str) -> Iterator[None]:
    """An installed optimizer that needs a closure, a Hessian or the model shows that by failing."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "." not in name or passes_through_a_plugin(error):
            raise
        raise UserError(f"optim={name} failed in {where}: {first_line(error)}\n{their_traceback(error)}") from None


@contextlib.contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """A schedule-free optimizer trains at one point and is evaluated at another. Yields the weights set aside."""
    if not hasattr(optimizer, "eval"):
        yield {}
        return
    kept = {param: param.detach().clone() for group in optimizer.param_groups for param in group["params"]}
    optimizer.eval()
    try:
        yield kept
    finally:
        optimizer.train()
        with torch.no_grad():  # train() gets back only to within rounding, and evaluating must not change the run.
            for param, weight in kept.items():
                param.copy_(weight)


@contextlib.contextmanager
def all_evaluation_weights(optimizers: list[Optimizer]) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    with contextlib.ExitStack() as stack:
        kept = [stack.enter_context(evaluation_weights(optimizer)) for optimizer in optimizers]
        yield {param: weight for part in kept for param, weight in part.items()}
