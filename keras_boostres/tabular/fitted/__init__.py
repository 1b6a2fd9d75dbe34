"""A fitted table, and what is done with one: predicting, updating, explaining and saving."""
