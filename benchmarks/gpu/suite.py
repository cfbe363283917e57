"""The tests that a GPU makes stricter: those marked `cuda`, and those of replay and of several devices' faults."""

import collections
from pathlib import Path

import pytest

from benchmarks.gpu.parts import Context, PartFailed

TESTS = Path(__file__).resolve().parents[2] / "tests"
STRICTER = {TESTS / "runtime" / "test_faults.py", TESTS / "replay" / "test_replay.py"}


class _Selection:
    """A pytest plugin that keeps those tests, or the first `most` of them, and counts how they end."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        self.endings: collections.Counter[str] = collections.Counter()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        def wanted(item: pytest.Function) -> bool:
            return bool(item.get_closest_marker("cuda")) or (item.path in STRICTER and "devices" in item.fixturenames)

        items[:] = [item for item in items if wanted(item)][: self.most]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.endings[report.outcome] += 1


def run(context: Context) -> str:
    # Collecting the whole suite would import packages that a GPU machine may lack.
    marked = {path for path in TESTS.rglob("test_*.py") if "mark.cuda" in path.read_text()}
    selection = _Selection(most=1 if context.dry_run else None)
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *map(str, sorted(marked | STRICTER))], plugins=[selection])
    summary = ", ".join(f"{count} {ending}" for ending, count in sorted(selection.endings.items()))
    if status != pytest.ExitCode.OK:
        raise PartFailed(summary or "no test ran")
    return summary
