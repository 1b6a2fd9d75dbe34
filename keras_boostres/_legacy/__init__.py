"""The classes that only the Keras files of earlier releases name."""
