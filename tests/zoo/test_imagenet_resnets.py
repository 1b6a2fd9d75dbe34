"""The port of timm's weights, on small random ones, against the network written in NumPy."""

from pathlib import Path
from unittest import mock

import huggingface_hub
import keras_tuner
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from scipy.special import softmax

import keras_boostres as kb
from keras_boostres.layers.image_input import image_record
from keras_boostres.zoo import pretrained, resnets
from keras_boostres.zoo.resnet_graph import Stack

SMALL = {18: [Stack(1, 4, 4), Stack(2, 6, 6)], 50: [Stack(1, 2, 8), Stack(1, 3, 12)]}
PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 16, 21, 3)).astype("float32")


def windows(x, size, stride, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), *[(size // 2,) * 2] * 2], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def timm_resnet(stacks):
    """Draw weights under timm's names. Return them, and their probabilities for PIXELS."""
    rng, weights = np.random.default_rng(0), {}

    def layer(x, conv, norm, filters, size, stride=1):
        kernel = rng.normal(0, 1 / size / x.shape[1] ** 0.5, (filters, x.shape[1], size, size))
        gamma, beta, mean, variance = rng.uniform(0.5, 1.5, (4, filters, 1, 1)) / 30
        weights[f"{conv}.weight"], weights[f"{norm}.num_batches_tracked"] = kernel, np.ones(1)
        names = ["weight", "bias", "running_mean", "running_var"]
        for name, values in zip(names, [gamma, beta, mean, variance / 30], strict=True):
            weights[f"{norm}.{name}"] = values.ravel()
        x = np.einsum("nchwij,ocij->nohw", windows(x, size, stride), kernel)
        return gamma * (x - mean) / np.sqrt(variance / 30 + 1e-5) + beta

    x = ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    x = layer(x, "conv1", "bn1", stacks[0].inner, 7, 2).clip(0)
    x = windows(x, 3, 2, -np.inf).max((-2, -1))
    for number, stack in enumerate(stacks, 1):
        for index in range(stack.blocks):
            at, stride = f"layer{number}.{index}", 2 if number > 1 and index == 0 else 1
            if stack.inner == stack.width:
                y = layer(x, f"{at}.conv1", f"{at}.bn1", stack.width, 3, stride).clip(0)
                y = layer(y, f"{at}.conv2", f"{at}.bn2", stack.width, 3)
            else:
                y = layer(x, f"{at}.conv1", f"{at}.bn1", stack.inner, 1).clip(0)
                y = layer(y, f"{at}.conv2", f"{at}.bn2", stack.inner, 3, stride).clip(0)
                y = layer(y, f"{at}.conv3", f"{at}.bn3", stack.width, 1)
            if x.shape != y.shape:
                x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stack.width, 1, stride)
            x = (x + y).clip(0)
    weights["fc.weight"], weights["fc.bias"] = rng.normal(size=(1000, x.shape[1])), rng.random(1000)
    logits = x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]
    return {key: values.astype("float32") for key, values in weights.items()}, softmax(logits, 1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Small ResNets, whose weights a stand-in for the hub serves. Gives their probabilities."""
    probabilities = {}
    for depth, stacks in SMALL.items():
        monkeypatch.setitem(resnets.IMAGENET_STACKS, depth, stacks)
        weights, probabilities[depth] = timm_resnet(stacks)
        (folder := tmp_path / f"timm/resnet{depth}.a1_in1k").mkdir(parents=True)
        save_file(weights, folder / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *at, **_: Path(tmp_path, *at))
    return probabilities


@pytest.mark.parametrize("name", ["resnet18", "resnet18_shared", "resnet50_shrinkage"])
def test_timms_weights_give_timms_probabilities(name, hub):
    model = kb.zoo.create(name, weights="imagenet", input_shape=(None, None, 3))
    np.testing.assert_allclose(model(PIXELS), hub[int(name[6:8])], rtol=1e-3)
    assert (model.class_names[1], image_record(model).crop) == ("goldfish", 0.95)
    assert len(set(model.class_names)) == 1000


def test_a_folder_of_weights_fine_tunes_to_grey_images_of_other_classes(hub, tmp_path):
    folder = tmp_path / "timm/resnet18.a1_in1k"
    options = {"input_shape": (16, 21, 1), "num_classes": 2, "weights": folder}
    shared = kb.zoo.resnet18_shared(frozen_stacks=1, **options)
    plain = kb.zoo.resnet18(frozen_stacks=1, **options)
    assert (shared.class_names, image_record(shared).crop) == (None, None)
    trained = {weight.path.split("/")[0].split("_")[0] for weight in shared.trainable_weights}
    assert trained == {"stack2", "head"}
    # The read-outs pass through the shortcut's normalisation, and leave its statistics alone.
    for model in (shared, plain):
        model(PIXELS[..., :1], training=True)
    norms = [model.get_layer("stack2_block1_shortcut_norm") for model in (shared, plain)]
    np.testing.assert_allclose(*(norm.get_weights() for norm in norms), rtol=1e-5)

    with pytest.raises(ValueError, match="their own depth"):
        kb.zoo.resnet50(weights=folder)
    (folder / "model.safetensors").write_text("damaged")
    with pytest.raises(ValueError, match=r"Cannot read .*model\.safetensors"):
        kb.zoo.resnet18(weights=folder)


def test_the_hypermodel_searches_how_to_fine_tune(hub):
    hp = keras_tuner.HyperParameters()
    model = kb.tuning.ResNetHyperModel((16, 16, 3), 3, weights="imagenet").build(hp)
    assert (model.name, set(hp.values)) == (
        "resnet18_shrinkage",
        {"learning_rate", "frozen_stacks"},
    )


@pytest.mark.slow
def test_the_real_stacks_have_the_published_sizes():
    def parameters(stacks):
        weights, _ = timm_resnet(stacks)
        return sum(w.size for key, w in weights.items() if key.endswith(("weight", "bias")))

    assert parameters(resnets.IMAGENET_STACKS[18]) == 11_689_512
    assert parameters(resnets.IMAGENET_STACKS[50]) == 25_557_032


def test_cached_weights_need_no_request_and_any_failed_download_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(resnets.IMAGENET_STACKS, 18, SMALL[18])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    request = mock.Mock(side_effect=RuntimeError("407 from the proxy"))
    monkeypatch.setattr(huggingface_hub.file_download, "get_hf_file_metadata", request)
    with pytest.raises(OSError, match=r"Cannot download .* give `weights` a folder.* 407"):
        kb.zoo.resnet18(weights="imagenet")

    weights, probabilities = timm_resnet(SMALL[18])
    commit = pretrained._TIMM_COMMITS["resnet18"]
    (folder := tmp_path / "models--timm--resnet18.a1_in1k/snapshots" / commit).mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    request.reset_mock()
    model = kb.zoo.resnet18(weights="imagenet", input_shape=PIXELS.shape[1:])
    np.testing.assert_allclose(model(PIXELS), probabilities, rtol=1e-3)
    request.assert_not_called()
