"""Quick checks for what Ray itself would wait minutes to report."""

import os
import socket
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import urlopen

import ray

from dist_specdec.config.options import Options
from dist_specdec.drafters.registry import draft_ranks
from dist_specdec.errors import ConfigError
from dist_specdec.runtime.ray import private

_ANSWER_S = 5
_CLIENT_PORT = 10001  # of a ray:// address that names none
# A Ray head speaks gRPC, so it answers HTTP/2's greeting with a frame whose type is SETTINGS.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_TYPE_BYTE, _SETTINGS = 3, b"\x04"


def cluster_address(given: str | None) -> str | None:
    """The cluster to join, or None to embed one. `local` is Ray's own word for that."""
    address = given or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def check_options(options: Options) -> None:
    """Refuse an engine for which there is no cluster, or no GPUs on an embedded one."""
    private.check()
    if ray.is_initialized():
        return
    if address := cluster_address(options.address):
        check_cluster(address)
    elif options.device != "cpu":
        _check_local_gpus(options)


def check_cluster(address: str) -> None:
    """Refuse an address at which no Ray head answers, or a host that is no node of it."""
    try:
        dialled = private.auto_address() if address == "auto" else address
        url = urlsplit(dialled if "://" in dialled else f"//{dialled}")
        if url.scheme == "ray":  # Ray Client, which works from any host
            _greet(url.hostname, url.port or _CLIENT_PORT)
            return
        if url.scheme or not url.port:
            raise ValueError(f"give the head's HOST:PORT, such as node1:6379, not {dialled}")
        _greet(url.hostname, url.port)
        if not private.has_local_node():
            raise ValueError("this host is not one of its nodes; run this on one, or as a Ray job")
    except (OSError, ValueError) as error:
        raise cannot_join(address, error) from None


def check_job_server(address: str) -> None:
    """Raise `ConnectionError` if nothing answers at this address of `ray job submit`'s."""
    if "://" not in address:  # Ray then joins the cluster, to ask it for the server's URL
        check_cluster(address)
        return
    try:
        urlopen(address, timeout=_ANSWER_S).close()
    except (OSError, ValueError, HTTPException) as error:
        # Ray meets any other failure at once, and explains it.
        if isinstance(getattr(error, "reason", error), TimeoutError):
            raise ConnectionError(f"it was silent for {_ANSWER_S} s") from None


def cannot_join(address: str, reason: Exception) -> ConfigError:
    return ConfigError(f"cannot join the Ray cluster at {address}: {reason}")


def _greet(host: str | None, port: int) -> None:
    try:
        with socket.create_connection((host, port), _ANSWER_S) as link:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return  # only Ray has the certificates to go further
            link.sendall(_GREETING)
            frame = link.recv(_TYPE_BYTE + 1)
    except OSError as error:
        cause = error.strerror or f"silent for {_ANSWER_S} s"
        raise ConnectionError(f"nothing answers on port {port} of {host} ({cause})") from None
    if frame[_TYPE_BYTE:] != _SETTINGS:
        raise ConnectionError(f"port {port} is not a Ray head's, which is 6379 by default")


def _check_local_gpus(options: Options) -> None:
    gpus = private.local_gpus()
    ranks = options.tp + (draft_ranks(options) if options.draft_placement == "dedicated" else 0)
    ranks *= options.replicas
    if not gpus and options.device == "cuda":
        raise ConfigError(
            "device is cuda, but this host shows no GPU; use --device cpu, "
            "or --address for a Ray cluster that has some"
        )
    if 0 < gpus < ranks:
        raise ConfigError(
            f"{ranks} ranks need a GPU each, but this host shows {gpus}; "
            f"lower {'replicas or ' if options.replicas > 1 else ''}tp, or use --device cpu"
        )
