"""Early exit: a classifier that stops each row at the first block where its class is clear.

Start with `conversion.py`, which is the procedure. In its order:

- Places: `preparation.py` copies the model, lays it flat (`flat_graph.py`), and finds its blocks
  (`blocks.py`) and the padding that it ignores (`padding.py`).
- Rows: `rows.py` reads them, and `sampling.py` parts them into fitting and calibration rows.
- Choices: `planning.py` fits an exit to each block (`fitting.py`), keeps those that save time, and
  sets one threshold (`calibration.py`). The outcome is a `record.py`.
- The result: `model.py` saves that record with a `probe.py`, and can measure itself (`report.py`).
- Running: `layouts.py` cuts the model into stages. `cascade.py` runs them in one graph, and
  `scheduler.py` from Python. `litert.py` runs them in int8, by the recipe in `quantisation.py`,
  and `litert_file.py` exports them.
"""

from keras_boostres.exits.conversion import early_exit

__all__ = ["early_exit"]
