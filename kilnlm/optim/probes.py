"""Finds out whether a user's or an installed optimizer applies its settings, so that none is silently ignored.

A trial steps the optimizer on stand-in weights with fixed random gradients. If a second trial with one setting changed
ends with the same weights, bit for bit, the optimizer ignores that setting. Under FSDP2 it must also take the same
steps on shards as on whole tensors.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kilnlm import state
from kilnlm.layers.roles import Role
from kilnlm.messages import UserError, did_you_mean, first_line, notice
from kilnlm.optim import installed
from kilnlm.optim.building import Groups, build_optimizer, describe_optimizer, parameter_groups
from kilnlm.plugins import find, their_traceback
from kilnlm.resolve import Resolved
from kilnlm.saved_state import TrainingState
from kilnlm.settings import KEYS, Settings, optimizer_names, optimizers_to_try
from torch_utils import World, full_tensor, reseed, shard_like

# A setting counts as ignored only if the longer trial agrees, since an optimizer may warm up or act every few steps.
STEPS, MORE_STEPS = 8, 120
LR, DECAY = 0.01, 0.1
SHARDED_STEPS = 12
SHARDED_TOLERANCE = 0.02  # of the distance that a parameter has moved; matrix optimizers may round to bfloat16
CURVATURE = 0.1  # of the loss that a closure evaluates
ROLE_LRS = ("embedding_lr", "head_lr", "vector_lr", "table_lr")
STAND_IN_NAMES = {
    Role.EMBEDDING: "embed_tokens.weight",
    Role.HIDDEN: "layers.0.mlp.up_proj.weight",
    Role.HEAD: "lm_head.weight",
    Role.VECTOR: "layers.0.mlp_norm.weight",
}


class TrialFailed(Exception):
    """The optimizer raised an error on the stand-ins, which is this one's cause."""


@dataclass(frozen=True)
class Trial:
    name: str
    cfg: Settings
    device: torch.device
    arguments: dict[str, Any]
    shape: tuple[int, int] = (12, 8)  # of each stand-in matrix
    lr: float = LR
    later_lr: float = LR  # from the third step on
    halved_group: int | None = None  # the index of a group that trains at half the learning rate
    decay: float = 0.0
    l2: float = 0.0  # an L2 penalty, which is added to the gradients outside the optimizer

    def replace(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)

    def run(self, steps: int = STEPS) -> Tensor:
        """The final weights of all groups, as one vector."""
        generator = torch.Generator().manual_seed(0)
        groups = self._groups(generator)
        params = [group["params"][0] for group in groups]
        cfg = self.cfg.replace(lr=self.lr, weight_decay=self.decay, optim_args=self.arguments or None)
        if "." in self.name:
            cfg = cfg.replace(optim=self.name)  # It gets the arguments even if rest_optim named it.
        try:
            with state.trial(), warnings.catch_warnings(action="ignore"):
                optimizer = build_optimizer(self.name, groups, cfg)
                for step in range(steps):
                    for param in params:
                        grad = 1e-3 * torch.randn(param.shape, generator=generator)
                        param.grad = grad.to(self.device) + self.l2 * param.detach()
                    for group in optimizer.param_groups:
                        group["lr"] = (self.lr if step < 2 else self.later_lr) * group["lr_scale"]
                    step_on_stand_ins(optimizer, params)
        except Exception as error:
            raise TrialFailed from error
        return torch.cat([param.detach().flatten() for param in params])

    def is_changed_by(self, **changes: Any) -> bool:
        other = self.replace(**changes)
        return any(not torch.equal(self.run(steps), other.run(steps)) for steps in (STEPS, MORE_STEPS))

    def _groups(self, generator: torch.Generator) -> list[dict[str, Any]]:
        """One group with one parameter for each role that this optimizer trains."""
        main, rest = optimizer_names(self.cfg)
        roles = [role for role in Role if self.name == (main if role is Role.HIDDEN else rest)]
        if self.cfg.lr_scales and len(roles) == 1:  # That setting splits a role into several groups.
            roles *= 2
        groups = []
        for index, role in enumerate(roles):
            weight = 0.05 * torch.randn(self.shape[:1] if role is Role.VECTOR else self.shape, generator=generator)
            weight[0] = 0  # Where a weight is 0, even the smallest step isn't rounded away.
            scale = 0.5 if self.halved_group is not None and index == self.halved_group % len(roles) else 1.0
            groups.append(
                {
                    "params": [nn.Parameter(weight.to(self.device))],
                    "names": [STAND_IN_NAMES[role]],
                    "role": role.value,
                    "lr": self.lr * scale,
                    "lr_scale": scale,
                    "weight_decay": 0.0 if role is Role.VECTOR else self.decay,
                    "transposed": False,
                }
            )
        return groups


