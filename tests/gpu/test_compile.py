"""Every CUDA read_source compiles with NVRTC, which needs no GPU."""

from importlib.resources import files

import pytest

from fieldfit_kernels.cuda.launch import read_source

SOURCE_NAMES = [
    f.name[:-3] for f in files("fieldfit_kernels.cuda").iterdir() if f.name.endswith(".cu")
]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("source_name", sorted(SOURCE_NAMES))
def test_source_compiles_without_a_warning(source_name, architecture):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    code = read_source(source_name)
    assert code.isascii()  # CuPy writes it to a source_name in the locale's encoding
    program = nvrtc.createProgram(code, f"{source_name}.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", "-ftz=true", f"-arch={architecture}"])
    finally:
        assert not nvrtc.getProgramLog(program).strip("\0")
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    nvrtc.destroyProgram(program)
