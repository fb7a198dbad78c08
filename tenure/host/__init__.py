"""Settings, start and stop: the one place that binds adapters to ports."""
