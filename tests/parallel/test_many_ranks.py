"""What crosses between 8 ranks, counted on a fake group in one process. No data passes, so values mean nothing."""

import pytest
import torch
import torch.distributed as dist
from helpers import random_ids, tiny
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from data import Batch
from engine import TorchEngine
from kilnlm.optim import muon
from models import construct_model
from torch_utils import World, best_dtype

IDS = torch.tensor(random_ids(32)).view(2, 16)


class Collectives(TorchDispatchMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and "wait" not in str(function):
            self.seen.append((str(function), next(iter(torch.utils._pytree.tree_leaves(arguments))).dtype))
        return function(*arguments, **options or {})


@pytest.fixture
def engine():
    def engine(rank=0, **changes):
        dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
        cfg = tiny(n_layers=12, d_model=24, qk_norm=True, **changes)  # The 160M preset's 84 matrices, in 3 shapes.
        return TorchEngine(construct_model(cfg, meta=True), cfg, World(torch.device("cpu"), torch.bfloat16, rank, 8))

    yield engine
    dist.destroy_process_group()


@pytest.mark.parametrize(("parallel", "collectives"), [("fsdp", 6), ("ddp", 3)])
@pytest.mark.parametrize(("rank", "matrices"), [(0, 11), (7, 9)])
def test_each_matrix_is_orthogonalized_by_one_rank(engine, monkeypatch, parallel, collectives, rank, matrices):
    monkeypatch.setattr("engine.DistributedDataParallel", lambda model, **_: model)
    built, done = engine(rank, optim="muon", parallel=parallel), []
    monkeypatch.setattr(
        muon, "orthogonalize", lambda stack: done.append(len(stack)) or stack.to(best_dtype(stack.device))
    )
    for param in built.params.values():
        param.grad = torch.ones_like(param)
    with Collectives() as crossing:
        next(one for one in built.optimizers if isinstance(one, muon.Muon)).step()
    assert (len(crossing.seen), sum(done)) == (collectives, matrices)


@pytest.mark.parametrize(("keep", "of_blocks", "of_the_rest"), [(False, 48, 2), (True, 12, 1)])
def test_blocks_are_gathered_in_bfloat16_and_on_request_once(engine, keep, of_blocks, of_the_rest):
    built = engine(parallel="fsdp", fsdp_keep_gathered=keep)
    with Collectives() as crossing:
        for last in (False, True):
            built.step(Batch(IDS, IDS), last)
    gathers = [dtype for name, dtype in crossing.seen if "allgather" in name]
    assert (gathers.count(torch.bfloat16), gathers.count(torch.float32)) == (of_blocks, of_the_rest)
    assert {dtype for name, dtype in crossing.seen if "reduce_scatter" in name} == {torch.float32}
