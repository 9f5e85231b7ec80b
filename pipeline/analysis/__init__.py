"""Facts that follow from a graph, without running or changing it."""
