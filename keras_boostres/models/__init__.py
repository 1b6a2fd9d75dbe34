"""Models with a training procedure of their own."""
