"""What needs a runtime of its own, or an agent in the test's own process."""
