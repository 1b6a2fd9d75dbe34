"""What differs between TensorFlow, JAX and PyTorch, and what Keras keeps private."""
