"""`dist-specdec check`: whether a drafter is wired to its target as it was trained."""
