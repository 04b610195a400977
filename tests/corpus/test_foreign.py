"""The same tokens in other trainers' files give the same losses."""

import json
import os
import struct

import numpy as np
import pytest
from helpers import Lab, open_loaders, random_ids, tiny

IDS = random_ids(40 * 16 + 5)  # what Lab trains on
PARTS = np.split(IDS, [300])


def nanogpt(folder):
    IDS.astype("<u2").tofile(folder / "train.bin")
    (folder / "meta.pkl").write_bytes(b"not to be loaded")
    return {"trainset_path": folder / "train.bin", "token_dtype": "uint16"}


def llmc(folder, magic=20240520, version=1, dtype="<u2"):
    for number, part in zip((9, 10), PARTS, strict=True):
        header = np.array([magic, version, len(part)] + [0] * 253, "<i4")
        (folder / f"web_train_{number}.bin").write_bytes(header.tobytes() + part.astype(dtype).tobytes())
    (folder / "web_val_0.bin").write_bytes(b"")
    return {"trainset_path": folder / "web_train_*.bin"}


def llmc_wide(folder):
    return llmc(folder, 20240801, 7, "<u4")


def npy(folder):
    for number, part in enumerate(PARTS):
        np.save(folder / f"{number}.npy", part.astype(np.uint16))
    return {"trainset_path": folder}


def megatron(folder, code=8, dtype="<u2"):
    IDS.astype(dtype).tofile(folder / "web.bin")
    tables = struct.pack("<2i2q3q", 300, len(IDS) - 300, 0, 300 * np.dtype(dtype).itemsize, 0, 1, 2)
    (folder / "web.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3) + tables)
    return {"trainset_path": folder / "web"}


def megatron_wide(folder):
    return megatron(folder, 4, "<i4")


def datatrove(folder):
    tokenizer = pytest.importorskip("datatrove.pipeline.tokens.tokenizer")
    file = tokenizer.TokenizedFile(str(folder), "0.ds", tokenizer_name_or_path="/gone", save_final_metadata=True)
    for part in PARTS:
        file.write(part.tolist(), None)
    file.close()
    return {"trainset_path": folder}


def plainlm(folder, **columns):
    datasets = pytest.importorskip("datasets")
    rows = [IDS[start : start + 17].tolist() for start in range(0, 640, 16)]
    datasets.Dataset.from_dict({"input_ids": rows, **columns}).save_to_disk(folder, num_shards=3)
    return {"trainset_path": folder}


FORMATS = [nanogpt, llmc, llmc_wide, npy, megatron, megatron_wide, datatrove, plainlm]
SHARED = {"vocab_size": 64, "eval": False, "steps_budget": 12}


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("native"))
    lab.run(**SHARED)
    return lab.column("train/loss")


@pytest.fixture
def folder(lab):
    (lab.root / "foreign").mkdir()
    return lab.root / "foreign"


@pytest.mark.parametrize("write", FORMATS)
def test_the_same_losses(lab, folder, native, write):
    lab.run(**SHARED, **write(folder))
    assert lab.column("train/loss") == native


@pytest.mark.parametrize("write", FORMATS)
def test_a_file_cut_short_is_named(lab, folder, capsys, write):
    settings = write(folder)
    path = max((p for p in folder.iterdir() if p.suffix in (".bin", ".npy", ".ds", ".arrow")), key=os.path.getsize)
    os.truncate(path, path.stat().st_size - (101 if write is nanogpt else 100))
    lab.run(code=2, **SHARED, **settings)
    assert str(path) in capsys.readouterr().err


def test_a_width_is_never_guessed(lab, folder, capsys):
    IDS.astype("<u4").tofile(folder / "train.bin")
    lab.run(code=2, trainset_path=folder, **SHARED)
    assert "set token_dtype" in capsys.readouterr().err
    lab.run(code=2, trainset_path=folder, token_dtype="uint16", **SHARED)
    assert "wider than" in capsys.readouterr().err
    IDS[:640].astype("<u2").tofile(folder / "train.bin")
    lab.run(code=2, trainset_path=folder, token_dtype="uint32", **SHARED)
    assert "but vocab_size is 64" in capsys.readouterr().err


def test_held_out_files_are_not_swept_into_training(lab, folder, capsys):
    llmc(folder)
    lab.run(code=2, trainset_path=folder, **SHARED)
    assert "mixes web_val_0.bin" in capsys.readouterr().err


