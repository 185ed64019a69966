"""What an engine is asked to be, as plain data: options, requests, shapes and the plan."""
