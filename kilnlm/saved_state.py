"""What a checkpoint holds, as one flat dict of full tensors that is the same for any number of ranks.

`model.<name>` is a weight or a buffer, and `optim.<parameter>.<slot>` a tensor of an optimizer's state. For a run
without plugins that is usually all. Anything else that training has changed is found by comparing with the walk of
state.py from before the first update. It is saved as JSON in `state`, with its tensors in `state.<path>`, and a resumed
run applies those changes to its own new objects. What hasn't changed thus follows the code and the settings, so a
branch can have its own betas.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kilnlm import migrate
from kilnlm.messages import UserError, notice
from kilnlm.optim.building import evaluation_weights
from kilnlm.packing import MODELS_OWN, Changes, Json, Reader, Tensors, tensor_checksum
from kilnlm.state import (
    ABSENT,
    PLAIN,
    Node,
    Unsavable,
    assign,
    can_assign,
    contents_of,
    differences,
    is_array,
    path_of,
    plugin_roots,
    same,
    walk,
)
from torch_utils import World, all_gather, full_tensor, is_sharded, raised_on_all_ranks, shard_like

TRAIN_WEIGHT = "train_weight"  # `model.` holds the weights to evaluate; this slot, where they differ, those in training


class RanksDiffer(UserError):
    """Rank 0's state would not do for all ranks."""


def own_tensors(model: nn.Module) -> Tensors:
    """The state dict, with a tied weight once, under its first name."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise UserError(f"{name} is a {type(tensor).__name__}, and a layer's state must be tensors: use a buffer")
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def has_plugin_state(tensors: Tensors) -> bool:
    """Whether loading them changes a plugin's module."""
    return any(path.startswith("plugins") for path in _content(tensors)["objects"])


def _content(tensors: Tensors) -> Json:
    return json.loads(tensors["state"].numpy().tobytes()) if "state" in tensors else {"objects": {}}


