"""Early exit: a classifier that stops each row at the first block where its class is clear.

Start with `conversion.py`, which is the procedure. It finds the model's blocks (`blocks.py`), runs
the user's rows through them (`rows.py`), fits an exit to each block (`fitting.py`), and sets one
threshold on other rows (`calibration.py`). The result (`models.py`) runs as a cascade of stages
(`cascade.py`), and can measure itself (`report.py`).
"""

from keras_boostres.exits.conversion import early_exit

__all__ = ["early_exit"]
