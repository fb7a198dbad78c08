"""Work on stored logs outside any session: pruning, copying, repair and projections."""
