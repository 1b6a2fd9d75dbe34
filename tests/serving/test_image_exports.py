import io

import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES
from PIL import Image

import keras_boostres as kb
from keras_boostres.data.image_decoding import decode_all
from keras_boostres.serving import litert

pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")


def test_encoded_files_of_any_size_are_read_as_in_python(tmp_path):
    files, rng = [], np.random.default_rng(0)
    for mode, format, size in [
        ("RGB", "jpeg", (70, 50)),
        ("RGBA", "png", (32, 32)),
        ("L", "png", (20, 90)),
    ]:
        image = Image.fromarray(rng.integers(256, size=(5, 5, 4), dtype="uint8")).convert(mode)
        image.resize(size).save(content := io.BytesIO(), format)
        files.append(content.getvalue())
    model = kb.zoo.resnet20(weights="cifar10")
    served = tf.saved_model.load(kb.export(model, tmp_path))
    answer = served.signatures["serving_encoded"](images=tf.constant(files))
    expected = model(decode_all(files, (32, 32))).numpy()
    np.testing.assert_allclose(answer["probabilities"], expected, atol=0.06)
    ranked = np.argsort(-answer["probabilities"])[:, :5]
    assert (answer["top_labels"].numpy().astype(str) == np.array(model.class_names)[ranked]).all()


@pytest.mark.parametrize(
    ("sample", "tolerance"), [(None, 1e-5), (IMAGES, 0.05)], ids=["float32", "int8"]
)
def test_litert_matches(sample, tolerance, tmp_path):
    model = kb.load(FIXTURES / "resnet_shared.keras")
    file = kb.export(model, tmp_path / "m.tflite", format="litert", sample_data=sample)
    interpreter = tf.lite.Interpreter(str(file))
    answer = interpreter.get_signature_runner()(images=IMAGES[:7])
    np.testing.assert_allclose(answer["probabilities"], model(IMAGES[:7]), atol=tolerance)
    dtypes = {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    assert (np.int8 in dtypes) == (sample is not None)


def test_a_litert_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "_INT8_TOLERANCE", 1e-6)
    model = kb.load(FIXTURES / "resnet_shared.keras")
    with pytest.raises(ValueError, match="off the model's"):
        kb.export(model, tmp_path / "m.tflite", format="litert", sample_data=IMAGES)
    assert not list(tmp_path.iterdir())
