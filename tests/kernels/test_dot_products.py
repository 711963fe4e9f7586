"""No emulator has VNNI, so its hand-written instructions are compared with the compiler's own for the same sums."""

import platform
import re
import subprocess

import pytest

from lowprec.kernels.cpu import build

PROBE = """
#include "integers.h"
extern "C" {
U our_bytes(U sum, U a, U b) { add_byte_dots(sum, a, b); return sum; }
U our_pairs(U sum, U a, U b) { add_pair_dots(sum, a, b); return sum; }
VECTOR its_bytes(VECTOR sum, VECTOR a, VECTOR b) { return INTRINSIC(dpbusd)(sum, a, b); }
VECTOR its_pairs(VECTOR sum, VECTOR a, VECTOR b) { return INTRINSIC(dpwssd)(sum, a, b); }
}
"""
FLAGS = {
    "avx512": ["-mavx512vnni", "-DVECTOR=__m512i", "-DINTRINSIC(name)=_mm512_##name##_epi32"],
    "avx2": ["-mavxvnni", "-DVECTOR=__m256i", "-DINTRINSIC(name)=_mm256_##name##_avx_epi32"],
}


@pytest.mark.slow
@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux")
@pytest.mark.parametrize("isa", FLAGS)
def test_vnni_instructions_have_the_compilers_encoding_and_operands(isa):
    options = ["-std=c++17", "-O2", f"-I{build.SOURCES}", *build.ISA_FLAGS[isa], *FLAGS[isa], "-S", "-o-", "-xc++", "-"]
    assembly = subprocess.run(["c++", *options], input=PROBE, text=True, capture_output=True, check=True).stdout
    found = [line.split() for line in re.findall(r"^.*vpdp.*$", assembly, re.MULTILINE)]
    assert len(found) == 4 and found[:2] == found[2:]
