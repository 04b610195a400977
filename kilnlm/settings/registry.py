"""The door for layers, optimizers and schedules, a user's and ours alike, with what the engine must know of each.

What a plugin registers holds only for settings that name that plugin. Looking a name up never imports anything.
"""

import importlib
import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from kilnlm.messages import UserError

F = TypeVar("F", bound=Callable[..., Any])
Tables = dict[str, dict[Any, Any]]  # by kind, then by name
# The embedding's output, each block's input, the normed inputs of its mixer and MLP, attention's keys and values,
# and the head's normed input.
PLACES = ("embedding", "block", "mixer", "mlp", "keys", "values", "head")
COOLDOWN = "linear_cooldown"  # The schedule of a cooldown branch. See Settings.is_cooldown.
TABLES_NAME = "__kilnlm_tables__"  # among the globals of a plugin, and of the user's modules that it imports

SHARED: Tables = defaultdict(dict)  # ours, and what was registered in a script, a notebook or an installed package
OF_PLUGIN: dict[str, Tables] = {}  # by the name in `plugins`
RESERVED: set[tuple[str, Any]] = set()


@dataclass(frozen=True)
class Part:
    build: Callable[..., Any]
    reads: str | None = None  # of the keys that belong to optimizers or schedules, with spaces between; None is unknown
    check: Callable[[Any], object] | None = None  # from the settings to what is wrong with them, if anything

    def __call__(self, *arguments: Any) -> Any:
        return self.build(*arguments)

    def may_read(self, key: str) -> bool:
        return self.reads is None or key in self.reads.split()


@dataclass(frozen=True)
class OptimizerPart(Part):
    matrices_only: bool = False
    mup: str | None = "adam"
    sharded: bool | None = None


@dataclass(frozen=True)
class AddonPart(Part):
    places: dict[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class SchedulePart(Part):
    warm_up: bool = True
    extends: bool = False


def mixer(name: str) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg, layer_index)` and `forward(x, context)` for `mixers`."""
    return _registering("mixer", name, Part)


def mlp(name: str) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg, layer_index)` and `forward(x, context)` for `mlp_class`."""
    return _registering("mlp", name, Part)


def addon(name: str, at: str) -> Callable[[F], F]:
    """Register an nn.Module like a mixer's for `addons`, to change the tensor `at` some of PLACES, with commas between.

    Several modules may share a name, each for its own places.
    """
    if not listed(at) or set(listed(at)) - set(PLACES):
        raise UserError(f"the addon {name} has at={at!r}, and the places are {', '.join(PLACES)}")

    def describe(build: Callable[..., Any]) -> Part:
        others = _tables()["addon"][name].places if name in _tables()["addon"] else {}
        return AddonPart(build, places=others | dict.fromkeys(listed(at), build))

    return _registering("addon", name, describe)


def optimizer(
    name: str,
    matrices_only: bool = False,
    *,
    mup: Literal["adam", "spectral"] | None = None,
    sharded: bool | None = None,
    reads: str | None = None,
    check: Callable[[Any], object] | None = None,
) -> Callable[[F], F]:
    """Register a function from `(groups, cfg)` to a torch optimizer for `optim`.

    `mup` is "adam" if each entry of a step has about the size of the rate, and "spectral" if the step's
    spectral norm has. `sharded` says whether it is right on FSDP2's shards; None has that probed.
    """
    if mup not in (None, "adam", "spectral"):
        raise UserError(f"the optimizer {name} has mup={mup!r}, and the rules are 'adam' and 'spectral'")
    return _registering(
        "optimizer", name, lambda build: OptimizerPart(build, reads, check, matrices_only, mup, sharded)
    )


def schedule(
    name: str,
    *,
    warm_up: bool = False,
    extends: bool = False,
    reads: str | None = None,
    check: Callable[[Any], object] | None = None,
) -> Callable[[F], F]:
    """Register a function from `(cfg, step)` to the rate for `scheduler`.

    With `warm_up`, kilnlm's linear warm-up comes first. With `extends`, a run's budget may grow, because
    no rate before the last cooldown_steps depends on it.
    """
    return _registering("schedule", name, lambda rate: SchedulePart(rate, reads, check, warm_up, extends))


def register(kind: str, name: str, value: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name.lower() in ("null", "none"):
        raise UserError(f'a {kind} needs a name of letters, digits and _, as in kilnlm.{kind}("name"), not {name!r}')
    if (kind, name) in RESERVED:
        raise UserError(f"kilnlm has the {kind} {name} already: choose another name")
    _tables()[kind][name] = value


def _tables() -> Tables:
    """Those of the file that is being run."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get(TABLES_NAME, SHARED) if frame else SHARED


def _registering(kind: str, name: str, describe: Callable[[Any], Part]) -> Callable[[F], F]:
    if not isinstance(name, str):  # The decorator was used bare, and would register nothing.
        register(kind, name, None)

    def decorate(build: F) -> F:
        register(kind, name, describe(build))
        return build

    return decorate


