"""Whether an optimizer applies its settings: step it on small stand-in tensors, change one setting, and compare."""

import contextlib
import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Role
from kilnlm.messages import UserError, did_you_mean, first_line, notice
from kilnlm.optim import installed
from kilnlm.optim.optimizers import build_optimizer
from kilnlm.settings.decay import optimizers_to_try
from kilnlm.settings.keys import Default, Settings
from kilnlm.settings.registry import find, optimizer_names
from kilnlm.settings.resolve import Resolved
from torch_utils import seeded

# A setting counts as ignored only if the longer trial agrees, since an optimizer may warm up or act every few steps.
STEPS, MORE_STEPS = 8, 120
RATE, DECAY = 0.01, 0.1
OWN_RATES = ("embedding_lr", "head_lr", "vector_lr", "table_lr")


class CannotTry(Exception):
    """The optimizer fails on the stand-ins."""


@dataclass(frozen=True)
class Trial:
    """The same weights and gradients every time, so two trials differ only by the setting that was changed."""

    name: str
    cfg: Settings
    device: torch.device
    arguments: dict[str, Any]
    rate: float = RATE
    later_rate: float = RATE  # from the third step
    halved_group: int | None = None  # one that trains at half the rate
    decay: float = 0.0
    l2: float = 0.0  # added to the gradients here, outside the optimizer

    def but(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)

    def run(self, steps: int = STEPS) -> Tensor:
        """The last weights of all groups, as one vector."""
        generator = torch.Generator().manual_seed(0)
        groups = self._groups(generator)
        params = [group["params"][0] for group in groups]
        cfg = self.cfg.replace(lr=self.rate, weight_decay=self.decay, optim_args=self.arguments or None)
        if "." in self.name:
            cfg = cfg.replace(optim=self.name)  # The arguments are its own, whichever key named it.
        try:
            with seeded(0), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                optimizer = build_optimizer(self.name, groups, cfg)
                for step in range(steps):
                    for param in params:
                        grad = 1e-3 * torch.randn(param.shape, generator=generator)
                        param.grad = grad.to(self.device) + self.l2 * param.detach()
                    for group in optimizer.param_groups:
                        group["lr"] = (self.rate if step < 2 else self.later_rate) * group["lr_scale"]
                    optimizer.step()
        except Exception as error:
            raise CannotTry(first_line(error)) from None
        return torch.cat([param.detach().flatten() for param in params])

    def is_changed_by(self, **changes: Any) -> bool:
        return any(not torch.equal(self.run(steps), self.but(**changes).run(steps)) for steps in (STEPS, MORE_STEPS))

    def _groups(self, generator: torch.Generator) -> list[dict[str, Any]]:
        main, rest = optimizer_names(self.cfg)
        roles = [role for role in Role if self.name == (main if role is Role.HIDDEN else rest)]
        groups = []
        for role in roles:
            weight = 0.05 * torch.randn((12,) if role is Role.VECTOR else (12, 8), generator=generator)
            weight[0] = 0  # Where a weight is 0, the smallest step isn't rounded away.
            scale = 0.5 if self.halved_group is not None and role is roles[self.halved_group] else 1.0
            groups.append(
                {
                    "params": [nn.Parameter(weight.to(self.device))],
                    "role": role.value,
                    "lr": self.rate * scale,
                    "lr_scale": scale,
                    "weight_decay": 0.0 if role is Role.VECTOR else self.decay,
                    "transposed": False,
                }
            )
        return groups


def try_optimizers(given: Settings, device: torch.device) -> Settings:
    """Refuse what the optimizers would ignore, and return the settings with their weight decay decided."""
    # A constructor may read the run's length, which isn't known before the data is.
    known = {name: value for name, value in given.to_dict().items() if value != getattr(Settings, name, None)}
    cfg, decays, trials = Resolved.from_dict({"steps_budget": 1000} | known), [], []
    for name in optimizers_to_try(given):
        trial = Trial(name, cfg, device, installed.arguments_of(name, cfg) if "." in name else cfg.optim_args or {})
        _refuse_text_for_flags(trial)
        try:
            _refuse_ignored_rates(trial)
            decays.append(_weight_decay(trial, given.weight_decay))
            trials.append(trial.but(decay=DECAY if given.weight_decay else 0.0))
        except CannotTry as error:
            notice(f"note: optim={name} fails on small tensors, so its settings could not be tried ({error})")
            if "." in name and isinstance(given.weight_decay, Default):  # Its decay may well be L2.
                notice(f"note: with optim={name}, weight_decay is therefore 0 unless you set it")
                decays.append(0.0)
    for key in given.optim_args or {}:
        _refuse_ignored_argument(key, [trial for trial in trials if key in trial.arguments])
    return dataclasses.replace(given, weight_decay=min([*decays, float(given.weight_decay)]))


