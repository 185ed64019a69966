"""The Ray runtime: a driver actor, and an actor per rank in a placement group."""