def test_a_pickled_array_is_not_loaded(lab, folder, capsys):
    np.save(folder / "0.npy", np.array([json.loads], object))
    lab.run(code=2, trainset_path=folder, **SHARED)
    assert "cannot read" in capsys.readouterr().err


def test_arrow_rows_keep_their_length_and_their_documents(lab, folder, capsys):
    plainlm(folder, docs_lengths=[[3, 14]] * 39 + [[16, 1]])
    lab.run(code=2, trainset_path=folder, seq_len=8, **SHARED)
    assert "set seq_len=16" in capsys.readouterr().err
    loader, _ = open_loaders(tiny(trainset_path=str(folder), intra_doc_masking=True, sampler="sequential"))
    assert loader.micro_batches(36)[0].positions.tolist() == [[0, 1, 2, *range(13)]] * 3 + [list(range(16))]


def write_table(folder, container, columns):
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table(columns)
    if container == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(table, folder / "rows.parquet")
    elif container in ("jsonl", "hub"):
        mixed = [1, "x"] if container == "jsonl" else [1, 1]
        lines = [json.dumps(row | {"meta": mixed[index % 2]}) for index, row in enumerate(table.to_pylist())]
        (folder / "train.jsonl").write_text(
            "\r\n\r\n".join(lines) if container == "jsonl" else "\n".join(lines), "utf-8"
        )
    else:
        options = arrow.ipc.IpcWriteOptions(compression="zstd" if container == "compressed" else None)
        write = arrow.ipc.new_stream if container == "stream" else arrow.ipc.new_file
        with write(folder / "rows.arrow", table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=7)
    return f"hf:{folder}" if container == "hub" else str(folder)


@pytest.mark.parametrize("container", ["stream", "indexed", "compressed", "parquet", "jsonl", "hub"])
@pytest.mark.parametrize("mask_type", [int, bool])
def test_ids_labels_and_masks_are_used_in_any_container(folder, container, mask_type):
    ids, labels = random_ids(20 * 17).reshape(20, 17), random_ids(20 * 17, seed=1).reshape(20, 17)
    mask = random_ids(20 * 17, seed=2).reshape(20, 17) > 20
    columns = {"text": ["other words"] * 20, "input_ids": ids.tolist(), "labels": labels.tolist()}
    columns |= {
        "loss_mask": mask.astype(mask_type).tolist(),
        "docs_lengths": [[n, 17 - n] for n in [*range(1, 11)] * 2],
    }
    settings = {"sampler": "sequential", "intra_doc_masking": True, "micro_batch_size": 20, "batch_size": 20}
    loader, _ = open_loaders(tiny(trainset_path=write_table(folder, container, columns), **settings))
    (batch,) = loader.micro_batches(0)
    assert np.array_equal(batch.inputs, ids[:, :-1])
    assert np.array_equal(batch.targets, np.where(mask, labels, -100)[:, 1:])
    assert batch.positions[:, -1].tolist() == [15 - n for n in range(1, 11)] * 2


def test_prepare_does_not_drop_labels_unasked(folder, kilnlm):
    write_table(folder, "parquet", {"text": ["words"], "input_ids": [[1, 2]], "labels": [[-100, 2]]})
    command = ["prepare", folder, "--out", folder / "out", "--tokenizer=bytes", "--valid_fraction=0"]
    assert "prepare would drop" in kilnlm(*command, code=2)
    assert "1 document" in kilnlm(*command, "--text_field=text")


def test_datatroves_shards_of_a_tokenizer_that_is_one_file(lab, folder):
    tokenizers, datatrove = (
        pytest.importorskip("tokenizers"),
        pytest.importorskip("datatrove.pipeline.tokens.tokenizer"),
    )
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(63)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(path := str(lab.root / "tokenizer.json"))
    file = datatrove.TokenizedFile(str(folder), "0.ds", tokenizer_name_or_path=path, save_final_metadata=True)
    file.write(IDS.tolist(), None)
    file.close()
    settings = {"trainset_path": folder, "eval": False, "vocab_size": None, "intra_doc_masking": True}
    lab.run(stop_at_step=2, **settings)
    assert (lab.summary()["data"]["vocab_size"], lab.summary()["data"]["tokenizer"]["eot_id"]) == (64, 63)
    lab.run(tokenizer=(lab.root / "tokenizer.json").rename(lab.root / "moved.json"), **settings)
