"""Values that few rows have, which a model or a report must not hold as they are.

What is rare is decided after encoding. A column first learns all its names in clear text, which an
`init_model` needs. Levels of one row then lose their codes, and at the end of `fit` rare names
become hashes.
"""

import numpy as np

FEW_ROWS = 10  # a value of so many rows or fewer is rare, and could single a person out


def is_common(values: np.ndarray) -> np.ndarray:
    """Return, for each entry of a vector, whether more than a few entries have its value."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] > FEW_ROWS


def blur_rare_values(numbers: np.ndarray) -> np.ndarray:
    """Replace each rare number of a vector with the mean of itself and ten or more neighbours.

    Common and missing values stay as they are.
    """
    order = np.argsort(numbers)[: np.count_nonzero(~np.isnan(numbers))]
    ordered, result = numbers[order], numbers.copy()
    runs = np.arange(len(order)) * (len(order) // (FEW_ROWS + 1)) // max(len(order), 1)
    means = np.bincount(runs, ordered) / np.bincount(runs)
    result[order] = np.where(is_common(ordered), ordered, means[runs])
    return result
