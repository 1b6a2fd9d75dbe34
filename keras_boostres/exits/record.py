"""What an early-exit model stores beside its layers, and how that is read from a saved file."""

import dataclasses
from typing import Self

import keras

from keras_boostres._outputs import OutputMeaning
from keras_boostres._typing import Config
from keras_boostres.exits.blocks import READ_OUTS, Blocks
from keras_boostres.exits.calibration import Guarantee
from keras_boostres.exits.layers import declared_meaning
from keras_boostres.exits.padding import Padding
from keras_boostres.exits.rows import DEFAULT_BATCH_SIZE


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where rows may stop.

    Attributes:
        kept: The positions of the exits in use.
        threshold: The score above which a row stops.
        guarantee: What calibration showed, if the threshold came from it.
    """

    kept: tuple[int, ...] = ()
    threshold: float = 0.0
    guarantee: Guarantee | None = None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        guarantee = Guarantee(**config["guarantee"]) if config["guarantee"] else None
        return cls(tuple(config["kept"]), config["threshold"], guarantee)


@dataclasses.dataclass(frozen=True)
class Record:
    """Everything that was found or chosen when the exits were made.

    Attributes:
        meaning: What the model's output means.
        blocks: Where the fitted exits are, or `READ_OUTS`.
        plan: Where rows stop in float32.
        batch_size: The size of the batches that the exits were timed on.
        paddings: What may be cut from the rows.
        int8_plan: Where rows stop in int8, if that was asked for. It is empty if int8 is slower.
        checksum: That of the weights for which the plans were calibrated.
    """

    meaning: OutputMeaning
    blocks: Blocks
    plan: Plan
    batch_size: int = DEFAULT_BATCH_SIZE
    paddings: tuple[Padding, ...] = ()
    int8_plan: Plan | None = None
    checksum: int | None = None

    @property
    def runs_in_int8(self) -> bool:
        return bool(self.int8_plan and self.int8_plan.kept)

    @property
    def plan_in_use(self) -> Plan:
        """The plan that `predict` follows."""
        return self.int8_plan if self.int8_plan and self.runs_in_int8 else self.plan

    def stopping_blocks(self, blocks: int) -> list[int]:
        """Return the block, from 1, that ends each stage. The fallback's is one past the last."""
        return [*(index + 1 for index in self.plan_in_use.kept), blocks + self.runs_in_int8]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Undo `dataclasses.asdict`, whose tuples a file holds as lists."""
        return cls(
            OutputMeaning(**config["meaning"]),
            Blocks(tuple(config["blocks"]["opened"]), tuple(config["blocks"]["ends"])),
            Plan.from_config(config["plan"]),
            config["batch_size"],
            tuple(Padding(**each) for each in config["paddings"]),
            config["int8_plan"] and Plan.from_config(config["int8_plan"]),
            config["checksum"],
        )

    @classmethod
    def from_release_0_2(cls, config: Config) -> Self:
        """Take the record's parts out of the deserialised config that 0.2.0 or 0.1.0 wrote."""
        model: keras.Model = config["model"]
        guarantee = config.pop("guarantee", None)
        if "confidence" in config:
            read_out = model.layers[-1]
            meaning = declared_meaning(read_out.activation, model.output.shape[1])
            plan = {
                "kept": range(read_out.input.shape[1] - 1),
                "threshold": config.pop("confidence"),
            }
            return cls(meaning, READ_OUTS, Plan.from_config(plan | {"guarantee": guarantee}))
        blocks = Blocks(tuple(config.pop("opened")), tuple(config.pop("ends")))
        plan = {"kept": config.pop("kept"), "threshold": config.pop("threshold")}
        meaning = config["exits"][0].meaning
        return cls(meaning, blocks, Plan.from_config(plan | {"guarantee": guarantee}))
