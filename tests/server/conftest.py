import pytest

from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import load_options
from tests.server.servers import scripted
from tests.support import GEMMA


@pytest.fixture(scope="session")
def plan_with():
    return lambda **options: plan_for(load_options(None, {"target": GEMMA, **options}))


@pytest.fixture
def plain(plan_with):
    """A scripted gemma4-tiny, which knows nothing of tools, with room for 20 choices."""
    with scripted(plan_with(max_batch=4, max_queue=16), max_body_size="64KiB") as client:
        yield client
