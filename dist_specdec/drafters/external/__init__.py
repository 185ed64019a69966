"""A user's own drafter class, named as `module:Class`."""
