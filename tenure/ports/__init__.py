"""What the runtime needs from outside, as protocols. `tenure.adapters` implements them."""
