import pytest

from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import load_options
from tests.builders import local
from tests.server.servers import in_process, scripted, tool_tokenizer
from tests.support import GEMMA, GEMMA_HEAD


@pytest.fixture(scope="session")
def plan_with():
    return lambda **options: plan_for(load_options(None, {"target": GEMMA, **options}))


@pytest.fixture
def plain(plan_with):
    """A scripted gemma4-tiny, which knows nothing of tools, with room for 20 choices."""
    with scripted(plan_with(max_batch=4, max_queue=16), max_body_size="64KiB") as client:
        yield client


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """A server around gemma4-tiny and its head in fp32, with tool tokens. It has the `engine`."""
    folder = tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    with (
        local(GEMMA, draft=GEMMA_HEAD, chain=3, dtype="float32", tokenizer_path=folder) as engine,
        in_process(engine._driver) as client,
    ):
        client.engine = engine
        yield client
