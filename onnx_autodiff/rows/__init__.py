"""Not computing the rows that cannot reach the loss. A *row* is what a value holds for one position of one example."""
