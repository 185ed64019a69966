"""What a rank keeps for its sequences: KV pools, taps and tallies, and their layout in a round."""
