"""The plan is a pure function of the table's shape, and changes gradually with it."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from keras_boostres.tabular.config import AutoConfig
from keras_boostres.tabular.training.plan import TableShape, first_booster, make_plan

CONFIG = AutoConfig()
ROWS, ROUNDS = st.integers(20, 2_000_000), st.integers(1, 900)


def plan(shape, rounds=100, config=CONFIG, **options):
    return {member.name: member for member in make_plan(config, shape, rounds, **options)}


@given(ROWS, ROUNDS)
def test_a_few_more_rows_change_little(rows, rounds):
    small, large = (plan(TableShape(n, 1, "log_loss"), rounds) for n in (rows, rows * 21 // 20))
    assert small["extra_trees"].num_trees - large["extra_trees"].num_trees <= 4
    assert 1 <= large["resnet_dts"].steps / small["resnet_dts"].steps < 1.11


@given(ROWS, ROUNDS)
def test_networks_train_longer_the_longer_the_trees_went_on_gaining(rows, rounds):
    shape = TableShape(rows, 1, "squared_error")
    shorter, longer = (plan(shape, each)["resnet_dts"] for each in (rounds, 2 * rounds))
    assert shorter.steps <= longer.steps


@given(ROWS, ROUNDS, st.integers(1, 300), st.integers(1, 30))
def test_max_steps_caps_every_member(rows, rounds, max_steps, outputs):
    shape = TableShape(rows, outputs, "log_loss", has_many_levels=True, max_steps=max_steps)
    for member in [first_booster(CONFIG, shape), *plan(shape, rounds).values()]:
        lengths = [vars(member).get(name) for name in ("steps", "max_rounds", "num_trees")]
        assert 1 <= next(length for length in lengths if length is not None) <= max_steps


def test_members_stay_out_where_they_cannot_serve():
    shape = TableShape(5000, 1, "squared_error")
    assert list(plan(shape)) == ["extra_trees", "resnet_dts"]
    assert list(plan(shape._replace(is_monotone=True))) == ["monotone_networks"]
    assert list(plan(shape._replace(tree_loss="quantile"))) == ["resnet_dts"]
    assert list(plan(shape, has_time_for_networks=False)) == ["extra_trees"]
    assert list(plan(shape._replace(tree_loss=None), has_time_for_networks=False)) == ["resnet_dts"]
    assert list(plan(shape, config=dataclasses.replace(CONFIG, extra_trees=None))) == ["resnet_dts"]
