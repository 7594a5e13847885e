import itertools
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.checks")

import engine  # noqa: E402
from tests.checks import Audit  # noqa: E402
from tests.samples import LEVELS, level_rows  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, as would its children, and the tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["ctree", "vptree"], scope="session")
def tree(request):
    return request.param


@pytest.fixture
def build(tmp_path):
    """`engine.build` at a new path each time."""
    numbers = itertools.count()
    return lambda rows, **options: engine.build(tmp_path / f"{next(numbers)}.idx", rows, **options)


@pytest.fixture(params=LEVELS, scope="session")
def level(request):
    return request.param


@pytest.fixture(scope="session")
def audits(tmp_path_factory):
    """A function of (level, tree) that builds each such index once. Tests must not change it."""
    built = {}

    def audit_of(level, tree):
        if (level, tree) not in built:
            rows, options = level_rows(level)
            path = tmp_path_factory.mktemp("levels") / "rows.idx"
            built[level, tree] = engine.build(path, rows, tree=tree, **options), rows
        return Audit(*built[level, tree])

    return audit_of


@pytest.fixture
def audit(audits, level, tree):
    """Runs a test on both trees, at every level of the cascade."""
    return audits(level, tree)
