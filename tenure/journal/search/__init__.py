"""The search index: what sessions are found by, and how it is kept up with their logs."""
