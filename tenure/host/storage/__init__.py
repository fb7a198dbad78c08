"""Opens a home's stores, and runs maintenance on them."""
