"""Language models: how they are driven, measured and rounded, a layer at a time."""
