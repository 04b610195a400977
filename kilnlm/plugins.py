"""The extension points, and the loading of plugins. Nothing here imports torch.

Models, layers, optimizers and other parts are registered by name, ours and a user's alike. A plugin is a file or a
module that registers some, together with the user's modules that it imports. It may also replace anything in kilnlm or
torch, which can't be undone. So a process trains with one set of plugins, and isolation.py starts another process for
another set. Only a command or its config names plugins: a name inside a checkpoint never causes an import.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

from kilnlm import source_code
from kilnlm.files import IN_CHECKOUT, MAIN_MODULES, ROOT, checksum
from kilnlm.messages import UserError, did_you_mean
from kilnlm.source_code import SourceFile, imported_files, imports_of

F = TypeVar("F", bound=Callable[..., Any])
Check = Callable[[Any], object]  # Takes the settings, and returns a message if something is wrong with them.

# Where an addon can act: the embedding's output, each block's input, the normed inputs of its mixer and its MLP,
# attention's keys and values, and the head's normed input.
PLACES = ("embedding", "block", "mixer", "mlp", "keys", "values", "head")
COOLDOWN = "linear_cooldown"  # The schedule of a cooldown branch.


@dataclass(frozen=True)
class Part:
    """Something registered. The decorators below explain the options."""

    build: Callable[..., Any]
    # Of the settings that only some parts of its kind read, those that it does, separated by spaces. None means any.
    reads: str | None = None
    check: Check | None = None
    places: dict[str, Callable[..., Any]] = field(default_factory=dict)  # An addon's module for each of its places.
    causal: bool = True
    matrices_only: bool = False
    mup: str | None = None
    sharded: bool | None = None
    closure: bool = False
    warm_up: bool = False
    extends: bool = False

    def may_read(self, setting: str) -> bool:
        return self.reads is None or setting in self.reads.split()


@dataclass(frozen=True)
class Plugin:
    files: dict[str, SourceFile]  # By module name. The plugin itself comes first.
    registered: dict[tuple[str, Any], Any]

    @property
    def checksum(self) -> str:
        return source_code.checksum_of(self.files.values())


REGISTRY: dict[tuple[str, Any], Any] = {}  # Every part and every plugin's setting, by its kind and its name.
BUILT_IN: set[tuple[str, Any]] = set()
LOADED: dict[str, Plugin] = {}  # By the labels that `code_labels` gives.
IMPORTED: list[str] = []  # The label of every plugin that has begun to run in this process, in order.
ADDED_TO_PATH: list[str] = []  # What loading them has added to sys.path.
EARLIER_ENVIRONMENT: dict[str, str | None] = {}  # The former value of each environment variable that they changed.


# The extension points


def register(kind: str, name: str, value: Any) -> None:
    """A name may be registered again, as when a notebook's cell runs twice."""
    if (kind, name) in BUILT_IN or (kind, name) == ("model", "transformer"):
        raise UserError(f"kilnlm has the {kind} {name} already: choose another name")
    REGISTRY[kind, name] = value


def _decorator(kind: str, name: str, at: Sequence[str] = (), **options: Any) -> Callable[[F], F]:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name.lower() in ("null", "none"):
        raise UserError(f'a {kind} needs a name of letters, digits and _, as in kilnlm.{kind}("name"), not {name!r}')

    def decorate(build: F) -> F:
        earlier = REGISTRY.get((kind, name)) if at else None  # An addon may have a module for each of its places.
        given = {option: value for option, value in options.items() if value is not None}
        places = (earlier.places if earlier else {}) | dict.fromkeys(at, build)
        register(kind, name, Part(**(vars(earlier) if earlier else {}) | given | {"build": build, "places": places}))
        return build

    return decorate


