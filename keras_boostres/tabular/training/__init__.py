"""How `fit` plans, trains and weighs the members of a blend."""
