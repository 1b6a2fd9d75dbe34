"""What the target says of categories and words, as a few more features."""
