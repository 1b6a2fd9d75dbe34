"""Importances, plots and the HTML report of a model on a table."""
