"""Image models export with a signature for encoded files, and to LiteRT."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES
from PIL import ExifTags, Image

import keras_boostres as kb
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.serving import litert
from keras_boostres.serving.encoded import encoded_signature
from keras_boostres.serving.writers import Signature


@pytest.mark.parametrize("size", [(6, 8), pytest.param((None, None), marks=pytest.mark.slow)])
def test_a_file_is_the_same_pixels_in_python_and_in_an_export(size, tmp_path):
    """The model returns the mean of each channel over the top rows, so a turn or a crop shows."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 9, 4), dtype="uint8"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (folder := tmp_path / "photos" / "only").mkdir(parents=True)
    image.convert("RGB").rotate(90, expand=True).save(folder / "0.jpg", exif=exif)
    image.convert("RGB").quantize(16).save(folder / "1.png")
    image.save(folder / "2.webp")
    crop = 0.8 if size[0] else None
    top = [keras.layers.Cropping2D([(0, 3), (0, 0)]), keras.layers.GlobalAveragePooling2D()]
    start = [keras.Input((*size, 3), name="images"), ImageInput(0.01, crop=crop)]
    model = keras.Sequential([*start, *top, keras.layers.Softmax()])

    served = tf.saved_model.load(kb.export(model, tmp_path / "1", class_names=["r", "g", "b"]))
    files = [file.read_bytes() for file in sorted(folder.iterdir())]
    answer = served.signatures["serving_encoded"](images=tf.constant(files))
    images = kb.data.read_images(folder.parent, size=size if crop else None, crop=crop)["train"]
    expected = model(images.pixels).numpy()
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-6)
    assert (
        answer["top_labels"].numpy() == np.array([b"r", b"g", b"b"])[np.argsort(-expected)]
    ).all()
    records = tf.data.TFRecordDataset(str(tmp_path / "1/assets.extra/tf_serving_warmup_requests"))
    assert [b"serving_encoded" in each.numpy() for each in records] == [False, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:int8 changed the class")
@pytest.mark.parametrize(
    ("sample", "tolerance"), [(None, 1e-5), (IMAGES, 0.05)], ids=["float32", "int8"]
)
def test_a_resnet_matches_in_litert(sample, tolerance, tmp_path):
    model = kb.load(FIXTURES / "resnet_shared.keras")
    file = kb.export(model, tmp_path / "m.tflite", format="litert", sample_data=sample)
    interpreter = litert.interpreter(file.read_bytes())
    answer = interpreter.get_signature_runner()(images=IMAGES[:7])
    np.testing.assert_allclose(answer["probabilities"], model(IMAGES[:7]), atol=tolerance)
    dtypes = {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    assert (np.int8 in dtypes) == (sample is not None)


def test_a_models_own_class_names_label_only_its_saved_model(tmp_path):
    pooled = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *pooled])
    model.class_names = ["moss", "fern"]
    folder = kb.export(model, tmp_path, "litert")
    served = tf.saved_model.load(folder).signatures["serving_default"]
    (file,) = (
        litert.interpreter((folder / "model.tflite").read_bytes()).get_signature_list().values()
    )
    assert served.structured_outputs.keys() == {"label", "probabilities"}
    assert file["outputs"] == ["probabilities"]


def test_a_litert_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "_INT8_TOLERANCE", 1e-6)
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), keras.layers.Conv2D(2, 3)])
    with pytest.raises(ValueError, match="off the model's"):
        kb.export(model, tmp_path / "m.tflite", format="litert", sample_data=IMAGES)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [4, pytest.param(None, marks=pytest.mark.slow)])
def test_the_model_never_gets_a_lone_image_for_which_onednn_is_very_slow(size):
    def batch_size(pixels):
        return {"rows": tf.fill(tf.shape(pixels)[:1], tf.shape(pixels)[0])}

    default = Signature(batch_size, [tf.TensorSpec([None, size, size, 3], name="images")])
    files = tf.io.encode_png(tf.zeros((1, 4, 4, 3), "uint8"))
    assert encoded_signature(default, None).traced()(files)["rows"].numpy().tolist() == [2]


def test_a_lone_image_is_predicted_twice_only_under_onednn(monkeypatch):
    for switch, rows in [("0", 1), ("1", 2)]:
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", switch)
        sizes = in_chunks(lambda x: tf.fill([len(x)], len(x)), IMAGES[:4], 3)
        assert sizes.tolist() == [3, 3, 3, rows]
