"""Whatever state a plugin keeps, and wherever, its run resumes to the same bits or is refused by that state's path."""

import contextlib
import json
import random
import re

import pytest
import torch
from helpers import ROOT, call, mostly_slow

import train

HEAD = """
import collections, copy, dataclasses, enum, functools, itertools, random, threading, time, types
import numpy as np, torch, kilnlm
from torch import nn

class Box:
    pass

class Slotted:
    __slots__ = ("item",)

@dataclasses.dataclass(frozen=True)
class Fixed:
    item: object

class Phase(enum.Enum):
    EVEN, ODD = 0, 1

Pair = collections.namedtuple("Pair", "item other")

def put(cell, value):
    cell[0] = value
"""
# Each kind of state: how it is made, how `x` changes in a step, and the number that training then reads from it.
KINDS = {
    "float": ("0.5", "x = 0.9 * x + 0.3", "x"),
    "tensor": ("torch.ones(3)", "x.mul_(0.9)", "x.sum()"),
    "data": ("torch.arange(4.0)", "x.data.copy_(x.roll(1))", "x[0]"),
    "new_tensor": ("torch.ones(2, 3)", "x = (x.T * 0.9).bfloat16()", "x.sum()"),
    "array": ("np.ones(3)", "x *= 0.9", "x.sum()"),
    "scalar": ("np.float32(1)", "x = x * np.float32(0.9)", "x"),
    "list": ("[1.0]", "x.append(x[-1] / 2)", "sum(x)"),
    "deque": ("collections.deque([1], 3)", "x.append(sum(x))", "x[0] % 7"),
    "set": ("{0}", "x.add(len(x))", "sum(x)"),
    "order": ("dict(a=1, b=2, c=3, d=4, e=5)", "k = next(iter(x)); x[k] = x.pop(k)", "next(iter(x.values()))"),
    "counter": ("collections.defaultdict(int)", "x[len(x) % 3, 'a'] += 1", "sum(x.values())"),
    "enum": ("Phase.EVEN", "x = Phase(1 - x.value)", "x is Phase.ODD"),
    "tuple": ("Pair(1, 2)", "x = Pair(x.other, sum(x) % 11)", "x.item"),
    "random": ("random.Random(1)", "x.random()", "copy.copy(x).random()"),
    "numpy": ("np.random.default_rng(1)", "x.random()", "copy.deepcopy(x).random()"),
    "legacy": ("np.random.RandomState(1)", "x.randn()", "copy.deepcopy(x).randn()"),
    "generator": ("torch.Generator().manual_seed(1)", "torch.rand(1, generator=x)", "x.get_state().sum() % 7"),
    "shared": ("[torch.ones(2)] * 2", "x[0].mul_(0.9)", "x[1].sum()"),
    "view": ("(lambda t: [t[1:], t])(torch.ones(3))", "x[1].mul_(0.9)", "x[0].sum()"),
    "frozen": ("nn.Parameter(torch.ones(1))", "x.requires_grad_(not x.requires_grad)", "x.requires_grad"),
    "module": ("nn.BatchNorm1d(1)", "x(torch.arange(4.0)[:, None])", "x.running_mean"),
    "count": ("itertools.count()", "next(x)", "int(repr(x)[6:-1])"),
    "coroutine": ("(n for n in range(99))", "next(x)", "x.gi_frame.f_locals['n']"),
}
NEVER_SAVED, SAVED_IF_MADE_EARLY = {"count", "coroutine"}, {"module"}
# Each container: how it is made around a value, and how that is reached again.
CONTAINERS = [
    ("[0, {}]", "[1]"),
    ("{{'a.b': {}}}", "['a.b']"),
    ("{{(1, 2): {}}}", "[1, 2]"),
    ("types.SimpleNamespace(item={})", ".item"),
    ("collections.OrderedDict(item={})", "['item']"),
    ("filled(Box(), {})", ".item"),
    ("filled(Slotted(), {})", ".item"),
    ("Fixed([{}])", ".item[0]"),
    ("Pair([{}], 0)", ".item[0]"),
]
# Each home: what the module, the class and __init__ need for it, and its name in the methods.
HOMES = {
    "attribute": ("", "", "self.state = {}", "self.state"),
    "global": ("STATE = {}", "", "", "STATE"),
    "class": ("", "state = {}", "", "Mine.state"),
    "default": ("def get(state={}): return state", "", "", "get()"),
    "closure": ("", "", "self.get = (lambda state: lambda: state)({})", "self.get()"),
    "partial": ("", "", "self.get = functools.partial(lambda state: state, {})", "self.get()"),
    "tensor": ("", "", "self.holder = torch.zeros(1); self.holder.state = {}", "self.holder.state"),
}
CALLBACK = """
@kilnlm.callback("mine")
class Mine:
    {in_class}
    def __init__(self, cfg, model):
        pass; {in_init}
    def before_update(self, step, optimizers):
        factor = self.advance(step)
        for group in optimizers[0].param_groups:
            group["lr"] *= factor
"""
LAYER = """
@kilnlm.mlp("mine")
class Mine(nn.Module):
    {in_class}
    def __init__(self, cfg, layer_index):
        super().__init__(); {in_init}
        self.out = kilnlm.Linear(cfg.d_model, cfg.d_model)
    def forward(self, x, context):
        return self.out(x) * self.advance(int(context.step))
"""
ADVANCE = """
    def advance(self, step):
        if step < {start}:
            return 1.0
        if {home}[0] is None:
            {home}[0] = {made}
        x = {home}[0]{inside}
        {change}
        {home}[0]{inside} = x
        return 1 + float({read}) % 0.7
"""
SHORT = {"steps_budget": 6, "eval_every_steps": 2, "batch_size": 4, "micro_batch_size": 2, "print_progress": False}


