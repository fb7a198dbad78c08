"""What an operator sees of a host: health, probes, metrics, tracing and the diagnostics bundle."""
