"""Reading the LETOR and LibSVM files in which ranking data is published."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from keras_boostres._checks import MAX_DENSE_CELLS, check_choice, check_integer
from keras_boostres._io import paths
from keras_boostres._io.files import local_copy, open_text
from keras_boostres._typing import PathLike

MAX_FEATURES = 100_000  # the rows are made dense, so one stray index could fill the memory


def read_letor(
    path: PathLike, *, num_features: int | None = None, zero_based: bool | str = "auto"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read a LETOR or LibSVM ranking file, which may be `.gz` or `.bz2`.

    Queries come from `qid:` fields, or else from a file of query sizes beside it: `rank.train`
    has `rank.train.query`, and `rank.train.gz` has that or `rank.train.query.gz`.

    Args:
        path: A file whose lines are `grade [qid:N] index:value ...`.
        num_features: Pad to this many columns, for a sparse file that never uses its last ones.
        zero_based: Whether indices start at 0. With "auto" they do if an index 0 occurs. A sparse
            file may lack it by chance, so together with `num_features`, "auto" accepts only a
            file that uses both the first and the last column.

    Returns:
        The dense float32 features, the grades, and each row's query.

    Example:
        ```py
        x, grades, qid = kb.data.read_letor("Fold1/train.txt")
        ranker = kb.BoostResRanker().fit(x, grades, qid=qid)
        ```

    Reference:
        Qin and Liu, "Introducing LETOR 4.0 Datasets" (2013), https://arxiv.org/abs/1306.2597.
    """
    check_choice("zero_based", zero_based, [True, False, "auto"])
    if num_features is not None:
        check_integer("num_features", num_features)
    try:
        features, grades, queries = load_svmlight_file(
            _content(path), dtype="float32", zero_based=zero_based is not False, query_id=True
        )
    except OverflowError as error:
        raise ValueError(f"{path} has an index past the limit of {MAX_FEATURES:,}.") from error
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not plain `grade [qid:N] index:value ...` text: {error}"
        ) from error
    if not len(grades):
        raise ValueError(f"{path} has no rows.")
    if 0 < len(queries) < len(grades):
        raise ValueError(f"{path} has `qid:` on {len(queries)} of its {len(grades)} rows.")
    dense = _dense(path, features, num_features, zero_based)
    return dense, grades, queries if len(queries) else _queries_beside(path, grades)


def _dense(
    path: PathLike, features: Any, num_features: int | None, zero_based: bool | str
) -> np.ndarray:
    """Return the columns of a sparse matrix, less an unused column 0 if `zero_based` is "auto"."""
    rows, stop = features.shape
    first = int(zero_based == "auto" and features.nnz > 0 and features.indices.min() > 0)
    width = stop - first if num_features is None else num_features
    if width > MAX_FEATURES or rows * width > MAX_DENSE_CELLS:
        raise ValueError(
            f"{path} has {rows:,} rows of {width:,} features. The limits are {MAX_FEATURES:,} "
            f"features and {MAX_DENSE_CELLS:,} cells."
        )
    if stop - first > width:
        raise ValueError(f"{path} has {stop - first} features, and num_features is {width}.")
    if zero_based == "auto" and stop - first < width:
        raise ValueError(
            f"{path} does not use all of the {width} features, so it cannot show whether their "
            "indices start at 0 or at 1. Pass the same `zero_based` for every file."
        )
    dense = features[:, first:]
    dense.resize(rows, width)
    return dense.toarray()


def _content(path: PathLike) -> io.BytesIO:
    """Return a file's content with LF line ends, the only ones that scikit-learn knows."""
    with local_copy(path) as file, open_text(file) as text:
        text.reconfigure(errors="replace")  # comments may be in any encoding
        return io.BytesIO(text.read().encode())


def _queries_beside(path: PathLike, grades: np.ndarray) -> np.ndarray:
    """Return each row's query, from the file of query sizes that lies beside `path`."""
    name = Path(path)
    names = [f"{name.name}.query"]
    if name.suffix in (".gz", ".bz2"):
        names = [f"{name.stem}.query{name.suffix}", f"{name.stem}.query"]
    candidates = (paths.join(paths.parent(path), name) for name in names)
    found = next(filter(paths.exists, candidates), None)
    if found is None:
        raise ValueError(f"{path} has no `qid:` fields, and there is no {names[0]}.")
    sizes = np.loadtxt(_content(found), int, ndmin=1)
    if sizes.sum() != len(grades):
        raise ValueError(f"{found} counts {sizes.sum()} rows, and {path} has {len(grades)}.")
    return np.repeat(np.arange(len(sizes)), sizes)
