"""Writes token ids in the trainers' layouts, as their own code does."""

import struct

import numpy as np


def bare(path, ids, dtype="<u2"):
    np.array(ids, dtype).tofile(path)
    return path


def llm_c(path, ids, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype], len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    return path


def megatron(path, documents, dtype="<u2", sentence=5, has_modes=False):
    """Each document is cut into sequences of `sentence` ids."""
    cut = [[ids[at : at + sentence] for at in range(0, len(ids), sentence)] for ids in documents]
    lengths = np.array([len(one) for sequences in cut for one in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, cut)], dtype="<i8")
    code = {"<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    body = lengths.tobytes() + offsets.tobytes() + firsts.tobytes()
    path.with_suffix(".idx").write_bytes(head + body + bytes(len(lengths) * has_modes))
    return bare(path, [token for ids in documents for token in ids], dtype)


def litgpt(path, ids, filler):
    """A packed file is filled up to its chunk's size."""
    ids = np.array([*ids, *[filler] * 5], "<u2")
    path.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes())
    return path


def items(path, contents, config=b""):
    """A chunk of litdata or, with its `config`, a shard of MDS."""
    offsets = np.cumsum([4 * (len(contents) + 2) + len(config), *map(len, contents)])
    table = np.array([len(contents), *offsets], "<u4")
    path.write_bytes(table.tobytes() + config + b"".join(contents))
    return path


def litdata(path, documents):
    return items(path, [np.array(ids, "<i4").tobytes() for ids in documents])


def numpy(path, ids, dtype="<u2"):
    np.save(path, np.array(ids, dtype))
    return path
