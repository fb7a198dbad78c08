"""Data that is kept for years: pruning, archives, copies between stores, and projections."""
