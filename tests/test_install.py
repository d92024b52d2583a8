"""The package works outside the checkout, and inside its root, where the source folder hides it."""

import os
import shutil
import site
import subprocess
import sys

import pytest
from emulator import ROOT

SCRIPT = """
import sys, monokernel
from monokernel.backends.compiler import headers
print(monokernel._core.__file__)
print(sorted(headers("nvidia") | headers("amd")))
print(monokernel.generate(sys.argv[1], "hello", max_tokens=5, device="cpu").token_ids)
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree's own files, with nothing built."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        run("git", *identity, *command, cwd=tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url(clone, tmp_path, chat_folder, model):
    pip = [sys.executable, "-m", "pip", "-q"]
    tools = os.environ | {"PATH": f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}", "CXXFLAGS": "-DMK_QUICK_BUILD"}
    run(
        *pip,
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "-w",
        tmp_path,
        f"git+{clone.as_uri()}",
        env=tools,
    )
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    # -S leaves out the hooks of an editable install, and an empty PATH leaves out the compiler.
    bare = os.environ | {"PATH": "", "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    headers = [path for pattern in ("kernel/*.h", "platform/[!c]*/*.h") for path in (ROOT / "csrc").glob(pattern)]
    for directory in (tmp_path, clone):
        module, shipped, reply = run(
            sys.executable, "-S", "-c", SCRIPT, chat_folder, cwd=directory, env=bare
        ).splitlines()
        assert module.startswith(str(tmp_path / "site"))
        assert shipped == str(sorted(str(path.relative_to(ROOT / "csrc")) for path in headers))
        assert reply == str(model.generate("hello", max_tokens=5).token_ids)
