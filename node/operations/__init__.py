"""What operators ask of a master: typed requests, their results, and what serves them."""
