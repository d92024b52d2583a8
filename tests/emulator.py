"""A back end that runs the product's GPU source in the emulator of tests/kernel."""

import ctypes
import hashlib
import itertools
import os
import subprocess
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from monokernel import _core
from monokernel.backends.base import Kernel
from monokernel.backends.cpu import CpuBackend
from monokernel.backends.gpu_source import Card, kernel_source

ROOT = Path(__file__).parent.parent
EMULATOR = ROOT / "tests/kernel/emulator"
BUILD = ROOT / "build/emulator"
FLAGS = ["-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{EMULATOR}", f"-I{ROOT / 'csrc'}"]
FLAGS += os.environ.get("CXXFLAGS", "").split()
KB, MB = 2**10, 2**20
CARDS = {
    card.architecture: card
    for card in [
        Card("A100", "sm_80", 108, 163 * KB, l2_bytes=40 * MB, bulk_copies=False, bytes_per_cycle=13),
        Card("RTX 3090", "sm_86", 82, 99 * KB, l2_bytes=6 * MB, bulk_copies=False, bytes_per_cycle=7),
        Card("RTX 4060", "sm_89", 24, 99 * KB, l2_bytes=24 * MB, bulk_copies=False, bytes_per_cycle=5),
        Card("H100", "sm_90", 132, 227 * KB, l2_bytes=50 * MB, bulk_copies=True, bytes_per_cycle=13),
        Card("B200", "sm_100", 148, 227 * KB, l2_bytes=126 * MB, bulk_copies=True, bytes_per_cycle=26),
        Card("RTX 5090", "sm_120", 170, 99 * KB, l2_bytes=96 * MB, bulk_copies=True, bytes_per_cycle=5),
        Card("MI300X", "gfx942", 304, 64 * KB, chiplets=8),
        Card("MI355X", "gfx950", 256, 160 * KB, chiplets=8),
    ]
}
SEEDS = itertools.count()


@cache
def compiled(source, *flags):
    files = sorted(
        path for folder in (ROOT / "csrc", EMULATOR) for path in folder.rglob("*") if path.suffix in (".h", ".cpp")
    )
    key = hashlib.sha256(repr((source, flags, FLAGS, [path.read_bytes() for path in files])).encode()).hexdigest()
    output = BUILD / key[:24]
    if not output.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = output.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), *FLAGS, *flags, "-o", draft, "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(output)
    return output


class EmulatedRun:
    def __init__(self, function, argument):
        self.complaint = ctypes.create_string_buffer(256)
        arguments = (bytes(argument), ctypes.c_uint64(next(SEEDS)), self.complaint)
        self.thread = threading.Thread(target=function, args=arguments)
        self.thread.start()

    def finished(self):
        alive = self.thread.is_alive()
        assert not self.complaint.value
        return not alive

    def join(self):
        self.thread.join()
        self.finished()


class EmulatedKernel(Kernel):
    def __init__(self, source):
        machine = compiled('#include "machine.cpp"\n', "-c", "-O2", "-fvisibility=hidden")
        quickly = ("-Og", "-DMK_QUICK_BUILD", "-fvisibility-inlines-hidden", "-w")
        self.library = ctypes.CDLL(compiled(source + '#include "library.h"\n', "-shared", *quickly, str(machine)))

    def launch(self, *launches):
        return EmulatedRun(self.library.emulate, b"".join(map(bytes, launches)))

    def chore(self, chore, rank=0):
        EmulatedRun(self.library.emulate_chore, chore).join()


class EmulatedBackend(CpuBackend):
    streams_ahead = True
    wakes_host = False
    timeout = 120.0
    longest_by_rows = 64

    def __init__(self, workers=3, architecture="sm_90", **fields):
        self.workers, self.card = workers, replace(CARDS[architecture], multiprocessors=workers, **fields)
        self._threads = workers
        self.layout = getattr(_core.Layout, self.card.vendor.upper())
        self.prefill_dtype = torch.bfloat16

    def with_ranks(self, ranks, devices):
        split = super().with_ranks(ranks, devices)
        split.card = replace(self.card, multiprocessors=split.workers * ranks, local_ranks=ranks)
        return split

    def describe(self):
        return "the emulator"

    def attention_splits(self, kv_heads):
        return max(self.card.attention_splits(kv_heads), 3)  # so that a few workers test the merge too

    def prepare(self, shapes, plans, profiles=False):
        return EmulatedKernel(kernel_source(shapes, plans, self.card, profiles))
