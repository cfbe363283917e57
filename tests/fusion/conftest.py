import pytest

from tests.fusion.support import fusing_at_any_cost


@pytest.fixture
def any_cost():
    with fusing_at_any_cost():
        yield
