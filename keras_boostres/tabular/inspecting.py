"""Teaches `kb.inspection` about blends and banks."""

import math
from collections.abc import Iterator

import keras
import numpy as np

from keras_boostres.inspection.rates import rates_of
from keras_boostres.inspection.stages import first_stages, stages_of
from keras_boostres.inspection.tree_text import Node, Wording, trees_in
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.bank import THETA_UNIT, ResNetDTBank
from keras_boostres.tabular.expansion import FeatureExpansion
from keras_boostres.tabular.table_model import TableModel


@stages_of.register
def _blend_stages(blend: TableModel) -> int:
    networks = [member for member in blend.members if not isinstance(member, TreeEnsemble)]
    return max(map(stages_of, networks or blend.members))


@first_stages.register
def _shorter_blend(blend: TableModel, stages: int) -> TableModel:
    total = stages_of(blend)
    members = [first_stages(m, math.ceil(stages_of(m) * stages / total)) for m in blend.members]
    shorter = TableModel(blend.objective, _copied(blend.expansion), list(map(_copied, members)))
    shorter.build(blend.get_build_config()["input_shape"])
    for name in ("shares", "member_temperatures", "temperature", "baseline", "score_scale"):
        getattr(shorter, name).assign(getattr(blend, name))
    return shorter


@rates_of.register
def _blend_rates(blend: TableModel) -> dict[str, np.ndarray]:
    rates = []
    for member in blend.members:
        if isinstance(member, ResNetDTBank):
            rates += [("theta", THETA_UNIT * theta) for theta in member.theta.numpy().T]
        else:
            rates += rates_of(member).items()
    if len(rates) == 1:
        return dict(rates)
    return {f"{name}, network {number}": values for number, (name, values) in enumerate(rates, 1)}


@trees_in.register
def _blend_trees(blend: TableModel, wording: Wording) -> Iterator[Node]:
    names = _expanded_names(blend.expansion, wording)
    for member in sorted(blend.members, key=lambda member: not isinstance(member, TreeEnsemble)):
        is_imported = isinstance(member, TreeEnsemble)
        yield from trees_in(member, wording if is_imported else Wording(names, wording.class_names))


@stages_of.register
def _bank_stages(bank: ResNetDTBank) -> int:
    return bank.num_trees


@first_stages.register
def _shorter_bank(bank: ResNetDTBank, stages: int) -> ResNetDTBank:
    shorter = ResNetDTBank.from_config({**bank.get_config(), "num_trees": stages})
    shorter.build(bank.get_build_config()["input_shape"])
    for target, source in zip(shorter.weights, bank.weights, strict=True):
        target.assign(source[: target.shape[0]])
    return shorter


def _expanded_names(expansion: FeatureExpansion, wording: Wording) -> list[str]:
    names = [wording.name(feature) for feature in expansion.numeric]
    for feature, start, _ in expansion.ramps.numpy():
        names.append(f"[{wording.name(int(feature))} > {wording.value(int(feature), start)}]")
    for feature, code in expansion.indicators.numpy():
        value = "missing" if code < 0 else wording.value(int(feature), code)
        names.append("unused" if code == np.inf else f"[{wording.name(int(feature))}: {value}]")
    return names


def _copied(layer: keras.Layer) -> keras.Layer:
    """So that updating one estimator leaves the other alone."""
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    copy.set_weights(layer.get_weights())
    return copy
