"""A back end that runs the product's NVIDIA source in the emulator of tests/kernel."""

import ctypes
import hashlib
import itertools
import os
import subprocess
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

from monokernel import _core
from monokernel.backends.cpu import CpuBackend
from monokernel.backends.nvidia_source import Card, kernel_source

ROOT = Path(__file__).parent.parent
EMULATOR = ROOT / "tests/kernel/emulator"
BUILD = ROOT / "build/emulator"
FLAGS = ["-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{EMULATOR}", f"-I{ROOT / 'csrc'}"]
H100 = Card("H100", "sm_90", multiprocessors=132, shared_bytes=227 * 1024, bytes_per_cycle=13)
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
    def __init__(self, library, launch):
        self.complaint = ctypes.create_string_buffer(256)
        arguments = (bytes(launch), ctypes.c_uint64(next(SEEDS)), self.complaint, len(self.complaint))
        self.thread = threading.Thread(target=library.emulate, args=arguments)
        self.thread.start()

    def finished(self):
        alive = self.thread.is_alive()
        assert not self.complaint.value
        return not alive

    def join(self):
        self.thread.join()
        self.finished()


class EmulatedBackend(CpuBackend):
    layout = _core.Layout.NVIDIA
    streams_ahead = True
    wakes_host = False
    timeout = 120.0

    def __init__(self, workers=3, card=H100):
        self.workers, self.card = workers, replace(card, multiprocessors=workers)

    def prepare(self, shape, plan):
        machine = compiled('#include "machine.cpp"\n', "-c", "-O2", "-fvisibility=hidden")
        source = kernel_source(shape, plan, self.card) + '#include "library.h"\n'
        library = ctypes.CDLL(compiled(source, "-shared", "-O1", "-w", str(machine)))
        return lambda launch: EmulatedRun(library, launch)
