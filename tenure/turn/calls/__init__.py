"""The durable calls that a turn makes: steps, effects, timers and waits."""
