"""Results that take a pass over the data. Each is computed once, by one process, and kept in the cache folder."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.messages import notice


def cached(key: Any, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` has filled for this key. If it was interrupted, it gets the folder as it left it."""
    folder = files.cache_folder() / "data" / files.json_sha256(key)[:32]
    if (folder / "result").exists():
        return folder / "result"
    try:
        lease = files.Lease(folder, wait=True)
    except OSError as error:
        lease = files.Lease(Path(_temporary_cache(error.strerror).name, folder.name), wait=True)
    work, result = lease.folder / "work", lease.folder / "result"
    with lease:
        if not result.exists():  # Otherwise another process has filled it while this one waited.
            work.mkdir(exist_ok=True)
            with files.naming(work):
                fill(work)
            for path in work.iterdir():
                files.sync(path)
            lease.require()
            files.rename(work, result)
    return result


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """The same for a small result, which comes back as JSON has it."""
    folder = cached(key, lambda work: (work / "value.json").write_text(json.dumps(compute())))
    return json.loads((folder / "value.json").read_text())


@functools.cache
def _temporary_cache(reason: str) -> tempfile.TemporaryDirectory[str]:
    notice(
        f"warning: cannot write to {files.cache_folder()} ({reason}), so each start reads all data: set KILNLM_CACHE"
    )
    return tempfile.TemporaryDirectory(prefix="kilnlm-")