def step_on_stand_ins(optimizer: Any, params: list[Any]) -> None:
    """Step an optimizer on tensors that have gradients but no model. A closure evaluates a parabola through them."""
    if not optimizer.kilnlm_closure:
        optimizer.step()
        return
    starts = [(param, param.detach().clone(), param.grad.clone()) for param in params if param.grad is not None]

    @torch.no_grad()
    def closure() -> Tensor:
        loss = 1.0
        for param, start, grad in starts:
            moved = param - start
            param.grad = grad + CURVATURE * moved
            loss += full_tensor(((grad + CURVATURE / 2 * moved) * moved).sum()).item()
        return torch.tensor(loss)

    optimizer.step(closure)


def try_optimizers(given: Settings, device: torch.device) -> Settings:
    """Refuse what the optimizers would ignore, and return the settings with their weight decay decided."""
    # A constructor may read the run's length, which isn't known until the data has been opened.
    changed = {
        name: value for name, value in given.to_dict().items() if name not in KEYS or value != KEYS[name].default
    }
    cfg = Resolved.from_dict({"steps_budget": 1000} | changed)
    weight_decay, trials = given.weight_decay, []
    for name in optimizers_to_try(given):
        with _refusing_failures(name, cfg):
            trial = _working_trial(name, cfg, device)
            _refuse_ignored_lr(trial)
            weight_decay = min(weight_decay, _weight_decay(trial, given))
        trials.append(trial.replace(decay=DECAY if given.weight_decay else 0.0))
    for key in given.optim_args or {}:
        _refuse_ignored_argument(key, [trial for trial in trials if key in trial.arguments])
    return given if weight_decay == given.weight_decay else given.replace(weight_decay=weight_decay)


def _working_trial(name: str, cfg: Settings, device: torch.device) -> Trial:
    """A trial on tiny matrices or, if the optimizer fails on those, on matrices of the model's width."""
    trial = Trial(name, cfg, device, installed.arguments_of(name, cfg) if "." in name else cfg.optim_args or {})
    _refuse_text_for_flags(trial)
    try:
        trial.run()
    except TrialFailed:
        return trial.replace(shape=(cfg.d_model, cfg.d_model))
    return trial


@contextlib.contextmanager
def _refusing_failures(name: str, cfg: Settings) -> Iterator[None]:
    """An optimizer that can't be tried is refused, because it might ignore a setting unnoticed."""
    try:
        yield
    except TrialFailed as failure:
        error: Any = failure.__cause__
        if isinstance(error, UserError):
            raise error from None
        raise UserError(
            f"{describe_optimizer(name, cfg)} failed in a trial of its settings, on tiny matrices and on ones of the "
            f"model's width: {first_line(error)}\n{their_traceback(error)}"
        ) from None


def with_decoupled_decay(name: str, cfg: Settings, device: torch.device) -> Settings:
    """Settings under which an installed class decouples its decay, if it can and optim_args don't say otherwise."""
    with _refusing_failures(name, cfg):
        trial = _working_trial(name, cfg, device)
        switch = {} if _kind_of_decay(trial) == "decoupled" else _decoupling_switch(trial)
    return cfg.replace(optim=name, optim_args=switch | trial.arguments)


def _refuse_text_for_flags(trial: Trial) -> None:
    for key, value in trial.arguments.items():
        if isinstance(value, str) and isinstance(_named_arguments(trial).get(key), bool):
            raise UserError(f"optim_args.{key} takes true or false, and the text {value!r} would count as true")


