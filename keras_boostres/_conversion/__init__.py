"""What every conversion of a model needs: a whole copy, and the check that both agree."""
