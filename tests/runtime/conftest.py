from types import SimpleNamespace

import pytest

from tests.builders import local
from tests.runtime.updates import answers, tuned
from tests.support import GEMMA


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Two fine-tunes, with the answers and the fingerprint of an engine started on each."""
    made = []
    for seed in (1, 2):
        folder = tuned(GEMMA, tmp_path_factory.mktemp("save"), seed)
        with local(folder) as engine:
            fingerprint = engine.status().fingerprint
            made.append(SimpleNamespace(folder=folder, answers=answers(engine), id=fingerprint))
    old, new = made
    assert old.id != new.id and all(a != b for a, b in zip(old.answers, new.answers, strict=True))
    return made
