"""The blend: its model, and how it is validated, weighted, calibrated and updated."""