def _refuse_ignored_lr(trial: Trial) -> None:
    cfg, optim = trial.cfg, f"optim={trial.name}"
    if not trial.is_changed_by(lr=LR / 2, later_lr=LR / 2):
        raise UserError(
            f"{optim} ignores the learning rate, so lr and the schedule would do nothing. Choose another optimizer, "
            "or optim_args with which it uses each group's lr."
        )
    constant = cfg.scheduler is None or (cfg.scheduler == "warmup_constant" and not cfg.warmup_steps)
    if not constant and not trial.is_changed_by(later_lr=LR / 2):
        raise UserError(
            f"{optim} ignores the learning rate after its first step, so scheduler={cfg.scheduler} would do nothing: "
            "set scheduler=null, or choose another optimizer or other optim_args"
        )
    if cfg.lr_scales and not all(trial.is_changed_by(halved_group=index) for index in (0, -1)):
        raise UserError(f"{optim} uses one learning rate for all its groups, so it can't take lr_scales")
    own = [key for key in ROLE_LRS if getattr(cfg, key) is not None]
    if own and trial.name == optimizer_names(cfg)[1]:
        # An optimizer that uses one learning rate for all groups takes it from the first or the last.
        for index, role in ((0, Role.EMBEDDING), (-1, Role.VECTOR)):
            if not trial.is_changed_by(halved_group=index):
                raise UserError(
                    f"{optim} ignores the learning rate of the {role.value} group, so it can't take "
                    f"{', '.join(own)}: set null there, or rest_optim=adamw"
                )


def _weight_decay(trial: Trial, given: Settings) -> float:
    """The weight decay to use. The default is meant for AdamW, so it applies only where decay can be decoupled."""
    wanted = given.weight_decay
    if not wanted:
        return 0.0
    kind = _kind_of_decay(trial)
    if kind == "decoupled" or _decoupling_switch(trial):
        return wanted
    if "weight_decay" not in given.model_fields_set:
        if kind == "coupled":
            notice(f"note: optim={trial.name} has no weight decay like AdamW's, so weight_decay is 0 unless you set it")
        return 0.0
    if kind == "none":
        raise UserError(f"optim={trial.name} ignores weight_decay: set weight_decay=0, or choose another optimizer")
    return wanted


def _kind_of_decay(trial: Trial) -> Literal["decoupled", "coupled", "none"]:
    """Decay is coupled if it acts as a term of the gradient, as L2 does, or pulls much harder than AdamW's would."""
    # Optimizers that find their own step size start with steps so small that the usual decay is rounded away.
    if not trial.is_changed_by(decay=DECAY) and not trial.is_changed_by(decay=1e4 * DECAY):
        return "none"
    plain = trial.run()
    effect = trial.replace(decay=DECAY).run() - plain
    decayed = effect != 0
    adamw_effect = -STEPS * LR * DECAY * trial.run(steps=0) * decayed
    if _is_near(effect, adamw_effect):  # Without momentum, SGD's L2 is this too.
        return "decoupled"
    as_l2 = (trial.replace(l2=DECAY).run() - plain) * decayed
    harder = effect @ adamw_effect > 2 * adamw_effect @ adamw_effect
    return "coupled" if harder or _is_near(effect, as_l2) else "decoupled"


def _decoupling_switch(trial: Trial) -> dict[str, bool]:
    """A flag of the class that decouples the decay when it is flipped, and changes nothing else."""
    plain = trial.run()
    for key, default in _named_arguments(trial).items():
        if isinstance(default, bool):
            switch = {key: not trial.arguments.get(key, default)}
            flipped = trial.replace(arguments=trial.arguments | switch)
            with contextlib.suppress(TrialFailed):
                if torch.equal(flipped.run(), plain) and _kind_of_decay(flipped) == "decoupled":
                    return switch
    return {}


