"""The driver: it decides what the ranks compute in each step, and holds no tensors.

Read `dist_specdec/protocol.py` first, for what a step is. Then, in this order:

    loop.py            the driver's thread: schedule a step, send it, take in its result
    scheduler.py       which sequences run in a step, and what becomes of their results
    sequence.py        one running request, and `commit`, which trims rejected drafts
    draft_cursor.py    the same for the drafter's KV cache
    generation.py      acceptance, stop rules and the output
    speculation/       how many drafts a sequence gets, and from where
    update.py          a change of weights, and the requests that wait for it
    block_table.py     a sequence's pages, from the pool and prefix cache of page_pool.py

And for what happens when a rank or a driver is lost:

    recovery.py        the outline
    restarts.py        how many restarts are left, which ledger.py keeps for the next driver
    identity.py        the proof that new ranks have the same weights and arithmetic
    blame.py           whether a request is the cause, from the trials that isolation.py schedules
"""
