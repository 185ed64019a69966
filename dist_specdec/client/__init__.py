"""The handle that users hold. It loads torch only for a runtime that computes in its process."""