def _refuse_ignored_argument(key: str, trials: list[Trial]) -> None:
    """A declared argument only gets a note, since it may matter only to long runs, large tensors or speed."""
    parts = [(trial, find("optimizer", trial.name)) for trial in trials]
    readers = [(trial, part) for trial, part in parts if part.may_read("optim_args")]
    if not readers or any(_applies_argument(trial, key) for trial, _ in readers):
        return
    trial = readers[0][0]
    if any(key in _named_arguments(one) or (its.reads and "." not in one.name) for one, its in readers):
        notice(f"note: optim_args.{key} changes nothing in {MORE_STEPS} steps of optim={trial.name} on small tensors")
    elif "." in trial.name:
        raise UserError(f"optim={trial.name} ignores optim_args.{key}; {did_you_mean(key, _named_arguments(trial))}")
    else:
        raise UserError(
            f"optim={trial.name} ignores optim_args.{key}: remove it. If it matters only after {MORE_STEPS} steps, "
            'say so with kilnlm.optimizer(reads="optim_args").'
        )


def _applies_argument(trial: Trial, key: str) -> bool:
    """Its value may be the default, so another is tried too."""
    without = {name: value for name, value in trial.arguments.items() if name != key}
    other = without | {key: _another_value(trial.arguments[key])}
    try:
        return trial.is_changed_by(arguments=other) or trial.is_changed_by(arguments=without)
    except TrialFailed:  # It insists on the argument, or checks its value.
        return True


def _another_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_another_value(item) for item in value]
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, str):
        return f"not {value}"
    return value + 1 if isinstance(value, int) else value / 2 or 0.5


def _named_arguments(trial: Trial) -> dict[str, Any]:
    return installed.named_arguments(trial.name) if "." in trial.name else {}


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 0.25 * expected.norm())


# FSDP2


def refuse_wrong_on_shards(model: nn.Module, cfg: Settings) -> None:
    """Every rank must call this. The optimizers are tried on one small tensor for each group of parameters."""
    for name, groups in parameter_groups(model, cfg).items():
        if find("optimizer", name).sharded:
            continue
        start, expected = _train_stand_ins(name, groups, cfg, sharded=False)
        try:
            found = _train_stand_ins(name, groups, cfg, sharded=True)[1]
        except Exception as error:
            raise UserError(f"optim={name} fails on FSDP2's shards: use parallel=ddp ({first_line(error)})") from None
        if any(
            (a - b).norm() > SHARDED_TOLERANCE * (b - c).norm() for a, b, c in zip(found, expected, start, strict=True)
        ):
            raise UserError(f"optim={name} takes other steps on FSDP2's shards than on whole tensors: use parallel=ddp")


def _train_stand_ins(name: str, groups: Groups, cfg: Settings, sharded: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors before and after training. Halfway, the optimizer's state is saved and loaded again."""
    from torch.distributed.tensor import distribute_tensor

    generator, likes = torch.Generator().manual_seed(0), [group["params"][0] for group in groups]
    mesh, placements = likes[0].device_mesh, likes[0].placements
    shapes = [(4 * mesh.size() + 1, *[6] * (like.ndim - 1)) for like in likes]

    def draw(shape: tuple[int, ...]) -> Tensor:
        """The rows differ in scale, so that a shard's statistics differ from the full tensor's."""
        sizes = torch.logspace(-2, -1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        return (torch.randn(shape, generator=generator) * sizes).to(likes[0].device)

    start = [draw(shape) for shape in shapes]
    placed = [
        distribute_tensor(t.clone(), mesh, placements, src_data_rank=None) if sharded else t.clone() for t in start
    ]
    params = {f"stand_in_{index}": nn.Parameter(tensor) for index, tensor in enumerate(placed)}
    small_groups = [
        group | {"params": [param], "names": group["names"][:1]}
        for group, param in zip(groups, params.values(), strict=True)
    ]
    with state.trial():
        optimizer = build_optimizer(name, small_groups, cfg)
        saved = TrainingState(nn.ParameterDict(params), [optimizer], World(likes[0].device))
        for step in range(SHARDED_STEPS):
            for param, shape in zip(params.values(), shapes, strict=True):
                param.grad = shard_like(draw(shape), param)
            reseed(step)
            step_on_stand_ins(optimizer, list(params.values()))
            if step == SHARDED_STEPS // 2:
                optimizer.zero_grad()
                saved.load({key: tensor.to("cpu", copy=True) for key, tensor in saved.tensors(True)}, "a trial")
    return start, [full_tensor(param.detach()) for param in params.values()]
