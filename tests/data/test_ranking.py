import gzip

import numpy as np
import pytest

import keras_boostres as kb


def test_qid_fields_and_query_files_read_alike(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"2 qid:0 1:.5 3:1 #doc\r\n\r\n0 qid:0 2:2\r\n1 qid:1 1:3\r\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"2 1:.5 3:1\n0 2:2\n1 1:3\n"))
    (tmp_path / "b.query.gz").write_bytes(gzip.compress(b"2\n1\n"))
    for name in ("a.txt", "b.gz"):
        x, y, qid = kb.data.read_letor(tmp_path / name, num_features=4, zero_based=False)
        assert x.tolist() == [[0.5, 0, 1, 0], [0, 2, 0, 0], [3, 0, 0, 0]]
        assert (y.tolist(), qid.tolist()) == ([2, 0, 1], [0, 0, 1])


@pytest.mark.parametrize(
    ("text", "sizes", "message"),
    [
        ("", None, "no rows"),
        ("1 1:2\n", None, r"no `qid:` fields, and there is no a\.query"),
        ("1 1:2\n", "2", "counts 2 rows"),
        ("1 qid:1 1:2\n1 1:2\n", None, "on 1 of its 2 rows"),
        ("grade,x\n1,2\n", None, "is not plain"),
        ("1 qid:1 2000000000:2\n", None, "limits are 100,000 features"),
        ("1 qid:1 3000000000:2\n", None, "limit of 100,000"),
    ],
)
def test_bad_files_name_their_cause(text, sizes, message, tmp_path):
    (tmp_path / "a").write_text(text)
    if sizes:
        (tmp_path / "a.query").write_text(sizes)
    with pytest.raises(ValueError, match=message):
        kb.data.read_letor(tmp_path / "a")


def test_scattered_queries_stay_whole_and_long_ones_come_alone():
    qid = np.random.permutation(np.repeat(range(6), [1, 3, 3, 20, 1000, 1000]))
    batches = kb.data.query_batches(qid[:, None], np.ones(len(qid)), qid, shuffle=True)
    lists = {}
    for x, y, _ in batches.as_numpy_iterator():
        assert len(y) * y.shape[1] ** 2 <= 2**20
        for features, grades in zip(x[..., 0], y, strict=True):
            (query,) = set(features[grades >= 0])
            lists[query] = (grades >= 0).sum()
    assert lists == dict(enumerate([1, 3, 3, 20, 1000, 1000]))
    with pytest.raises(ValueError, match="limit is 4,096"):
        kb.data.query_batches(np.ones((5000, 1)), np.ones(5000), np.ones(5000))


@pytest.mark.parametrize(("queries", "batches"), [(20, 20), (90, 30), (1600, 100)])
def test_few_queries_get_small_batches(queries, batches):
    qid = np.repeat(range(queries), 2)
    assert len(kb.data.query_batches(qid[:, None], qid % 2, qid)) == batches


def test_bare_cr_line_ends_and_indices_from_zero(tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbf1 qid:1 1:5 #caf\xe9\r0 qid:1 2:7 #b\r")
    assert kb.data.read_letor(tmp_path / "a")[0].tolist() == [[5, 0], [0, 7]]
    assert kb.data.read_letor(tmp_path / "a", zero_based=True)[0].tolist() == [[0, 5, 0], [0, 0, 7]]


def test_a_file_that_cannot_show_its_first_index_is_refused(tmp_path):
    (tmp_path / "a").write_text("1 qid:1 1:5 2:7\n")
    assert kb.data.read_letor(tmp_path / "a", num_features=2)[0].tolist() == [[5, 7]]
    with pytest.raises(ValueError, match="same `zero_based`"):
        kb.data.read_letor(tmp_path / "a", num_features=3)
    with pytest.raises(ValueError, match="has 3 features"):
        kb.data.read_letor(tmp_path / "a", num_features=2, zero_based=True)
