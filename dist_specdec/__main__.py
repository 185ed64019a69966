"""`python -m dist_specdec`: the same as the `dist-specdec` command."""

from dist_specdec.cli.main import main

main()
