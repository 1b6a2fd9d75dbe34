"""How `fit` splits a table's rows, and plans, trains and weighs the members of a blend."""
