"""Generation of the training set and the bundled model: `make model`."""
