"""Ranking files."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from keras_boostres._utils.typing import PathLike


def read_letor(
    path: PathLike, *, num_features: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read a LETOR or LibSVM ranking file, which may be `.gz` or `.bz2`.

    Queries come from `qid:` fields, or else from a file of query sizes beside it: `rank.train`
    has `rank.train.query`, and `rank.train.gz` has that or `rank.train.query.gz`.

    Args:
        path: Lines of `grade [qid:N] index:value ...`. Indices start at 1, unless a 0 occurs.
        num_features: Pad to this many columns, for a sparse file that never uses its last ones.

    Returns:
        Dense float32 features, grades, and each row's query.
    """
    path = Path(path)
    try:
        features, grades, queries = load_svmlight_file(
            path, n_features=num_features, dtype="float32", query_id=True
        )
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not plain `grade [qid:N] index:value ...` text: {error}"
        ) from error
    if not len(grades):
        raise ValueError(f"{path} has no rows.")
    if 0 < len(queries) < len(grades):
        raise ValueError(f"{path} has `qid:` on {len(queries)} of its {len(grades)} rows.")
    return features.toarray(), grades, queries if len(queries) else _queries_beside(path, grades)


def _queries_beside(path: Path, grades: np.ndarray) -> np.ndarray:
    candidates = [Path(f"{path}.query")]
    if path.suffix in (".gz", ".bz2"):
        candidates = [path.with_suffix(f".query{path.suffix}"), path.with_suffix(".query")]
    found = next((file for file in candidates if file.exists()), None)
    if found is None:
        raise ValueError(f"{path} has no `qid:` fields, and there is no {candidates[0].name}.")
    sizes = np.loadtxt(found, int, ndmin=1, encoding="utf-8-sig")
    if sizes.sum() != len(grades):
        raise ValueError(f"{found} counts {sizes.sum()} rows, and {path} has {len(grades)}.")
    return np.repeat(np.arange(len(sizes)), sizes)
