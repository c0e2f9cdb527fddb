"""Checks the kernels' real sm_90 machine code, for what the emulator cannot show."""

import itertools
import os
import re
import unittest

from tests.emulator.machine_code import (
    cuobjdump,
    kernels_of,
    matching,
    parse,
    wgmma_loops,
    writers_in_flight,
    writers_of_a,
)
from tests.support.program import BUILD, ROOT

SOURCES = sorted(path.stem for path in (ROOT / "kernels" / "cuda").glob("*.cu"))
HOPPER_SOURCES = [source for source in SOURCES if source.startswith("hopper_")]
# The kernels that stream weights or pages through the tensor cores, by source file.
HOT = {
    "linear_few_tokens": "linear_few_tokens",
    "grouped": "grouped",
    "experts_gemv": "gemv",
    "attention_decode": "decode",
    "attention_deterministic": "attend_in_order",
    "attention_fused": "rope_attention",
    "attention_prefill": "prefill",
    "gated_delta_chunked": "scan_chunks",
}


def object_of(source):
    target = "ls_cuda_hopper" if source in HOPPER_SOURCES else "ls_cuda"
    return BUILD / "kernels" / "cuda" / "CMakeFiles" / f"{target}.dir" / f"{source}.cu.o"


def kernels_in(source):
    return kernels_of(object_of(source), "sm_90a" if source in HOPPER_SOURCES else "sm_90")


def wgmma_kernels():
    kernels = [kernel for source in HOPPER_SOURCES for kernel in kernels_in(source).items()]
    return [(name, code) for name, code in kernels if matching(code, "HGMMA")]


def opcodes(code):
    return {instruction.opcode for instruction in code}


