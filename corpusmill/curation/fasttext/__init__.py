"""fastText's classifiers, without its library: `model` reads and writes the files, and `scoring` applies them."""
