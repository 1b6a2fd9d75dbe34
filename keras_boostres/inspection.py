"""Reports, plots and diagnostics, of a Keras model or of a fitted estimator and raw rows.

Like the package's own `__init__`, this only gathers public names from both the library and
`tabular`, so neither of those imports it.
"""

from keras_boostres.diagnostics.plots import (
    plot_rates,
    plot_regret,
    plot_stages,
)
from keras_boostres.diagnostics.theory import (
    learned_rates,
    margin_bound_terms,
    module_edges,
    module_norms,
    regret_bound_terms,
    regret_curve,
)
from keras_boostres.stages import count_stages
from keras_boostres.tabular.inspection.plots import plot_importances, plot_tree
from keras_boostres.tabular.inspection.report import write_report

__all__ = [
    "count_stages",
    "learned_rates",
    "margin_bound_terms",
    "module_edges",
    "module_norms",
    "plot_importances",
    "plot_rates",
    "plot_regret",
    "plot_stages",
    "plot_tree",
    "regret_bound_terms",
    "regret_curve",
    "write_report",
]
