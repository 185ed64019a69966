"""The runtimes, which start an engine's processes and carry messages between them.

    client                             each replica's driver           each of its ranks
    Fleet, RemoteDriver <--- link ---> DriverServer
                                       Driver, LinkedRanks <-- link --> serve_rank

`messages` lists what crosses the links. The driver's loop is the same in every runtime: Ray uses
both links, torchrun only the ranks', and the local runtime neither.
"""