def _decorator_for(kind: str) -> Callable[..., Callable[[F], F]]:
    def decorator(name: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
        return _decorator(kind, name, reads=reads, check=check)

    return decorator


model = _decorator_for("model")  # An nn.Module with __init__(cfg) and forward(tokens, context).
block = _decorator_for("block")  # A subclass of kilnlm.Block.
norm = _decorator_for("norm")  # An nn.Module with __init__(cfg) and forward(x).
mixer = _decorator_for("mixer")  # An nn.Module with __init__(cfg, layer_index) and forward(x, context).
mlp = _decorator_for("mlp")  # The same as a mixer.
callback = _decorator_for("callback")  # A class with __init__(cfg, model). callbacks.py lists its methods.


def addon(name: str, at: str, *, reads: str | None = None, check: Check | None = None) -> Callable[[F], F]:
    """Register an nn.Module like a mixer for `addons`. It changes the tensor `at` some of PLACES, separated by commas.

    Several modules may share a name, each for its own places.
    """
    if not listed(at) or set(listed(at)) - set(PLACES):
        raise UserError(f"the addon {name} has at={at!r}, and the places are {', '.join(PLACES)}")
    return _decorator("addon", name, listed(at), reads=reads, check=check)


def objective(
    name: str, causal: bool = True, *, reads: str | None = None, check: Check | None = None
) -> Callable[[F], F]:
    """Register an nn.Module with `__init__(cfg)` and `forward(logits, targets, context)` for `objective`.

    It returns a loss for each token. With `causal=False` the model may look ahead, and validation uses this loss.
    """
    return _decorator("objective", name, reads=reads, check=check, causal=causal)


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
    return _decorator(
        "optimizer", name, reads=reads, check=check, matrices_only=matrices_only, mup=mup, sharded=sharded,
        closure=closure,
    )  # fmt: skip


def schedule(
    name: str, *, warm_up: bool = False, extends: bool = False, reads: str | None = None, check: Check | None = None
) -> Callable[[F], F]:
    """Register a function from `(cfg, step)` to the learning rate for `scheduler`.

    With `warm_up`, kilnlm's linear warm-up comes first. With `extends`, a run's budget may grow, because
    no learning rate before the last cooldown_steps depends on it.
    """
    return _decorator("schedule", name, reads=reads, check=check, warm_up=warm_up, extends=extends)


def listed(text: str | None) -> list[str]:
    """The items of a comma-separated setting."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def known(kind: str) -> dict[Any, Any]:
    return {name: value for (its_kind, name), value in REGISTRY.items() if its_kind == kind}


def find(kind: str, name: str | None) -> Part:
    if kind == "optimizer" and name and "." in name:
        return Part(Lazy("optim.installed", "build", name), "optim_args")
    if (kind, name) not in REGISTRY:
        choices = ", ".join(filter(None, known(kind))) or "none"
        raise UserError(f"there is no {kind} {name} (there are {choices}): set plugins to the file that has it")
    return REGISTRY[kind, name]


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


# Loading


def code_labels(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The user's code that some settings name, under labels such as `plugins=/home/idea.py` and `optim=my_module`."""
    plugins, packages, *optimizers = (
        listed(str(values.get(key) or "")) for key in ("plugins", "import_packages", "optim", "rest_optim")
    )
    labels = [f"plugins={os.path.abspath(os.path.expanduser(name)) if _is_file(name) else name}" for name in plugins]
    modules = [("import_packages", name) for name in packages]
    modules += [("optim", name.rpartition(".")[0]) for names in optimizers for name in names if "." in name]
    for key, name in modules:
        _make_importable(Path.cwd())
        if name in imported_files([name]):  # An installed package is not the user's code.
            labels.append(f"{key}={name}")
    return tuple(dict.fromkeys(labels))


def load_plugins(labels: Sequence[str]) -> dict[str, Plugin]:
    """Import those that this process hasn't, or whose files have been edited since, and return them all."""
    for label in labels:
        if label not in LOADED or any(file.is_outdated() for file in LOADED[label].files.values()):
            with _noting_side_effects():
                IMPORTED.append(label)
                LOADED[label] = _run(label, earlier=LOADED.get(label))
        REGISTRY.update(LOADED[label].registered)
    plugins = {label: LOADED[label] for label in labels}
    owners: dict[tuple[str, Any], Any] = {}
    for label, plugin in plugins.items():
        modules = {("module", name): file.path for name, file in plugin.files.items()}
        for (kind, name), owner in (modules | dict.fromkeys(plugin.registered, label)).items():
            if owners.setdefault((kind, name), owner) != owner:
                raise UserError(f"two of the plugins have the {kind} {name}: rename one")
    return plugins


def _run(label: str, earlier: Plugin | None) -> Plugin:
    key, _, name = label.partition("=")
    path = Path(name)
    if _is_file(name) and not path.is_file():
        raise UserError(f"plugins: there is no file {name}")
    _make_importable(path.parent if _is_file(name) else Path.cwd())
    importlib.invalidate_caches()
    file = SourceFile.read(path) if _is_file(name) else None
    imports = imports_of(file.source) if file else [name]
    helpers = imported_files(imports)
    for module_name in earlier.files if earlier else ():
        sys.modules.pop(module_name, None)
    for helper in helpers.values():  # Python would take an edit within one second, at the same size, for no edit.
        with contextlib.suppress(OSError):
            os.unlink(importlib.util.cache_from_source(helper.path))

    modules_before, registry_before = set(sys.modules), dict(REGISTRY)
    module = _execute(file) if file else import_module(name, key)
    own = {module.__name__: file or SourceFile.read(Path(getattr(module, "__file__", None) or os.devnull))}
    # Look for its modules again, since it may have changed sys.path or computed a module's name.
    new_modules = [new for new in source_code.users_modules() if new not in modules_before]
    files = own | imported_files([*imports, *new_modules]) | helpers
    return Plugin(files, {key: value for key, value in REGISTRY.items() if value is not registry_before.get(key)})


def _execute(file: SourceFile) -> ModuleType:
    """Run a file as a module with a name of its own, which dataclasses and torch.compile can look up."""
    module = ModuleType(f"kilnlm_plugin_{checksum(str(file.path), file.source.hex())}")
    module.__file__ = str(file.path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(file.source, module.__file__, "exec"), vars(module))
    except UserError as error:
        raise UserError(f"{file.path}: {error}") from None
    except Exception as error:
        raise UserError(f"the plugin {file.path} failed:\n{their_traceback(error)}") from None
    return module


def import_module(name: str, key: str) -> ModuleType:
    """Import a module that the setting `key` names."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{key}: {name} is not a module's name, and a file's name ends in .py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(f"{key}: there is no module {error.name} here: install it, or check its name") from None
        raise UserError(f"{key}: importing {name} failed:\n{their_traceback(error)}") from None


def installed_class(name: str) -> Any:
    """Import the optimizer that `optim=package.Class` names."""
    package, _, attribute = name.rpartition(".")
    module = import_module(package, f"optim={name}")
    if not hasattr(module, attribute):
        raise UserError(f"optim={name}: {package} has no {attribute}; {did_you_mean(attribute, dir(module))}")
    return getattr(module, attribute)


def _is_file(name: str) -> bool:
    return name.lower().endswith(".py") or os.sep in name


def _make_importable(folder: Path) -> None:
    """Put a folder on sys.path: after the installed packages, but before the folders of other plugins."""
    if not IN_CHECKOUT and str(ROOT) in sys.path:  # An installed train.py's folder would hide a user's own data.py.
        sys.path.remove(str(ROOT))
    if str(folder) not in sys.path:
        others = (index for index, entry in enumerate(sys.path) if entry in ADDED_TO_PATH)
        sys.path.insert(next(others, len(sys.path)), str(folder))


@contextlib.contextmanager
def _noting_side_effects() -> Iterator[None]:
    """A child process would inherit these two, and it must not get them from another set's plugins."""
    environment, path = dict(os.environ), list(sys.path)
    try:
        yield
    finally:
        ADDED_TO_PATH.extend(set(sys.path) - set(path))
        for name, _ in environment.items() ^ os.environ.items():
            EARLIER_ENVIRONMENT.setdefault(name, environment.get(name))


def passes_through_a_plugin(error: BaseException) -> bool:
    return _first_frame_in_a_plugin(error) is not None


def their_traceback(error: BaseException) -> str:
    """The traceback from the point where kilnlm called the user's code."""
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, _first_frame_in_a_plugin(error) or below)).rstrip()