def with_decoupled_decay(name: str, cfg: Settings, device: torch.device) -> Settings:
    """Settings under which an installed class decouples its decay, if it can and optim_args don't say otherwise."""
    trial = Trial(name, cfg, device, installed.arguments_of(name, cfg))
    try:
        switch = {} if _kind_of_decay(trial) == "decoupled" else _decoupling_switch(trial)
    except CannotTry:
        switch = {}
    return cfg.replace(optim=name, optim_args=switch | trial.arguments)


def _refuse_text_for_flags(trial: Trial) -> None:
    for key, value in trial.arguments.items():
        if isinstance(value, str) and isinstance(_named_arguments(trial).get(key), bool):
            raise UserError(f"optim_args.{key} takes true or false, and the text {value!r} would count as true")


def _refuse_ignored_rates(trial: Trial) -> None:
    cfg, optim = trial.cfg, f"optim={trial.name}"
    if not trial.is_changed_by(rate=RATE / 2, later_rate=RATE / 2):
        raise UserError(
            f"{optim} ignores the learning rate, so lr and the schedule would do nothing. Choose another optimizer, "
            "or optim_args with which it uses each group's lr."
        )
    constant = cfg.scheduler is None or (cfg.scheduler == "warmup_constant" and not cfg.warmup_steps)
    if not constant and not trial.is_changed_by(later_rate=RATE / 2):
        raise UserError(
            f"{optim} ignores the learning rate after its first step, so scheduler={cfg.scheduler} would do nothing: "
            "set scheduler=null, or choose another optimizer or other optim_args"
        )
    own = [key for key in OWN_RATES if getattr(cfg, key) is not None]
    if own and trial.name == optimizer_names(cfg)[1]:
        # With one rate for all, it is the first group's or the last one's.
        for index, role in ((0, Role.EMBEDDING), (-1, Role.VECTOR)):
            if not trial.is_changed_by(halved_group=index):
                raise UserError(
                    f"{optim} ignores the learning rate of the {role.value} group, so it can't take "
                    f"{', '.join(own)}: set null there, or rest_optim=adamw"
                )


def _weight_decay(trial: Trial, wanted: float) -> float:
    """What the user set, if it is applied. The default is applied only where decay can be decoupled."""
    if not wanted or (kind := _kind_of_decay(trial)) == "decoupled" or _decoupling_switch(trial):
        return float(wanted)
    if isinstance(wanted, Default):
        if kind == "coupled":
            notice(f"note: optim={trial.name} has no weight decay like AdamW's, so weight_decay is 0 unless you set it")
        return 0.0
    if kind == "none":
        raise UserError(f"optim={trial.name} ignores weight_decay: set weight_decay=0, or choose another optimizer")
    return wanted


def _kind_of_decay(trial: Trial) -> Literal["decoupled", "coupled", "none"]:
    """Decay is coupled if it acts as a term of the gradient, as L2 does, or pulls much harder than AdamW's would."""
    # Those that find their own step size start with steps so small that the usual decay is rounded away.
    if not trial.is_changed_by(decay=DECAY) and not trial.is_changed_by(decay=1e4 * DECAY):
        return "none"
    plain = trial.run()
    pull = trial.but(decay=DECAY).run() - plain
    decayed = pull != 0
    adamws = -STEPS * RATE * DECAY * trial.run(steps=0) * decayed
    if _is_near(pull, adamws):  # Without momentum, SGD's L2 is this too.
        return "decoupled"
    as_l2 = (trial.but(l2=DECAY).run() - plain) * decayed
    harder = pull @ adamws > 2 * adamws @ adamws
    return "coupled" if harder or _is_near(pull, as_l2) else "decoupled"


def _decoupling_switch(trial: Trial) -> dict[str, bool]:
    """A flag of the class that decouples the decay when it is flipped, and changes nothing else."""
    plain = trial.run()
    for key, default in _named_arguments(trial).items():
        if isinstance(default, bool):
            switch = {key: not trial.arguments.get(key, default)}
            flipped = trial.but(arguments=trial.arguments | switch)
            with contextlib.suppress(CannotTry):
                if torch.equal(flipped.run(), plain) and _kind_of_decay(flipped) == "decoupled":
                    return switch
    return {}


def _refuse_ignored_argument(key: str, trials: list[Trial]) -> None:
    """An argument that an optimizer declares may matter only to long runs or large tensors, or only to speed."""
    parts = [(trial, find("optimizer", trial.name, trial.cfg.plugins)) for trial in trials]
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
    except CannotTry:  # It insists on the argument, or checks its value.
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