class TrainingState:
    """Create it before the model is trained or loaded. Under FSDP2, every rank must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any] = (),
        world: World | None = None,
        from_other_weights: bool = False,
    ) -> None:
        """`from_other_weights` means that a resumed run won't have the first weights of this one, as with init_from."""
        self.model, self.optimizers, self.from_other_weights = model, list(optimizers), from_other_weights
        self.world = world or World(next(model.parameters()).device)
        self.params = dict(model.named_parameters())
        self.callbacks: dict[str, Any] = {}
        self.owners = {f"optimizers.{getattr(one, 'kilnlm_name', 0)}": one for one in optimizers}
        self._plugins = plugin_roots()
        self._imported_late: tuple[str, ...] = ()
        self._left_out: tuple[str, ...] = ()
        self._parameter_ids = set(map(id, self.params.values()))
        self.first = walk({"model": model} | self._plugins, self._read)
        self._add(self.owners)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._groups = [list(group.get("names", ())) for group in groups]  # A branch may divide them differently.
        self._set_by_engine = {(id(model), "step"), *((id(group), "lr") for group in groups)}

    def add_callbacks(self, callbacks: dict[str, Any]) -> None:
        """Call it right after they are built. A resumed run repeats that, so the hooks that they add are no change."""
        self.callbacks = {f"callbacks.{name}": callback for name, callback in callbacks.items()}
        self.owners |= self.callbacks
        added = {}
        for node in self.first.values():
            for index, (key, item) in enumerate(contents_of(node.value).items()):
                if not same(node.contents.get(key, ABSENT), item):
                    added[path_of(f"callbacks.{node.path}", key, index)] = item
                    if not isinstance(item, (*PLAIN, Tensor, np.ndarray, dict, list, tuple)):
                        node.contents[key] = item
        self._add(self.callbacks | added)

    def _add(self, roots: dict[str, Any]) -> None:
        """What these may have computed from other weights counts as changed: their tensors, and a callback's floats."""
        settings = list(vars(getattr(self.model, "cfg", self)).values())
        for key, node in walk(roots, self._read, known=self.first).items():
            if self.from_other_weights and node.path.startswith("callbacks"):
                floats = [name for name, item in node.contents.items() if type(item) is float and item not in settings]
                node.contents.update(dict.fromkeys(floats if can_assign(node.value, "any") else (), ABSENT))
            self.first[key] = node._replace(data=ABSENT) if self.from_other_weights and is_array(node.value) else node

    @contextlib.contextmanager
    def only_watching(self) -> Iterator[None]:
        """What this block changes in callbacks and plugins is not training's, unless training changes it too."""
        nodes = [node for node in self.first.values() if node.path.startswith(("callbacks", "plugins"))]
        contents = [contents_of(node.value) for node in nodes]
        yield
        for node, before in zip(nodes, contents, strict=True):
            for key, item in differences(None, before, contents_of(node.value)):
                if same(before.get(key, ABSENT), node.contents.get(key, ABSENT)):
                    assign(node.contents, key, item)

    def _read(self, values: Any) -> Any:
        return None if id(values) in self._parameter_ids else tensor_checksum(values)

    def _changes(self, with_optimizer: bool = True) -> Changes:
        late = {path: module for path, module in plugin_roots().items() if path not in self._plugins}
        self._plugins, self._imported_late = self._plugins | late, (*self._imported_late, *late)
        self.first |= walk(late, self._read, known=self.first)

        changes = Changes(self.first, self._keys(), self.world)
        for node in self.first.values():
            if with_optimizer or node.path.startswith(MODELS_OWN):
                entries = differences(node.value, node.contents, contents_of(node.value))
                entries = [(k, item) for k, item in entries if (id(node.value), k) not in self._set_by_engine]
                has_new_values = node.data is not None and (
                    is_sharded(node.value) or node.data != tensor_checksum(node.value)
                )
                if entries or has_new_values:
                    changes.add(node, entries, has_new_values)
                    if node.path.startswith(self._imported_late):
                        changes.problems[node.path] = "its module was imported during training: import that at the top"
        changes.add_tensors()
        return changes

    def _keys(self) -> dict[int, str]:
        """The tensors that have names of their own in a checkpoint."""
        return {id(tensor): key for key, tensor in self._moments().items()} | {
            id(tensor): f"model.{name}" for name, tensor in own_tensors(self.model).items()
        }

    def _moments(self) -> Tensors:
        slots = ((name, *slot) for name, own in self._slots().items() for slot in own.items())
        return {
            f"optim.{name}.{slot}": value
            for name, slot, value in slots
            if isinstance(value, Tensor) and isinstance(slot, str) and slot != TRAIN_WEIGHT
        }

    def _slots(self) -> dict[str, Any]:
        """Each parameter's entry in its optimizer's state."""
        states = [getattr(optimizer, "state", {}) for optimizer in self.optimizers]
        found = ((name, state.get(param)) for state in states for name, param in self.params.items())
        return {name: slots for name, slots in found if isinstance(slots, dict)}

    # Checking

    def check(self) -> None:
        """Refuse state that can't be saved, or that differs between the ranks. Every rank must call it."""
        changes = self._changes()
        if self.world.size > 1:
            self._check_ranks_agree(changes)
        problems = all_gather(self._first_problem(changes), self.world)
        if any(problems):
            raise raised_on_all_ranks(next(filter(None, problems)))

    def can_change_in(self, callbacks: bool) -> bool:
        """Whether training has changed anything that a forward pass can reach or, with `callbacks`, one of those."""
        in_reach = walk({"model": self.model} | self._plugins | (self.callbacks if callbacks else {}))
        changed = self._changes().paths
        return any(key in in_reach and not path.startswith("optimizers") for key, path in changed.items())

    def _with_own_state_dict(self, changes: Changes) -> dict[str, Any]:
        """The callbacks that have a state_dict(), and the optimizers that can't be saved without theirs."""
        return {
            path: owner
            for path, owner in self.owners.items()
            if getattr(type(owner), "state_dict", Optimizer.state_dict) is not Optimizer.state_dict
            and (path in self.callbacks or any(problem.startswith(f"{path}.") for problem in changes.problems))
        }

    def _first_problem(self, changes: Changes) -> Unsavable | None:
        own = self._with_own_state_dict(changes)
        excused = tuple(f"{path}." for path in own)
        problems = {path: why for path, why in changes.problems.items() if not f"{path}.".startswith(excused)}
        problems |= self._state_dicts(own, changes).problems
        return next((Unsavable.at(path, why) for path, why in problems.items()), None)

    def _state_dicts(self, owners: dict[str, Any], others: Changes) -> Changes:
        """They share no objects with `others`, since load_state_dict may expect copies."""
        parameters = {id(param): self.first[id(param)] for param in self.params.values()}
        changes = Changes(parameters, others.keys, self.world)
        for path, owner in owners.items():
            changes.add(Node(path, {}, {}, None), [("state_dict()", owner.state_dict())])
        changes.add_tensors()
        return changes

    def _check_ranks_agree(self, changes: Changes) -> None:
        """Numbers that only a callback can reach, such as times, may differ as long as the weights don't."""
        weights = {f"model.{name}": tensor_checksum(tensor) for name, tensor in own_tensors(self.model).items()}
        own = self._with_own_state_dict(changes)
        ranks = all_gather(changes.digests() | self._state_dicts(own, changes).digests() | weights, self.world)
        every = dict.fromkeys(path for rank in ranks for path in rank)
        differing = [path for path in every if any(rank.get(path) != ranks[0].get(path) for rank in ranks)]
        # A callback's own state_dict() is trusted to combine what differs, so its attributes are then left out.
        self._left_out = tuple(f"{owner}." for owner in own if any(path.startswith(f"{owner}.") for path in differing))
        if not differing:
            return
        in_reach = walk({"model": self.model})
        unseen = [path for path, owner in self.callbacks.items() if id(owner) not in in_reach]
        seen = tuple(f"{node.path}." for key, node in self.first.items() if key in in_reach)
        harmless = [
            path
            for path in differing
            for owner in unseen
            if path.startswith(f"{owner}.") and not path.startswith(seen) and "state_dict()" not in path
            if owner in own or not any(isinstance(rank.get(path), tuple) for rank in ranks)
        ]
        if len(harmless) < len(differing):
            # If the weights differ, that is the effect. The cause is some other state.
            causes = [path for path in differing if path not in weights and path not in harmless]
            cause = (causes or harmless or differing)[0]
            raise raised_on_all_ranks(
                RanksDiffer(
                    f"training changes {cause} differently on each rank, so the result would depend on their "
                    "number. Update it from values summed over the ranks (torch.distributed.all_reduce), "
                    "or use one process. A number that is only watched belongs in context.log."
                )
            )

    # Saving and loading

    def tensors(self, with_optimizer: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields one tensor at a time, so that a sharded model is never gathered at once. Copy each before the next."""
        with evaluation_weights(self.optimizers) as train_weights:
            yield from ((f"model.{name}", full_tensor(t.detach())) for name, t in own_tensors(self.model).items())
        changes = self._changes(with_optimizer)
        tensors, records = changes.tensors, changes.records
        moments = self._ordinary_moments(changes)
        left_out = moments | {p for p in records if "make" not in records[p] and f"{p}.".startswith(self._left_out)}
        content: Json = {"objects": {path: records[path] for path in records if path not in left_out}}
        if with_optimizer:
            if problem := self._first_problem(changes):
                raise problem
            own = self._with_own_state_dict(changes)
            state_dicts = self._state_dicts(own, changes)
            missed = [*changes.problems, *self._left_out]
            content |= {
                "state_dicts": state_dicts.records,
                "incomplete": [owner for owner in own if any(f"{path}.".startswith(f"{owner}.") for path in missed)],
                "has_moments": not moments,
                "groups": self._groups,
            }
            names: dict[Tensor, str] = {param: name for name, param in self.params.items()}
            tensors |= state_dicts.tensors | {f"optim.{names[p]}.{TRAIN_WEIGHT}": w for p, w in train_weights.items()}
        if content["objects"] or content.get("state_dicts"):
            tensors["state"] = torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)
        yield from ((key, full_tensor(tensor)) for key, tensor in tensors.items() if not key.startswith("model."))

    def _ordinary_moments(self, changes: Changes) -> set[str]:
        """The paths of the optimizers' state, if the keys `optim.<parameter>.<slot>` tell all that there is to it."""
        states = [state for optimizer in self.optimizers if (state := getattr(optimizer, "state", None))]
        slots, moments = list(self._slots().values()), list(self._moments().values())
        paths = {changes.paths.get(id(value), "") for value in (*states, *slots, *moments)}
        recipes = [
            changes.records.get(changes.paths.get(id(value), ""), {}).get("make") for value in (*slots, *moments)
        ]
        others = json.dumps([record for path, record in changes.records.items() if path not in paths])
        is_ordinary = (
            sum(map(len, states)) == len(slots)
            and len(paths) == len(states) + len(slots) + sum(map(len, slots))
            and recipes == [["dict"]] * len(slots) + [["Tensor", None]] * len(moments)
            and not any(json.dumps(path) in others for path in paths)
        )
        return paths if is_ordinary else set()

    def load(self, tensors: Tensors, origin: str) -> None:
        """`origin` names the tensors' source in messages."""
        content = _content(tensors)
        reader = functools.partial(Reader, tensors=tensors, first=self.first, params=self.params, world=self.world)
        if not content.get("has_moments"):
            self._load_moments(tensors)
        has_groups = any(path.startswith("optimizers") and ".param_groups." in path for path in content["objects"])
        if self.optimizers and has_groups and content["groups"] != self._groups:
            raise UserError(f"{origin} has an optimizer's state for other groups of parameters than this run has")
        state_dicts = reader(content.get("state_dicts", {}))
        for path in filter(state_dicts.records.__contains__, self.owners):
            self.owners[path].load_state_dict(state_dicts.unpack(state_dicts.records[path]["entries"][0][1]))
            if path not in content["incomplete"]:
                self._use_first_containers(self.owners[path])

        changes = reader(content["objects"])
        roots = ("model.", *(f"{path}." for path in self._plugins | self.owners))
        for path, record in changes.records.items():
            if "make" not in record and f"{path}.".startswith(roots):
                try:
                    changes.apply(record, changes.find(path))
                except LookupError as missing:
                    notice(f"warning: the state of {path} in {origin} is left out, since there is no {missing} here")
        migrate.load_state(tensors, self)
        self._load_weights(tensors, origin)
        self._place_step_counters()

    def _use_first_containers(self, callback: Any) -> None:
        """load_state_dict may have replaced lists and tensors that other objects share. The changes will fill these."""
        now = contents_of(callback)
        for name, first in self.first[id(callback)].contents.items():
            if isinstance(first, Tensor | np.ndarray | list | dict) and type(now.get(name)) is type(first):
                assign(callback, name, first)

    def _load_moments(self, tensors: Tensors) -> None:
        by_parameter: dict[Any, Tensors] = collections.defaultdict(dict)
        for key, tensor in under(tensors, "optim.").items():
            name, _, slot = key.rpartition(".")
            by_parameter[self.params.get(name)] |= {slot: tensor} if slot != TRAIN_WEIGHT else {}
        for optimizer in self.optimizers:
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                for slot, tensor in by_parameter[param].items():
                    # A copy, because `tensors` may be mapped to a file that is later pruned.
                    optimizer.state[param][slot] = shard_like(tensor, param).to(param.device, copy=True)

    @torch.no_grad()
    def _load_weights(self, tensors: Tensors, origin: str) -> None:
        saved, own = under(tensors, "model."), own_tensors(self.model)
        for name in sorted(saved | own):
            if name not in saved or name not in own or saved[name].shape != own[name].shape:
                raise UserError(f"{origin} was saved from another model: {name} doesn't match")
        for name, tensor in own.items():
            # Without an optimizer, a schedule-free run gives its averaged weights and not those in training.
            values = tensors.get(f"optim.{name}.{TRAIN_WEIGHT}", saved[name]) if self.optimizers else saved[name]
            tensor.copy_(shard_like(values, tensor))

    def _place_step_counters(self) -> None:
        """torch's optimizers count on the host, except with fused kernels. A resume may change that setting."""
        for optimizer in (one for one in self.optimizers if type(one).__module__.startswith("torch.")):
            on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
            for slots in optimizer.state.values():
                if isinstance(slots.get("step"), Tensor):
                    slots["step"] = slots["step"].to(self.world.device if on_device else "cpu")