def random_plugin(folder, seed):
    """The settings that choose it, and whether it has to be refused."""
    rng = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    made, change, read = KINDS[kind]
    inside = ""
    for around, step in rng.choices(CONTAINERS, k=rng.randrange(3)):
        made, inside = around.format(made), step + inside
    start = rng.choice([0, 0, 2])  # Otherwise it is made only in the third update.
    *places, home = (text.format(f"[{None if start else made}]") for text in rng.choice(list(HOMES.values())))
    is_layer = rng.random() < 0.5
    text = HEAD + "def filled(box, item):\n    box.item = item\n    return box\n" + places[0]
    text += (LAYER if is_layer else CALLBACK).format(in_class=places[1], in_init=places[2])
    text += ADVANCE.format(start=start, home=home, made=made, inside=inside, change=change, read=read)
    (path := folder / f"plugin_{seed}.py").write_text(text)
    settings = SHORT | {"plugins": path, "mlp_class" if is_layer else "callbacks": "mine"}
    return settings, kind in NEVER_SAVED or bool(start and kind in SAVED_IF_MADE_EARLY)


@pytest.mark.parametrize("seed", mostly_slow(range(3 * len(KINDS)), quick=len(KINDS)))
def test_state_in_a_random_place_resumes_exactly_or_is_refused_by_its_path(lab, capsys, seed):
    settings, is_refused = random_plugin(lab.root, seed)
    if is_refused:
        lab.run(code=2, stop_at_step=3, **settings)
        assert re.search(
            r"training changes (model|callbacks|plugins)\.\S+, which a checkpoint", capsys.readouterr().err
        )
        return
    lab.run("straight", **settings | {"eval_every_steps": None})
    for stop in (3, 4, None):
        lab.run(stop_at_step=stop, **settings)
    torch.testing.assert_close(lab.tensors(), lab.tensors("straight"), rtol=0, atol=0)
    assert len(set(lab.column("lr"))) > 1 and "warning" not in capsys.readouterr().err


