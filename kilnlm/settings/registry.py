"""The extension points: models, layers, optimizers and other parts are registered here by name, ours and a user's.

What a plugin registers is visible only to settings that name that plugin. Looking up a name never imports anything.

A new kind of part needs a decorator like `mixer` below, a setting in keys.py with `names="<kind>"`, and its public name
in kilnlm/__init__.py. Reading that setting, checking it and listing its choices in `--help` then follow.
"""

import functools
import importlib
import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from kilnlm.messages import UserError
from kilnlm.settings import layer_files

F = TypeVar("F", bound=Callable[..., Any])
Check = Callable[[Any], object]  # Takes the settings, and returns a message if something is wrong with them.
Tables = dict[str, dict[Any, Any]]  # by kind ("mixer", "setting" and so on), then by name

# Where an addon can act: the embedding's output, each block's input, the normed inputs of its mixer and its MLP,
# attention's keys and values, and the head's normed input.
PLACES = ("embedding", "block", "mixer", "mlp", "keys", "values", "head")
# The setting that chooses each kind of layer in kilnlm's own transformer.
LAYER_SETTINGS = {"mixer": "mixers", "mlp": "mlp_class", "addon": "addons", "block": "block", "norm": "norm"}
COOLDOWN = "linear_cooldown"  # The schedule of a cooldown branch. See Settings.is_cooldown.
TABLES_NAME = "__kilnlm_tables__"  # A global of each module of a plugin, which holds what that module registered.

SHARED: Tables = defaultdict(dict)  # kilnlm's own parts, and those of a script, a notebook or an installed package
OF_PLUGIN: dict[str, Tables] = {}  # by the name in `plugins`
RESERVED: set[tuple[str, Any]] = set()  # the kinds and names of kilnlm's own parts


@dataclass(frozen=True)
class _Lazy:
    module: str
    name: str
    first: tuple[Any, ...]  # arguments that go before the caller's

    def load(self) -> Callable[..., Any]:
        return functools.partial(getattr(importlib.import_module(self.module), self.name), *self.first)

    def __call__(self, *arguments: Any) -> Any:
        return self.load()(*arguments)


@dataclass(frozen=True)
class Part:
    """Something registered. Calling it builds the layer or the optimizer, or computes the learning rate."""

    build: Callable[..., Any]
    # The settings that it reads, of those that only some parts of its kind read, separated by spaces. The others get
    # a note that they have no effect. None means that it may read any.
    reads: str | None = None
    check: Check | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self.build(*arguments)

    def load(self) -> Callable[..., Any]:
        """The function itself, imported once, for a caller that needs it at every step."""
        return self.build.load() if isinstance(self.build, _Lazy) else self.build

    def may_read(self, key: str) -> bool:
        return self.reads is None or key in self.reads.split()


@dataclass(frozen=True)
class OptimizerPart(Part):
    matrices_only: bool = False
    mup: str | None = "adam"
    sharded: bool | None = None
    closure: bool = False


@dataclass(frozen=True)
class ObjectivePart(Part):
    causal: bool = True


