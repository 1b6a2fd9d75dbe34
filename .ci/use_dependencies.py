"""KerasTuner and tensorflow-datasets import cleanly without what they need, and fail in use."""

import keras_tuner
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

import keras_boostres as kb

tfds.core.utils.gcs_utils._is_gcs_disabled = True
tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
features = {
    "image": tfds.features.Image(shape=(8, 8, 3)),
    "label": tfds.features.ClassLabel(num_classes=2),
}
examples = {"image": np.zeros((4, 8, 8, 3), "uint8"), "label": np.array([0, 1, 0, 1])}
tfds.dataset_builders.store_as_tfds_dataset(
    "blank",
    "1.0.0",
    tfds.features.FeaturesDict(features),
    {"train": tf.data.Dataset.from_tensor_slices(examples)},
    data_dir="tfds",
    download_config=tfds.download.DownloadConfig(try_download_gcs=False),
)
batches = kb.data.read_images("blank", data_dir="tfds")["train"].batches()

hypermodel = kb.tuning.ResNetHyperModel((8, 8, 3), 2, depth=8)
tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=1)
tuner.search(batches, validation_data=batches, shuffle=False, verbose=0)
assert tuner.oracle.get_best_trials()[0].status == "COMPLETED"

kb.zoo.resnet20_shrinkage(weights="cifar10")
