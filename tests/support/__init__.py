"""What the tests share: model builders, sample data and the peers' files."""