def on_two_ranks(lab, commands):
    (lab.root / "commands.json").write_text(json.dumps(commands))
    return call(ROOT / "tests" / "many_runs.py", lab.root / "commands.json", ranks=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_so_it_does_on_two_ranks(lab, parallel):
    first = 1000 if parallel == "ddp" else 2000
    plugins = {seed: random_plugin(lab.root, seed) for seed in range(first, first + len(KINDS))}
    runs = [("straight", None), ("a", 3), ("a", None)]
    errors = on_two_ranks(
        lab,
        [
            lab.arguments(f"{seed}/{name}", **settings, parallel=parallel, stop_at_step=stop)
            for seed, (settings, is_refused) in plugins.items()
            for name, stop in (runs[1:2] if is_refused else runs)
        ],
    )
    assert errors.count("error: training changes") >= sum(is_refused for _, is_refused in plugins.values()) > 0
    for seed, (_, is_refused) in plugins.items():
        if is_refused:
            assert "can't hold" in lab.summary(f"{seed}/a")["error"]
        else:
            lab.assert_identical(f"{seed}/a", f"{seed}/straight")


SLOWER = "for group in optimizers[0].param_groups: group['lr'] *= "
CASES = {
    "slow_weights": (
        "self.slow = copy.deepcopy(model)",
        "for slow, fast in zip(self.slow.parameters(), self.model.parameters()):\n"
        "            if step % 2: fast.data.copy_(slow.data.lerp_(fast.data, 0.5))",
        "pass",
    ),
    "freezing": ("pass", "self.model.embed_tokens.requires_grad_(step < 1 or step > 3)", "pass"),
    "own_optimizer": (
        "self.scale = nn.Parameter(torch.ones(1)); self.adam = torch.optim.Adam([self.scale], 0.1); "
        "self.decay = torch.optim.lr_scheduler.StepLR(self.adam, 2)",
        f"self.scale.sum().backward(); self.adam.step(); self.decay.step()\n        {SLOWER}self.scale.item()",
        "pass",
    ),
    "shared_with_on_log": (
        "self.stats = {'n': 1}",
        f"self.stats['n'] += 1\n        {SLOWER}1 / self.stats['n']",
        "self.stats['row'], self.stats['lock'] = row, threading.Lock()",
    ),
    "new_group": (
        "self.extra = nn.Parameter(torch.ones(1))",
        "if step == 1: optimizers[0].add_param_group({'params': [self.extra], 'lr_scale': 1.0})\n"
        "        if step == 2: optimizers[0].state.clear()\n"
        f"        self.extra.grad = torch.ones(1)\n        {SLOWER}self.extra.item()",
        "pass",
    ),
    "by_id": (
        "self.counts = {}",
        "for p in self.model.parameters():\n"
        "            self.counts[id(p)] = self.counts.get(id(p), 0) + 1; p.grad /= self.counts[id(p)] ** p.ndim",
        "pass",
    ),
    "on_parameters": (
        "pass",
        "for p in self.model.parameters():\n"
        "            p._mean = getattr(p, '_mean', 0) * 0.5 + p.grad; p.grad += p._mean",
        "pass",
    ),
    "incomplete_state_dict": (
        "self.kept, self.forgotten = [], 1",
        f"self.kept.append(step); self.forgotten += 1\n        {SLOWER}len(self.kept) / self.forgotten",
        "pass\n    def state_dict(self): return {'kept': list(self.kept)}\n"
        "    def load_state_dict(self, state): self.kept.extend(state['kept'])",
    ),
    "state_dict_of_an_iterator": (
        "self.count = itertools.count(1)",
        f"self.n = next(self.count)\n        {SLOWER}1 / self.n",
        "pass\n    def state_dict(self): return self.n\n"
        "    def load_state_dict(self, n): self.count = itertools.count(n + 1)",
    ),
}
REFUSED = {
    "hook": ("pass", "if step == 1: self.model.norm.register_forward_hook(lambda *a: 2 * a[2])", "pass"),
    "patch": ("pass", "if step == 1: self.model.norm.forward = lambda x: x", "pass"),
}
OWN_ROWS = (
    "self.seen = 0.0; model.embed_tokens.register_forward_hook(self.note)",
    f"{SLOWER}0.5 + self.seen % 1",
    "pass\n    def note(self, module, ids, output): self.seen += ids[0].float().mean().item()",
)
BY_RANK = ("self.x = 1.0", f"self.x *= 1 + torch.distributed.get_rank()\n        {SLOWER}1 / self.x", "pass")
TIMER = ("pass", "self.began = time.perf_counter()", "pass")


def callback(folder, name, in_init, before_update, on_log):
    (path := folder / f"{name}.py").write_text(
        f"{HEAD}\n@kilnlm.callback('mine')\nclass Mine:\n"
        f"    def __init__(self, cfg, model):\n        self.model = model; {in_init}\n"
        f"    def before_update(self, step, optimizers):\n        {before_update}\n"
        f"    def on_log(self, row):\n        {on_log}\n"
    )
    return SHORT | {"plugins": path, "callbacks": "mine"}


@pytest.mark.parametrize("name", CASES)
def test_callbacks_as_people_write_them_resume_exactly(lab, kilnlm, name):
    settings = callback(lab.root, name, *CASES[name])
    lab.run("plain", **SHORT)
    lab.run("straight", **settings)
    for stop in (3, None):
        lab.run(stop_at_step=stop, **settings)
    lab.assert_identical("a", "straight")
    assert lab.column("valid/loss") != lab.column("valid/loss", "plain")
    scored = json.loads(kilnlm("eval", lab.out / "a", f"plugins={settings['plugins']}", "dtype=float32"))
    assert scored["valid/loss"] == pytest.approx(lab.summary()["valid/loss"], rel=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_code_that_is_added_during_training_is_refused_within_100_updates(lab, capsys, name):
    lab.run(code=2, **callback(lab.root, name, *REFUSED[name]) | {"steps_budget": 300, "eval_every_steps": None})
    assert "training changes model.norm." in capsys.readouterr().err and len(lab.metrics()) == 99


@pytest.mark.slow
def test_on_two_ranks_they_resume_too_and_state_that_follows_a_rank_is_refused(lab):
    runs = [("straight", None), ("a", 3), ("a", None)]
    layouts = [(name, "ddp") for name in CASES] + [("freezing", "fsdp"), ("on_parameters", "fsdp")]
    commands = [
        lab.arguments(f"{name}_{way}/{run}", **callback(lab.root, name, *CASES[name]), parallel=way, stop_at_step=stop)
        for name, way in layouts
        for run, stop in runs
    ]
    others = {"own_rows": OWN_ROWS, "by_rank": BY_RANK, "timer": TIMER}
    errors = on_two_ranks(lab, commands + [lab.arguments(k, **callback(lab.root, k, *v)) for k, v in others.items()])
    for name, way in layouts:
        lab.assert_identical(f"{name}_{way}/a", f"{name}_{way}/straight")
    assert "callbacks.mine.seen differently on each rank" in lab.summary("own_rows")["error"], errors
    assert "callbacks.mine.x differently on each rank" in lab.summary("by_rank")["error"]
    assert not lab.steps("own_rows") + lab.steps("by_rank") and lab.summary("timer")["status"] == "finished"


def test_a_second_run_in_one_process_finds_the_plugins_module_as_it_was(lab):
    settings = callback(lab.root, "counts", "pass", f"N[0] += 1\n        {SLOWER}1 / N[0]", "pass\nN = [0]")
    lab.run("first", **settings)
    train.main(lab.arguments("second", **settings))
    lab.assert_identical("first", "second")


def test_a_branch_keeps_its_own_settings_in_what_training_has_not_changed(lab):
    body = ("self.rate, self.n = cfg.rate, 0", "self.n += 1; return {'rate': self.rate, 'n': self.n}")
    settings = callback(lab.root, "rate", *body, "pass\nkilnlm.setting('rate', 0.5, 'a rate')")
    lab.run(stop_at_step=3, **settings)
    lab.run("b", resume=True, resume_exp_name="a", rate=0.25, **settings)
    assert (lab.column("train/rate", "b"), lab.column("train/n", "b")) == ([0.25] * 3, [4, 5, 6])


def test_a_number_that_a_callback_took_from_the_weights_of_init_from_outlasts_a_resume(lab):
    lab.run("source", **SHORT)
    settings = callback(lab.root, "norm", "self.norm = model.head_weight.norm().item()", "return {'x': self.norm}", "0")
    for stop in (2, None):
        lab.run(stop_at_step=stop, init_from=lab.out / "source", **settings)
    assert lab.column("train/x") == [lab.tensors("source")["model.lm_head.weight"].norm().item()] * 6


def test_an_error_in_the_middle_of_an_update_saves_no_state_that_has_moved_on(lab):
    body = "self.n += 1\n        if step == 3: raise kilnlm.RunError('enough')"
    lab.run(code=1, save_every_steps=2, **callback(lab.root, "fails", "self.n = 0", body, "pass"))
    assert lab.steps() == [2]


def test_a_checkpoint_cannot_name_code_that_is_not_a_plugins_own(lab):
    from kilnlm.saved_state import TrainingState

    model = torch.nn.Linear(1, 1)
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for made in (["instance", "subprocess.Popen"], ["instance", {"at": "subprocess.Popen"}], ["eval", "1"]):
        objects = {"model": {"entries": [["x", {"at": "new"}], ["__class__", 1]]}, "new": {"make": made}}
        text = torch.frombuffer(bytearray(json.dumps({"objects": objects}).encode()), dtype=torch.uint8)
        with contextlib.suppress(TypeError):
            TrainingState(model).load(weights | {"state": text}, "the file")
        assert type(model) is torch.nn.Linear and not hasattr(model, "x")
