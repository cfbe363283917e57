"""Where tests get their devices, and the rules for leaving a test out."""

import gc
import os
from pathlib import Path

import pytest
import torch

from tests import simdev
from tests.sweeps import LONG

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
WHY_NO_SIM = pytest.StashKey[str]()


def pytest_configure(config):
    gc.set_threshold(20_000, 20, 20)  # By default, collecting takes a tenth of the suite's time.
    here = Path(__file__).parent
    paths = [str(here / "startup"), str(here.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    # This cannot wait for a fixture: autograd counts the devices once, at the first backward pass.
    if GPUS:
        config.stash[WHY_NO_SIM] = "the simulated devices would take torch.accelerator over from this machine's GPUs"
        return
    try:
        simdev.register()
    except simdev.Unavailable as reason:
        config.stash[WHY_NO_SIM] = str(reason)


def pytest_collection_modifyitems(config, items):
    # Deselected rather than skipped, so that a skip always means something is missing.
    absent = {marker for marker, runs in (("cuda", GPUS), ("long", LONG)) if not runs}
    left_out = {item: None for item in items if any(each.name in absent for each in item.iter_markers())}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    # pytest files an expected failure under skips too.
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure when CI is set. {path}:{line}: {reason}"
    return report


def _require_sim(config):
    if WHY_NO_SIM in config.stash:
        pytest.skip(config.stash[WHY_NO_SIM])


def _device_lists():
    if not GPUS:
        return {"sim": simdev.DEVICES}
    if len(GPUS) > 1:
        return {"cuda": GPUS}
    # One GPU twice runs real kernels side by side; a GPU and the CPU show a missing transfer.
    return {"cuda+cuda": ["cuda:0", "cuda:0"], "cuda+cpu": ["cuda:0", "cpu"]}


@pytest.fixture(params=list(_device_lists()))
def devices(request):
    """The device strings for a multi-device test: at least two, not always distinct."""
    if not GPUS:
        _require_sim(request.config)
    return list(_device_lists()[request.param])


@pytest.fixture
def workers(devices):
    """`workers(n)` gives n device strings, cycling through `devices`."""
    return lambda count: [devices[index % len(devices)] for index in range(count)]


@pytest.fixture
def sim(request):
    """The simdev module with its counters reset, for byte counts, capacities and broken links."""
    _require_sim(request.config)
    simdev.write_off()  # Whatever an earlier test has left would count against this one.
    return simdev


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    """Make float64 the default dtype for the test."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous)
