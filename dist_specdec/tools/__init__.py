"""What the diagnostic commands run. An engine that serves requests uses none of it."""
