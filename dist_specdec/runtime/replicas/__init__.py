"""A client's side of an engine on Ray, which is one or more replicas, each with its own driver.

No process stands between a client and the drivers, and none keeps a journal. Output depends only
on prompt, parameters and seed, so a client that knows what it has received can have any replica go
on from there.

    fleet      the `DriverApi` over all replicas
    dispatch   puts each request on a replica, and moves it when that one fails
    routing    chooses among replicas, by load and by shared prefix
    flight     what a request has received, and how it is resumed
    replica    keeps a link to one replica's driver, and to each of its successors
    summary    adds up the replicas' statuses
"""
