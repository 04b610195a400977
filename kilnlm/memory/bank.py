"""A bank on disk: safetensors files of [documents, slots, width], and bank.json, which says which of them count."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kilnlm import files
from kilnlm.locks import Lock, without_locks
from kilnlm.messages import UserError
from kilnlm.shapes import list_of

FORMAT_VERSION = 1
INDEX = "bank.json"
SHAPE = {"checkpoint": str, "parts": list_of({"sha256": str, "documents": list[str]})}


def add_documents(folder: Path, maker: str, texts: list[str], encode: Callable[[list[str]], Tensor]) -> tuple[int, int]:
    """Returns how many were new, and how many there are now. `maker` identifies the checkpoint."""
    if folder.exists() and not (folder / INDEX).exists() and without_locks(os.listdir(folder)) - {f".{INDEX}.partial"}:
        raise UserError(f"{folder} is not a bank, and is not empty: choose another --bank")
    folder.mkdir(parents=True, exist_ok=True)
    with Lock(folder):
        if not (folder / INDEX).exists():
            files.write_json(folder / INDEX, {"format_version": FORMAT_VERSION, "checkpoint": maker, "parts": []})
        index = _read_index(folder, maker)
        known = document_keys(folder, maker)
        new = {key: text for text in texts if (key := document_key(text)) not in known}
        if new:
            path = _part(folder, len(index["parts"]))
            with files.naming(path):
                path.write_bytes(safetensors.torch.save({"slots": encode(list(new.values())).cpu().contiguous()}))
            files.sync(path)
            index["parts"].append({"sha256": files.sha256(path), "documents": list(new)})
            files.write_json(folder / INDEX, index)  # Only now does the part count.
    return len(new), len(known) + len(new)


def read_bank(folder: Path, maker: str) -> Tensor:
    parts = []
    for number, part in enumerate(_read_index(folder, maker)["parts"]):
        if not (path := _part(folder, number)).exists() or files.sha256(path) != part["sha256"]:
            raise UserError(f"{path} is missing or damaged: build the bank again")
        parts.append(safetensors.torch.load_file(path)["slots"])
    if not parts:
        raise UserError(f"{folder} holds no documents: `kilnlm memory add` adds them")
    return torch.cat(parts)


def document_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def document_keys(folder: Path, maker: str) -> set[str]:
    return {key for part in _read_index(folder, maker)["parts"] for key in part["documents"]}


def _part(folder: Path, number: int) -> Path:
    return folder / f"part_{number:06d}.safetensors"


def _read_index(folder: Path, maker: str) -> dict[str, Any]:
    try:
        index = files.read_json(folder / INDEX, FORMAT_VERSION, SHAPE)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a bank that `kilnlm memory add` made ({error})") from None
    if index.get("checkpoint") != maker:
        raise UserError(f"{folder} was made by another checkpoint, whose slots mean nothing to this one")
    return index
