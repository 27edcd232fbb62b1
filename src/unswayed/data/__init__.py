"""Read data sets, describe them, and split them."""
