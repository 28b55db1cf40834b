"""The inner loops of a matmul, one for each kind of weight."""
