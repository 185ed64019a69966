"""The two ends of a link must run the same release, and say so before any pickle is read.

The peers here speak the handshake by hand, so these tests also pin its bytes.
"""

import json
import pickle
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge

import pytest

from dist_specdec import ConfigError, __version__
from dist_specdec.runtime.link import LOOPBACK, Endpoint
from dist_specdec.runtime.linked_ranks import LinkedRanks
from dist_specdec.runtime.messages import LINK_FORMAT
from dist_specdec.runtime.remote_driver import RemoteDriver
from tests.runtime.fleets import InProcess, ScriptedDriver, fleet_of

pytestmark = pytest.mark.timeout(60)

KEY = b"k" * 32
THIS_RELEASE = f"{__version__} (link format {LINK_FORMAT})"
UNPICKLED = []


def announcement(version=__version__, link_format=LINK_FORMAT):
    return json.dumps({"version": version, "link_format": link_format}).encode()


def note_unpickling():
    UNPICKLED.append(True)


class Telltale:
    def __reduce__(self):
        return note_unpickling, ()


# The first frame that each kind of peer sends after the key, and how an error must name that peer.
STRANGERS = {
    "another version": (announcement(version="9.1.0"), f"9.1.0 (link format {LINK_FORMAT})"),
    "another format": (announcement(link_format=99), f"{__version__} (link format 99)"),
    "no announcement": (pickle.dumps(Telltale()), "0.2.0 or earlier (link format 0)"),
}


@pytest.fixture(autouse=True)
def nothing_is_unpickled():
    UNPICKLED.clear()
    yield
    assert not UNPICKLED


def read_to_the_end(connection):
    frames = []
    with pytest.raises(EOFError):
        while True:
            frames.append(connection.recv_bytes())
    return frames


@pytest.fixture
def listening_peer():
    """Makes a peer that sends one frame. Gives its endpoint, and a future of what it is sent."""

    def serve(frame):
        with Connection(server.accept()[0].detach()) as connection:
            deliver_challenge(connection, KEY)
            answer_challenge(connection, KEY)
            connection.send_bytes(frame)
            return read_to_the_end(connection)

    with socket.create_server((LOOPBACK, 0)) as server, ThreadPoolExecutor(1) as pool:
        endpoint = Endpoint(LOOPBACK, server.getsockname()[1], KEY)
        yield lambda frame: (endpoint, pool.submit(serve, frame))


@pytest.mark.parametrize("stranger", STRANGERS)
def test_attaching_to_another_release_names_both_and_the_remedy(listening_peer, stranger):
    frame, release = STRANGERS[stranger]
    endpoint, _ = listening_peer(frame)
    with pytest.raises(ConfigError) as caught:
        RemoteDriver(endpoint)
    assert str(caught.value) == (
        f"cannot attach to the engine: it runs dist-specdec {release}, not {THIS_RELEASE}; "
        "use the same release, or stop the engine and start it again"
    )


def test_an_engine_that_announces_no_release_is_sent_nothing(listening_peer):
    endpoint, sent = listening_peer(pickle.dumps(None))  # the heartbeat of 0.2.0
    with pytest.raises(ConfigError):
        RemoteDriver(endpoint)
    assert sent.result() == []


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_rank_of_another_release_is_an_error_and_not_a_lost_rank(listening_peer, stranger):
    frame, release = STRANGERS[stranger]
    endpoint, _ = listening_peer(frame)

    class Ranks(LinkedRanks):
        def spawn(self, progress):
            return [endpoint]

    both = re.escape(f"{release}, not {THIS_RELEASE}")
    with pytest.raises(ConfigError, match=f"rank 0 on .*{both}; .*same release on every node"):
        Ranks(timeout=10).start(lambda share: None)


@pytest.mark.parametrize("stranger", STRANGERS)
def test_an_engine_drops_a_client_of_another_release_and_serves_the_next(stranger):
    process = InProcess(ScriptedDriver)
    server = process.server
    with Client((LOOPBACK, server.endpoint.port), authkey=server.endpoint.key) as connection:
        connection.send_bytes(STRANGERS[stranger][0])
        assert read_to_the_end(connection) == [announcement()]
    with fleet_of(process) as fleet:
        assert fleet.wait_until_ready(0)
