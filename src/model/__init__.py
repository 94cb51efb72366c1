"""Features, rankers, training, the selector and the shipped model."""
