"""A solver chooses the mode of each layer."""
