"""Builds the C++ stage tests and runs them with ctest."""

import os
import subprocess
import sysconfig

import pytest
from emulator import ROOT


@pytest.mark.parametrize("labels", ["--label-exclude", pytest.param("--label-regex", marks=pytest.mark.slow)])
def test_ctest(labels):
    build = ROOT / "build/stages"
    environment = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    for command in (
        ["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, "-DMONOKERNEL_MODULE=OFF", "-DMONOKERNEL_TESTS=ON"],
        ["cmake", "--build", build],
        [
            "ctest",
            "--test-dir",
            build,
            labels,
            "slow",
            "--output-on-failure",
            "--no-tests=error",
            f"-j{len(os.sched_getaffinity(0))}",
        ],
    ):
        subprocess.run(command, env=environment, check=True)
