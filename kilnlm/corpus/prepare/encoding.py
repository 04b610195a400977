"""Send the inputs through a pool of workers, keeping their order and using bounded memory."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from kilnlm.corpus.prepare.documents import Block, Encoded, Piece, Records
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.readers import BLOCK_CHARS, read_blocks
from kilnlm.messages import RunError


@dataclass(frozen=True)
class Cursor:
    """How far reading has come: every input before `input`, and the first `blocks` blocks of that one."""

    input: int = 0
    blocks: int = 0
    n_bytes: int = 0  # of all inputs, for the progress bar


def encode_inputs(
    inputs: list[Input], field: str, start: Cursor, encode: Callable[[list[Block]], Encoded], workers: int
) -> Generator[tuple[Encoded, Cursor], None, None]:
    """Yield each encoded batch with the cursor after it. The output is the same for any number of workers."""
    pool = ProcessPoolExecutor(workers, initializer=_start_worker)
    queue: deque[tuple[Future[Encoded], Cursor]] = deque()
    try:
        for blocks, cursor in _batches(inputs, field, start):
            queue.append((pool.submit(encode, blocks), cursor))
            if len(queue) > 2 * workers:
                future, done = queue.popleft()
                yield future.result(), done
        yield from ((future.result(), done) for future, done in queue)
    except BrokenProcessPool:
        raise RunError("a worker was killed, perhaps for lack of memory: run this again with fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(inputs: list[Input], field: str, start: Cursor) -> Iterator[tuple[list[Block], Cursor]]:
    """Group the blocks from `start` onwards, so that many small files make one task for a worker."""
    batch: list[Block] = []
    size, before = 0, sum(source.size for source in inputs[: start.input])
    for index, source in enumerate(inputs[start.input :], start.input):
        for count, (block, n_bytes) in enumerate(read_blocks(source, field), 1):
            if index == start.input and count <= start.blocks:
                continue
            batch.append(block)
            size += 100 + _size(block)
            if size >= BLOCK_CHARS // 2:
                yield batch, Cursor(index, count, before + n_bytes)
                batch, size = [], 0
        before += source.size
    yield batch, Cursor(len(inputs), 0, before)


def _size(block: Block) -> int:
    """The approximate number of characters in a block."""
    if isinstance(block, Records):
        return sum(len(value) if isinstance(value, str | bytes) else 100 for value in block.values)
    return len(block.text) if isinstance(block, Piece) else 0


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The pool already fills the cores.
    end_with_parent()


def end_with_parent() -> None:
    """A process that outlived a killed job would hold the folder's lease, and a worker would wait for ever."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
