"""Training, predicting and scoring on tables in files, a chunk of rows at a time."""