def _first_frame_in_a_plugin(error: BaseException) -> Any:
    paths = {str(file.path) for plugin in LOADED.values() for file in plugin.files.values()}
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename not in paths:
        start = start.tb_next
    return start


# kilnlm's own parts


class Lazy:
    """Stands for a class or function of kilnlm, and imports it when it is called. So settings need no torch."""

    def __init__(self, module: str, name: str, *first_arguments: Any) -> None:
        self.module, self.name, self.first_arguments = module, name, first_arguments

    @functools.cached_property
    def target(self) -> Any:
        package = "" if IN_CHECKOUT and self.module in MAIN_MODULES else "kilnlm."
        return getattr(importlib.import_module(package + self.module), self.name)

    def __call__(self, *arguments: Any) -> Any:
        return self.target(*self.first_arguments, *arguments)


def _register_built_in_parts() -> None:
    attention, width = "n_kv_heads qk_norm rope_theta", "expand mlp_multiple"
    mixer("attention", reads=attention)(Lazy("models", "Attention"))
    mixer("deltanet", reads="")(Lazy("layers.deltanet", "DeltaNet"))
    mixer("mom", reads="n_memories memories_per_token balance_weight")(Lazy("layers.mom", "MixtureOfMemories"))
    mixer("window", reads=f"{attention} attention_window")(Lazy("layers.window", "Window"))
    mlp("glu", reads=width)(Lazy("models", "GLU"))
    mlp("mlp", reads=width)(Lazy("layers.mlp", "MLP"))
    mlp("mlp_relu_sq", reads=width)(Lazy("layers.mlp", "ReluSquaredMLP"))
    experts = f"{width} n_experts experts_per_token expert_width balance_weight"
    mlp("moe", reads=experts)(Lazy("layers.moe", "MixtureOfExperts"))
    addon("bigrams", "embedding", reads="bigram_rows table_lr")(Lazy("layers.bigrams", "BigramTable"))
    addon("bigrams", "block")(Lazy("layers.bigrams", "AddBigrams"))
    addon("ngram_copy", "embedding", reads="table_lr")(Lazy("layers.ngram_copy", "FindMatches"))
    addon("ngram_copy", "head")(Lazy("layers.ngram_copy", "CopyMatches"))
    addon("short_conv", "mixer,mlp", reads="")(Lazy("layers.short_conv", "ShortConv"))
    addon("value_embeddings", "embedding", reads="table_lr")(Lazy("layers.value_embeddings", "ValueTable"))
    addon("value_embeddings", "values")(Lazy("layers.value_embeddings", "AddValues"))
    objective("cross_entropy", reads="logit_softcap z_loss")(Lazy("layers.loss", "CrossEntropy"))

    ours, adam, momentum = functools.partial(Lazy, "optim.optimizers"), "beta1 beta2 eps", "beta1 dampening"
    optimizer("adamw", mup="adam", sharded=True, reads=adam)(Lazy("engine", "adamw"))
    optimizer("nadamw", mup="adam", sharded=True, reads=adam)(ours("nadamw"))
    optimizer("muon", matrices_only=True, mup="spectral", sharded=True, reads="muon_momentum")(ours("muon"))
    optimizer("sgd", sharded=True, reads=momentum)(ours("sgd"))
    optimizer("signSGD", mup="adam", sharded=True, reads=momentum)(ours("SignSGD"))
    optimizer("adafactor", sharded=False, reads="")(ours("adafactor"))  # It averages over whole matrices.
    optimizer("sfo_adamw", mup="adam", sharded=True, reads=adam)(ours("sfo_adamw"))

    ours, start, end = functools.partial(Lazy, "engine"), "warmup_steps lr_start", "lr_end lr_end_pct"
    cooldown = f"{end} cooldown_steps cooldown_ratio cooldown_shape"
    schedule("warmup_cosine", warm_up=True, reads=f"{start} {end}")(ours("warmup_cosine"))
    schedule("wsd", warm_up=True, extends=True, reads=f"{start} {cooldown}")(ours("wsd"))
    schedule("warmup_constant", warm_up=True, extends=True, reads=start)(ours("warmup_constant"))
    schedule("warmup_linear", warm_up=True, reads=f"{start} {end}")(ours("warmup_linear"))
    schedule("inverse_sqrt", warm_up=True, extends=True, reads=f"{start} {end}")(ours("inverse_sqrt"))
    schedule(COOLDOWN, reads=cooldown)(ours("linear_cooldown"))
    REGISTRY["schedule", None] = Part(ours("warmup_constant"), "", extends=True)
    BUILT_IN.update(REGISTRY)


_register_built_in_parts()