class Kernels(unittest.TestCase):
    def test_no_kernel_spills_or_breaks_dependent_launch(self):
        for source in SOURCES:
            for name, code in kernels_in(source).items():
                with self.subTest(name):
                    self.assertFalse(matching(code, r"(LDL|STL)\b"), "it spills")
                    # PREEXIT is launch_dependents(), and ACQBULK is wait_for_previous_kernel().
                    if matching(code, "PREEXIT"):
                        self.assertTrue(matching(code, "ACQBULK"), "it never waits for its inputs")
                        self.assertFalse(matching(code, r"LDG\..*CONSTANT"), "a load may move up")

    def test_hot_kernels_stream_128_bits_into_the_tensor_cores(self):
        # HMMA is mma, LDGSTS is cp.async, and PREEXIT is launch_dependents().
        for source, word in HOT.items():
            kernels = kernels_in(source)
            hot = [name for name in kernels if re.search(rf"\d{word}(_wide)?(I|\d)", name)]
            self.assertTrue(hot, list(kernels))
            for name in hot:
                with self.subTest(name):
                    code = kernels[name]
                    self.assertEqual(opcodes(matching(code, "HMMA")), {"HMMA.16816.F32.BF16"})
                    self.assertTrue(matching(code, r"LDGSTS.*BYPASS.*\.128"), "no 128-bit copies")
                    self.assertTrue(matching(code, "PREEXIT"), "it never starts its dependent")

    def test_no_wgmma_is_serialised(self):
        # HGMMA is wgmma, and gsb0 marks a group's last. Where ptxas cannot keep them in flight
        # together, it only prints a note, and waits for each as a group of its own.
        for name, code in wgmma_kernels():
            with self.subTest(name):
                ends_group = ["gsb0" in each.operands for each in matching(code, "HGMMA")]
                self.assertNotIn((True, True), itertools.pairwise([True, *ends_group]))

    def test_no_loop_overwrites_what_a_wgmma_takes_as_its_a(self):
        # ptxas 13.0.88 has been seen to use such registers for other values. The only right
        # writers are F2FP, which packs the probabilities, and what loads or scales weights.
        for name, code in wgmma_kernels():
            with self.subTest(name):
                loops = wgmma_loops(code)
                self.assertTrue(loops)
                for loop in loops:
                    writers = writers_of_a(loop)
                    if "hopper_gemmI" in name:
                        self.assertFalse(matching(writers, r"(?!LDSM|H(FMA|MUL)2\.BF16)"))
                        self.assertFalse(writers_in_flight(loop))
                    elif matching(loop, r"HGMMA\.64x32x"):  # MLA's queries stay for the whole loop
                        self.assertFalse(writers)
                    else:
                        self.assertFalse(matching(writers, "(?!F2FP)"))

    def test_products_keep_their_descriptors_in_uniform_registers(self):
        for name, code in kernels_in("hopper_gemm").items():
            for loop in wgmma_loops(code):
                with self.subTest(name):
                    self.assertFalse(matching(loop, "R2UR"))

    def test_mla_keeps_its_descriptors_in_uniform_registers(self):
        # R2UR copies into a uniform register. One branch that only some lanes take can make ptxas
        # do that before every wgmma, and no other count changes.
        for name, code in kernels_in("hopper_mla").items():
            for loop in wgmma_loops(code):
                with self.subTest(name):
                    self.assertLessEqual(len(matching(loop, "R2UR")), 2)

    def test_an_overwritten_a_would_be_found(self):
        listing = """
            /*0000*/ LDSM.16.M88.4 R8, [R3] ;
            /*0010*/ HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
            /*0020*/ @P1 BRA 0x40 ;
            /*0030*/ {} ;
            /*0040*/ @P0 BRA 0x10 ;
            /*0050*/ EXIT ;"""
        for instruction, overwrites in {
            "FMUL R11, R24, R2": True,
            "SHFL.BFLY PT, R8, R24, 0x1, 0x1f": True,
            "LDS.64 R7, [R3]": True,
            "FMUL R12, R8, R2": False,
            "STS [R3], R8": False,
        }.items():
            (loop,) = wgmma_loops(parse(listing.format(instruction)))
            self.assertEqual(bool(writers_of_a(loop)), overwrites, instruction)

    def test_a_write_before_the_wait_would_be_found(self):
        listing = """
            /*0000*/ HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
            /*0010*/ HGMMA.64x32x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0 ;
            /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
            /*0030*/ MOV {}, RZ ;"""
        for register, in_flight in {"R11": False, "R12": True, "R39": True, "R40": False}.items():
            found = writers_in_flight(parse(listing.format(register)))
            self.assertEqual(bool(found), in_flight, register)

    def test_setmaxnreg_starts_from_all_the_registers_of_the_sm(self):
        # The emulator checks the budget on this assumption. With fewer, an increase would hang.
        for source in HOPPER_SOURCES:
            elf = cuobjdump("-elf", object_of(source))
            for name, code in kernels_in(source).items():
                if matching(code, "USETMAXREG"):
                    with self.subTest(name):
                        registers = re.search(rf"{name}\S*\s+register count: (\d+)", elf)[1]
                        bounds = rf"(?ms)^\.nv\.info\.{name}$.*?MAX_THREADS.*?Value:\s+(\w+)"
                        threads = int(re.search(bounds, elf)[1], 16)
                        self.assertEqual(int(registers), 65536 // threads // 8 * 8)


OPCODES = {
    "wgmma": "HGMMA",
    "wgmma_fences": r"WARPGROUP\.ARRIVE",
    "wgmma_waits": r"WARPGROUP\.DEPBAR",
    "barrier_syncs": r"BAR\.SYNC",
    "barrier_arrivals": r"BAR\.ARV",
    "mbarrier_attempts": r"SYNCS\.PHASECHK",  # two for each wait
    "mbarrier_arrivals": r"SYNCS\.ARRIVE",
    "proxy_fences": r"FENCE\.VIEW\.ASYNC",
    "bulk_copies": "UBLKCP",
    "async_copies": "LDGSTS",
    "global_loads": r"LDG\b",
    "shared_loads": "LDS",
    "shared_stores": "STS",
}
# The main loops of the programs whose speed was measured on an H100, as nvcc 13.0 compiles them.
# What is not listed does not occur. A loop's rare paths count too.
ONE_GROUP = {"wgmma_fences": 1, "wgmma_waits": 1, "proxy_fences": 1}
PREFILL = {
    **ONE_GROUP,
    "barrier_syncs": 2,
    "barrier_arrivals": 1,
    "mbarrier_attempts": 2,
    "mbarrier_arrivals": 1,
}
PREFILL_128 = {"wgmma": 32, "async_copies": 8, **PREFILL}
PREFILL_64 = {"wgmma": 16, "async_copies": 4, **PREFILL}
MLA_SCORES = {
    "wgmma": 72,
    **ONE_GROUP,
    "barrier_syncs": 1,
    "barrier_arrivals": 1,
    "mbarrier_attempts": 2,
    "shared_stores": 33,
}
MLA_VALUES = {
    "wgmma": 4,
    **ONE_GROUP,
    "barrier_syncs": 2,
    "mbarrier_arrivals": 2,
    "bulk_copies": 1,
    "async_copies": 4,
    "global_loads": 1,
    "shared_loads": 1,
}
# The products' kernels, by part of their mangled name: the 16-column fragments in a step, the
# instructions on bf16 pairs that dequantise them, and then without and with a gate the shared loads
# and the length of the loop for 160 entries. INT4's zero points take 4 more such instructions.
PRODUCTS = {
    "bf16_slab": (4, 0, (8, 8), (87, 83)),
    "fp8_slabILb1E": (4, 64, (5, 10), (234, 264)),
    "int4_groupLi128E": (8, 192 + 4, (8, 12), (405, 424)),
}
# The measured loops waited without a bound, and their INT4 scales were simpler to unpack.
EXTRA_PRODUCT_INSTRUCTIONS = 30


def product_loop(fragments, shared_loads):
    return {
        "wgmma": 2 * fragments,
        "wgmma_fences": fragments,
        "wgmma_waits": fragments,
        "mbarrier_attempts": 2,
        "mbarrier_arrivals": 1,
        "proxy_fences": 1,
        "shared_loads": shared_loads,
    }


def counts_of(loop):
    counts = {word: len(matching(loop, pattern)) for word, pattern in OPCODES.items()}
    return {word: count for word, count in counts.items() if count}


class MeasuredLoops(unittest.TestCase):
    """Holds the wgmma kernels to the loops that were measured, on the shapes that were."""

    maxDiff = None

    def check_loops(self, source, name_pattern, expected):
        version = os.environ.get("LOCKSTEP_NVCC_VERSION", "")
        if not version.startswith("13.0."):
            self.skipTest(f"the counts are those of nvcc 13.0, not {version}")
        kernels = kernels_in(source)
        names = [name for name in kernels if re.search(name_pattern, name)]
        self.assertTrue(names, list(kernels))
        for name in names:
            with self.subTest(name):
                counts = [counts_of(loop) for loop in wgmma_loops(kernels[name])]
                self.assertEqual(sorted(counts, key=lambda loop: loop["wgmma"]), expected)
        return [loop for name in names for loop in wgmma_loops(kernels[name])]

    def test_prefill_at_width_128(self):
        self.check_loops("hopper_prefill", "ILi128ELi128E", [PREFILL_128])

    def test_prefill_at_width_64(self):
        self.check_loops("hopper_prefill", "ILi64ELi64E", [PREFILL_64])

    def test_mla_on_a_bf16_cache(self):
        self.check_loops("hopper_mla", "hopper_mlaILb0E", [MLA_VALUES, MLA_SCORES])

    def test_products_at_every_tile_size(self):
        for (slab, measured), gated in itertools.product(PRODUCTS.items(), (0, 1)):
            fragments, dequantising, shared_loads, lengths = measured
            expected = 5 * [product_loop(fragments, shared_loads[gated])]
            for loop in self.check_loops("hopper_gemm", f"{slab}E?Lb{gated}EEv", expected):
                with self.subTest(slab=slab, gated=gated):
                    self.assertEqual(len(matching(loop, r"H(FMA|MUL)2\.BF16")), dequantising)
                    self.assertLessEqual(len(loop), lengths[gated] + EXTRA_PRODUCT_INSTRUCTIONS)
