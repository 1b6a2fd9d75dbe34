"""Reading, copying, rewriting and checking a functional model."""