@dataclass(frozen=True)
class AddonPart(Part):
    places: dict[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class SchedulePart(Part):
    warm_up: bool = True
    extends: bool = False


def model(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register a whole model for `model`: an nn.Module with `__init__(cfg)` and `forward(tokens, context)`."""
    return _decorator("model", name, lambda build: Part(build, reads, check))


def block(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register a subclass of kilnlm.Block for `block`."""
    return _decorator("block", name, lambda build: Part(build, reads, check))


def norm(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg)` and `forward(x)` for `norm`."""
    return _decorator("norm", name, lambda build: Part(build, reads, check))


def mixer(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg, layer_index)` and `forward(x, context)` for `mixers`."""
    return _decorator("mixer", name, lambda build: Part(build, reads, check))


def mlp(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg, layer_index)` and `forward(x, context)` for `mlp_class`."""
    return _decorator("mlp", name, lambda build: Part(build, reads, check))


def addon(name: str, at: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register an nn.Module like a mixer for `addons`. It changes the tensor `at` some of PLACES, separated by commas.

    Several modules may share a name, each for its own places.
    """
    if not listed(at) or set(listed(at)) - set(PLACES):
        raise UserError(f"the addon {name} has at={at!r}, and the places are {', '.join(PLACES)}")

    def make_part(build: Callable[..., Any]) -> Part:
        earlier = _running_module().get(TABLES_NAME, SHARED)["addon"].get(name, AddonPart(build))
        places = earlier.places | dict.fromkeys(listed(at), build)
        return AddonPart(build, reads or earlier.reads, check or earlier.check, places)

    return _decorator("addon", name, make_part)


def objective(
    name: str, causal: bool = True, *, reads: str | None = None, check: Check | None = None
) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg)` and `forward(logits, targets, context)` for `objective`.

    It returns a loss for each token. With `causal=False` the model may look ahead, and validation uses this loss.
    """
    return _decorator("objective", name, lambda build: ObjectivePart(build, reads, check, causal))


def callback(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register a class with `__init__(cfg, model)` for `callbacks`. kilnlm/callbacks.py lists its methods."""
    return _decorator("callback", name, lambda build: Part(build, reads, check))


def optimizer(
    name: str,
    matrices_only: bool = False,
    *,
    mup: Literal["adam", "spectral"] | None = None,
    sharded: bool | None = None,
    closure: bool = False,
    reads: str | None = None,
    check: Check | None = None,
) -> Callable[[F], F]:
    """Register a function from `(groups, cfg)` to a torch optimizer for `optim`.

    `mup` is "adam" if each entry of a step has about the size of the learning rate, and "spectral" if the step's
    spectral norm has. `sharded` says whether it is correct on FSDP2's shards. With None, kilnlm tests that.
    With `closure`, its `step` is given a function that computes the update's gradients again.
    """
    if mup not in (None, "adam", "spectral"):
        raise UserError(f"the optimizer {name} has mup={mup!r}, and the rules are 'adam' and 'spectral'")
    traits = (matrices_only, mup, sharded, closure)
    return _decorator("optimizer", name, lambda build: OptimizerPart(build, reads, check, *traits))


def schedule(
    name: str,
    *,
    warm_up: bool = False,
    extends: bool = False,
    reads: str | None = None,
    check: Check | None = None,
) -> Callable[[F], F]:
    """Register a function from `(cfg, step)` to the learning rate for `scheduler`.

    With `warm_up`, kilnlm's linear warm-up comes first. With `extends`, a run's budget may grow, because
    no learning rate before the last cooldown_steps depends on it.
    """
    return _decorator("schedule", name, lambda function: SchedulePart(function, reads, check, warm_up, extends))


def register(kind: str, name: str, value: Any) -> None:
    """Add a part or a setting to the tables of the plugin that is running, or else to the shared ones."""
    _check_name(kind, name)
    if importing_built_in_layer():
        return
    if (kind, name) in RESERVED:
        raise UserError(f"kilnlm has the {kind} {name} already: choose another name")
    _running_module().get(TABLES_NAME, SHARED)[kind][name] = value


def importing_built_in_layer() -> bool:
    """Whether the caller is a file in kilnlm/layers/, whose declarations layer_files.py has read already."""
    return _running_module().get("__name__", "").startswith("kilnlm.layers.")


def _running_module() -> dict[str, Any]:
    """The globals of the module whose top level is being run."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _check_name(kind: str, name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name.lower() in ("null", "none"):
        raise UserError(f'a {kind} needs a name of letters, digits and _, as in kilnlm.{kind}("name"), not {name!r}')


def _decorator(kind: str, name: str, make_part: Callable[[Any], Part]) -> Callable[[F], F]:
    _check_name(kind, name)  # A decorator that is used without its parentheses never gets as far as `register`.

    def decorate(build: F) -> F:
        register(kind, name, make_part(build))
        return build

    return decorate


def listed(text: str | None) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def known(kind: str, plugins: str | None) -> dict[Any, Any]:
    """Everything of one kind that settings with these plugins can use, by name."""
    tables = [SHARED, *(OF_PLUGIN[name] for name in listed(plugins) if name in OF_PLUGIN)]
    return {name: value for table in tables for name, value in table[kind].items()}


def find(kind: str, name: str | None, plugins: str | None) -> Any:
    if kind == "optimizer" and name and "." in name:
        return OptimizerPart(_later("kilnlm.optim.installed", "build", name), "optim_args", mup=None)
    parts = known(kind, plugins)
    if name not in parts:
        choices = ", ".join(filter(None, parts))
        raise UserError(f"there is no {kind} {name}: choose one of {choices}, or set plugins to the file that has it")
    return parts[name]


def is_whole_model(cfg: Any) -> bool:
    """Whether `model` names a plugin's model, and not kilnlm's transformer or a Hugging Face model."""
    return cfg.model in known("model", cfg.plugins)


def layer_names(cfg: Any) -> list[tuple[str, str]]:
    """The kind and the name of each layer that the settings choose."""
    return [(kind, name) for kind, key in LAYER_SETTINGS.items() for name in listed(getattr(cfg, key))]


def mixer_of_each_layer(cfg: Any) -> list[str]:
    pattern = listed(cfg.mixers)
    return [pattern[index % len(pattern)] for index in range(cfg.n_layers)]


def optimizer_names(cfg: Any) -> tuple[str, str]:
    """The optimizer of the hidden matrices, and that of all other parameters."""
    matrices_only = find("optimizer", cfg.optim, cfg.plugins).matrices_only
    return cfg.optim, cfg.rest_optim or ("adamw" if matrices_only else cfg.optim)


def describe(kind: str, name: str, build: Any) -> str:
    """A plugin's part and its file, for a message."""
    path = getattr(inspect.getmodule(build), "__file__", None)
    return f"the {kind} {name} in {path}" if path else f"the {kind} {name}"


def accepts(function: Any, n_arguments: int) -> bool:
    """Whether a function can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*range(n_arguments))
    except TypeError:
        return False
    return True


def _later(module: str, name: str, *first: Any) -> Callable[..., Any]:
    """Stand in for a function or class, and import it only when it is called. So checking settings needs no torch."""
    return _Lazy(module, name, first)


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
        if warm_up:
            reads += " warmup_steps lr_start"
        schedule(name, warm_up=warm_up, reads=reads, **traits)(_later("kilnlm.optim.schedules", function))

    mixer("attention")(_later("kilnlm.layers.attention", "Attention"))
    for name in ("glu", "mlp", "mlp_relu_sq"):
        mlp(name)(_later("kilnlm.layers.mlp", "feed_forward", name))
    objective("cross_entropy", reads="logit_softcap z_loss")(_later("kilnlm.layers.loss", "CrossEntropy"))
    for layer in layer_files.declarations():
        if layer.kind != "setting":  # keys.py takes those.
            decorator = globals()[layer.kind](*layer.args, **layer.kwargs)
            decorator(_later(layer.module, layer.decorated))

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
    RESERVED.add(("model", "transformer"))


_register_ours()
