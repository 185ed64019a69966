"""One interface for all arithmetic, with a torch backend and a tuned CPU backend."""
