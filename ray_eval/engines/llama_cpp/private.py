"""Calls the functions of ggml that the bindings leave out. This runs in the child."""

import ctypes

import llama_cpp
from llama_cpp._ggml import libggml

_TYPE_COUNT = max(llama_cpp.GGML_TYPE_COUNT, 44)  # the bindings' count is behind their library's

libggml.ggml_commit.restype = ctypes.c_char_p
libggml.ggml_type_name.restype = ctypes.c_char_p
libggml.ggml_backend_reg_get.restype = ctypes.c_void_p
libggml.ggml_backend_reg_name.restype = ctypes.c_char_p
libggml.ggml_backend_reg_name.argtypes = [ctypes.c_void_p]


def type_code(name: str) -> int | None:
    codes = (code for code in range(_TYPE_COUNT) if libggml.ggml_type_name(code) == name.encode())
    return next(codes, None)


def back_ends() -> list[str]:
    registered = map(libggml.ggml_backend_reg_get, range(libggml.ggml_backend_reg_count()))
    return [libggml.ggml_backend_reg_name(one).decode() for one in registered]


def commit() -> str:
    return str(libggml.ggml_commit().decode())
