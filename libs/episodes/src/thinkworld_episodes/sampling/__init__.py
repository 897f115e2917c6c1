"""Which windows training draws, in what order, and how their values are scaled."""
