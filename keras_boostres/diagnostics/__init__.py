"""Diagnostics and plots of the stages of a boosted model. `kb.inspection` has the public names."""
