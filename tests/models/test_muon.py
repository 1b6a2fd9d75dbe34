import keras
import numpy as np
from families import FIXTURES

import keras_boostres as kb


def test_each_matrix_of_a_stack_moves_as_keras_would_move_it_alone():
    gradients = keras.ops.array(np.random.normal(size=(2, 16, 8)) * [[[1]], [[100]]], "float32")
    stack = keras.Variable(np.ones((2, 16, 8), "float32"))
    kernels = [keras.Variable(np.ones((16, 8), "float32")) for _ in range(2)]
    kb.models.StackedMuon(0.1).apply([gradients], [stack])
    keras.optimizers.Muon(0.1).apply(keras.ops.unstack(gradients), kernels)
    np.testing.assert_allclose(stack, [kernel.numpy() for kernel in kernels], atol=1e-5)


def test_a_model_saved_with_convolution_muon_takes_the_step_that_it_would_have(tmp_path):
    """The fixture's array is the kernel after one more step under the class that saved it."""
    kb.load(FIXTURES / "convolution_muon.keras").save(tmp_path / "again.keras")
    model = kb.load(tmp_path / "again.keras")
    model.train_on_batch(np.arange(8.0).reshape(2, 2, 2, 1), np.ones((2, 1, 1, 2)))
    expected = np.load(FIXTURES / "convolution_muon.npy")
    np.testing.assert_allclose(model.weights[0].numpy(), expected, atol=1e-6)
