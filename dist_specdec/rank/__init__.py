"""A rank: loads its shards and runs steps."""
