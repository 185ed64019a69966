"""The rendezvous: a key-value store through which the ranks of one engine find each other."""

import socket
import sys
from datetime import timedelta

import torch.distributed as dist

STORE_PATIENCE = timedelta(minutes=5)

# A file's path on one host, which opens no port and asks no name server; else (host, port).
StoreAddress = str | tuple[str, int]


def host_store(host: str) -> tuple[dist.Store, tuple[str, int]]:
    """Serve a store on one interface. The port is held from its choice to its use."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=STORE_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def open_store(address: StoreAddress) -> dist.Store:
    """Connect to the store at this address."""
    if isinstance(address, str):
        return dist.FileStore(address, -1)
    return dist.TCPStore(*address, is_master=False, timeout=STORE_PATIENCE)


def main() -> None:
    """Serve a store for torchrun's agents to meet at. Prints its port; ends with standard input."""
    _store, (_, port) = host_store("0.0.0.0")
    print(port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
