"""Early exit: a classifier that stops each row at the first block where its class is clear.

`making.py` is the procedure, and reads from top to bottom. It lays the model out (`flat_graph.py`),
finds its blocks (`blocks.py`), runs the data through them (`survey.py`), fits an exit to each
(`fitting.py`), and sets one threshold on other rows (`guarantee.py`). The result (`models.py`) is
cut into stages (`cascade.py`), which `predict` runs compiled (`scheduler.py`).
"""

from keras_boostres.exits.conversion import early_exit

__all__ = ["early_exit"]