def listed(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def known(kind: str, plugins: str | None) -> dict[Any, Any]:
    tables = [SHARED, *(OF_PLUGIN[name] for name in listed(plugins) if name in OF_PLUGIN)]
    return {name: value for table in tables for name, value in table[kind].items()}


def find(kind: str, name: str | None, plugins: str | None) -> Any:
    if kind == "optimizer" and name and "." in name:
        return OptimizerPart(_later("kilnlm.optim.installed", "build", name), "optim_args", mup=None)
    if name not in (parts := known(kind, plugins)):
        choices = ", ".join(filter(None, parts))
        raise UserError(f"there is no {kind} {name}: choose one of {choices}, or set plugins to the file that has it")
    part = parts[name]
    # A bare function that was put into OPTIMIZERS or SCHEDULES takes the defaults.
    return part if isinstance(part, Part) else {"optimizer": OptimizerPart, "schedule": SchedulePart}[kind](part)


def layer_names(cfg: Any) -> list[tuple[str, str]]:
    named = {"mixer": cfg.mixers, "mlp": cfg.mlp_class, "addon": cfg.addons}
    return [(kind, name) for kind, names in named.items() for name in listed(names)]


def mixer_of_each_layer(cfg: Any) -> list[str]:
    pattern = listed(cfg.mixers)
    return [pattern[index % len(pattern)] for index in range(cfg.n_layers)]


def optimizer_names(cfg: Any) -> tuple[str, str]:
    """Of the hidden matrices, and of the rest."""
    split = find("optimizer", cfg.optim, cfg.plugins).matrices_only
    return cfg.optim, cfg.rest_optim or ("adamw" if split else cfg.optim)


def _later(module: str, name: str, *first: Any) -> Callable[..., Any]:
    """A function that is imported when it is called, so that checking settings needs no torch."""
    return lambda *arguments: getattr(importlib.import_module(module), name)(*first, *arguments)


def _register_ours() -> None:
    def needs_cooldown(cfg: Any) -> object:
        missing = cfg.cooldown_steps is None and cfg.cooldown_ratio is None
        return missing and f"scheduler={cfg.scheduler} needs cooldown_steps or cooldown_ratio"

    def needs_warm_up(cfg: Any) -> object:
        return not cfg.warmup_steps and f"scheduler={cfg.scheduler} needs warmup_steps, which sets how fast it decays"

    def needs_momentum(cfg: Any) -> object:
        return cfg.beta1 == 0 and "optim=sfo_adamw needs a beta1 above 0"

    def our_optimizer(name: str, function: str, reads: str, sharded: bool = True, **traits: Any) -> None:
        optimizer(name, sharded=sharded, reads=reads, **traits)(_later("kilnlm.optim.optimizers", function))

    def our_schedule(name: str, function: str, reads: str, warm_up: bool = True, **traits: Any) -> None:
        reads += " warmup_steps lr_start" * warm_up
        schedule(name, warm_up=warm_up, reads=reads, **traits)(_later("kilnlm.optim.schedules", function))

    mixer("attention")(_later("kilnlm.layers.attention", "Attention"))
    mixer("window")(_later("kilnlm.layers.window", "Window"))
    mixer("deltanet")(_later("kilnlm.layers.deltanet", "DeltaNet"))
    mixer("mom")(_later("kilnlm.layers.mom", "MixtureOfMemories"))
    mlp("moe")(_later("kilnlm.layers.moe", "MixtureOfExperts"))
    for name in ("glu", "mlp", "mlp_relu_sq"):
        mlp(name)(_later("kilnlm.layers.mlp", "feed_forward", name))
    addon("short_conv", at="mixer,mlp")(_later("kilnlm.layers.short_conv", "ShortConv"))
    addon("bigrams", at="embedding")(_later("kilnlm.layers.bigrams", "BigramTable"))
    addon("bigrams", at="block")(_later("kilnlm.layers.bigrams", "AddBigrams"))
    addon("value_embeddings", at="embedding")(_later("kilnlm.layers.value_embeddings", "ValueTable"))
    addon("value_embeddings", at="values")(_later("kilnlm.layers.value_embeddings", "AddValues"))
    addon("ngram_copy", at="embedding")(_later("kilnlm.layers.ngram_copy", "FindMatches"))
    addon("ngram_copy", at="head")(_later("kilnlm.layers.ngram_copy", "CopyMatches"))

    our_optimizer("adamw", "adamw", "beta1 beta2 eps", mup="adam")
    our_optimizer("nadamw", "nadamw", "beta1 beta2 eps", mup="adam")
    our_optimizer("muon", "muon", "muon_momentum", mup="spectral", matrices_only=True)
    our_optimizer("sgd", "sgd", "beta1 dampening")
    our_optimizer("signSGD", "SignSGD", "beta1 dampening", mup="adam")
    our_optimizer("adafactor", "adafactor", "", sharded=False)  # It averages over whole matrices.
    our_optimizer("sfo_adamw", "sfo_adamw", "beta1 beta2 eps", mup="adam", check=needs_momentum)

    end = "lr_end lr_end_pct"
    cooldown = f"{end} cooldown_steps cooldown_ratio cooldown_shape"
    our_schedule("warmup_cosine", "cosine", end)
    our_schedule("wsd", "wsd", cooldown, extends=True, check=needs_cooldown)
    our_schedule("warmup_constant", "constant", "", extends=True)
    our_schedule("warmup_linear", "linear", end)
    our_schedule("inverse_sqrt", "inverse_sqrt", end, extends=True, check=needs_warm_up)
    our_schedule(COOLDOWN, "branch_cooldown", cooldown, warm_up=False, check=needs_cooldown)
    SHARED["schedule"][None] = SchedulePart(
        _later("kilnlm.optim.schedules", "constant"), "", warm_up=False, extends=True
    )
    RESERVED.update((kind, name) for kind, table in SHARED.items() for name in table)


_register_ours()
