"""A fitted table, and what is done with one: predicting, updating and explaining."""
