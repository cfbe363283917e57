"""Compile the C++ backend, once for each version of its source and of torch."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"


class Unavailable(RuntimeError):
    """This machine cannot build the simulated devices. The message says why."""


def find_compiler():
    """The compiler's command line: $CXX, which may carry arguments, or else the first usual name on the PATH."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise Unavailable(f"the simulated devices need a C++ compiler, and CXX={chosen[0]} was not found")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Unavailable("the simulated devices need a C++ compiler: install g++ or clang++, or set CXX")


def built_library(device_count):
    """The path of the shared library, which is compiled first unless the cache has it."""
    command = [
        *find_compiler(),
        *("-std=c++20", "-O1", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-DSIM_DEVICE_COUNT={device_count}",
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphmod"
    library = cache / f"simdev-{_fingerprint(command)}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so a concurrent process finds either a whole library or none.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / library.name
            _compile(command, draft)
            draft.replace(library)
    return library


def _fingerprint(command):
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    inputs = (sources, command, str(torch.__version__), torch.version.git_version, platform.machine())
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _compile(command, output):
    # No rpath: the library binds to the torch already loaded, so virtual environments can share one build.
    root = Path(torch.__file__).parent
    command = [*command, "-isystem", f"{root}/include", f"{SOURCES}/backend.cpp", "-o", str(output)]
    command += [f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the simulated devices failed to compile.\n{shlex.join(command)}\n{result.stderr}")
