"""A bank on disk: safetensors files of shape [documents, slots, width], and bank.json, which lists them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.files import Lease
from kilnlm.messages import UserError

FORMAT_VERSION = 1
INDEX = "bank.json"


class StoredPart(TypedDict):
    sha256: str
    documents: list[str]


class StoredIndex(TypedDict):
    checkpoint: str
    parts: list[StoredPart]


def add_documents(
    folder: Path, checkpoint_id: str, texts: list[str], encode: Callable[[list[str]], Tensor]
) -> tuple[int, int]:
    """Encode and add the texts that the bank lacks. Return how many were added, and how many it now holds."""
    if folder.exists() and not (folder / INDEX).exists() and files.contents_of(folder) - {f".{INDEX}.partial"}:
        raise UserError(f"{folder} is not a bank, and is not empty: choose another --bank")
    with Lease(folder) as lease:
        if not (folder / INDEX).exists():
            files.write_json(
                folder / INDEX, {"format_version": FORMAT_VERSION, "checkpoint": checkpoint_id, "parts": []}
            )
        index = _read_index(folder, checkpoint_id)
        known = document_keys(folder, checkpoint_id)
        new = {document_key(text): text for text in texts if document_key(text) not in known}
        if new:
            path = _part_path(folder, len(index["parts"]))
            slots = encode(list(new.values())).cpu().contiguous()
            lease.require()
            files.write_bytes(path, safetensors.torch.save({"slots": slots}))
            index["parts"].append({"sha256": files.sha256(path), "documents": list(new)})
            files.write_json(folder / INDEX, index)  # A part counts only once the index lists it.
    return len(new), len(known) + len(new)


def read_bank(folder: Path, checkpoint_id: str) -> Tensor:
    parts = []
    for number, part in enumerate(_read_index(folder, checkpoint_id)["parts"]):
        path = _part_path(folder, number)
        if not path.exists() or files.sha256(path) != part["sha256"]:
            raise UserError(f"{path} is missing or damaged: build the bank again")
        parts.append(safetensors.torch.load_file(path)["slots"])
    if not parts:
        raise UserError(f"{folder} holds no documents: `kilnlm memory add` adds them")
    return torch.cat(parts)


def document_key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def document_keys(folder: Path, checkpoint_id: str) -> set[str]:
    return {key for part in _read_index(folder, checkpoint_id)["parts"] for key in part["documents"]}


def _part_path(folder: Path, number: int) -> Path:
    return folder / f"part_{number:06d}.safetensors"


def _read_index(folder: Path, checkpoint_id: str) -> dict[str, Any]:
    try:
        index = files.read_json(folder / INDEX, FORMAT_VERSION, StoredIndex)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a bank that `kilnlm memory add` made ({error})") from None
    if index.get("checkpoint") != checkpoint_id:
        raise UserError(f"{folder} was made by another checkpoint, whose slots mean nothing to this one")
    return index
