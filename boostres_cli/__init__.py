"""The `boostres` command. Commands import the library, and so TensorFlow, only as they run."""
