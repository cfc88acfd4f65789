"""`fit_private` on other libraries' models, against their own steps on one example at a time."""

import numpy as np
import pytest
import tensorflow

from tests.privacy.oracle import assert_close
from tests.privacy.test_fit import fit
from tests.support import KERAS_3, TF_VERSION, needs_tf2

pytestmark = [
    needs_tf2,
    pytest.mark.slow,
    pytest.mark.eager,
    pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning"),
]
keras = tensorflow.keras
WORDS = np.array([[1, 2, 3, 4, 5], [4, 1, 6, 0, 0], [2, 7, 0, 0, 0]], "int32")
TOKENS = {"input_ids": WORDS, "attention_mask": np.int32(WORDS > 0)}
NEXT_WORDS, CLASSES = np.where(WORDS > 0, WORDS, -100), np.array([0, 1, 1])
IMAGES = np.random.RandomState(0).uniform(0, 255, [3, 32, 32, 3]).astype("float32")


def assert_steps_as_its_own(model, x, y=None):
    """The model is compiled with SGD at a rate of 1."""

    def weights():
        return np.hstack([np.ravel(each.numpy()) for each in model.trainable_weights])

    start, before, steps = model.get_weights(), weights(), []
    for at in range(3):
        one = tensorflow.nest.map_structure(
            lambda a, i=at: a if a is None else a[i : i + 1], (x, y)
        )
        model.fit(*one, batch_size=1, verbose=0)
        steps.append(weights() - before)
        model.set_weights(start)
    norms = np.linalg.norm(steps, axis=1)
    history = fit(model, x, y, batch_size=3, clip_norm=np.sort(norms)[:2].mean()).history
    expected = np.minimum(1, np.sort(norms)[:2].mean() / norms) @ steps / 3
    assert_close([weights() - before], [expected], 2e-3 * np.abs(expected).max())
    assert history["median_norm"] == [pytest.approx(np.median(norms), 1e-3)]


@pytest.fixture
def transformers():
    if KERAS_3:
        pytest.skip("its TensorFlow models are made of tf-keras")
    return pytest.importorskip("transformers")


def built(model):
    model(model.dummy_inputs)
    model.compile(keras.optimizers.SGD(1.0))
    return model


def test_bert(transformers):
    config = transformers.BertConfig(
        8, 8, 1, 2, 16, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    model = built(transformers.TFBertForSequenceClassification(config))
    assert_steps_as_its_own(model, transformers.BatchEncoding(TOKENS).data, CLASSES)
    fit(model, transformers.BatchEncoding(TOKENS), CLASSES, batch_size=3)


def test_gpt_2(transformers):
    config = transformers.GPT2Config(8, 5, 8, 1, 2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = built(transformers.TFGPT2LMHeadModel(config))
    assert_steps_as_its_own(model, {**TOKENS, "labels": NEXT_WORDS})


def test_t5(transformers):
    config = transformers.T5Config(8, 8, 4, 16, 1, 1, 2, dropout_rate=0, decoder_start_token_id=0)
    model = built(transformers.TFT5ForConditionalGeneration(config))
    assert_steps_as_its_own(model, {**TOKENS, "labels": NEXT_WORDS[::-1, :4]})


@pytest.fixture
def hub():
    if not KERAS_3:
        pytest.skip("KerasHub needs Keras 3")
    return pytest.importorskip("keras_hub")


def bert_of(hub, dropout):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    backbone = hub.models.BertBackbone(len(vocabulary), 1, 2, 8, 16, dropout, 8)
    return backbone, hub.tokenizers.BertTokenizer(vocabulary)


def test_a_keras_hub_task_with_its_tokenizer_and_lora(hub):
    backbone, tokenizer = bert_of(hub, 0.0)
    backbone.enable_lora(2)
    preprocessor = hub.models.BertTextClassifierPreprocessor(tokenizer, 8)
    model = hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0)
    model.compile(keras.optimizers.SGD(1.0))
    texts = np.array(["a good film", "bad", "a bad bad film"], object)
    assert_steps_as_its_own(model, texts, CLASSES)
    validation = {"validation_data": (["good"], np.array([1])), "batch_size": 3}
    assert "val_loss" in fit(model, list(texts), CLASSES, **validation).history


def test_a_preprocessors_randomness_is_secret(hub):
    found = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        backbone, tokenizer = bert_of(hub, 0.0)
        preprocessor = hub.models.BertMaskedLMPreprocessor(tokenizer, 8, "round_robin", 0.5, 3)
        model = hub.models.BertMaskedLM(backbone, preprocessor)
        model.compile(keras.optimizers.SGD(1.0))
        fit(model, ["a good film a bad film"] * 12, None)
        found.append(backbone.token_embedding.embeddings.numpy())
    assert not np.allclose(*found)


def test_a_keras_hub_task_with_its_image_converter(hub):
    backbone = hub.models.ViTBackbone((8, 8, 3), 4, 1, 2, 8, 16)
    converter = hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = hub.models.ViTImageClassifierPreprocessor(converter)
    model = hub.models.ViTImageClassifier(backbone, 2, preprocessor)
    model.compile(keras.optimizers.SGD(1.0))
    assert_steps_as_its_own(model, IMAGES, CLASSES)


@pytest.mark.skipif(TF_VERSION < (2, 10), reason="has no ConvNeXt")
@pytest.mark.parametrize(
    "name, last",
    [("MobileNetV2", "block_2_add"), ("ResNet50", "conv2_block1_out"), ("ConvNeXtTiny", None)],
)
def test_the_first_blocks_of_an_application(name, last):
    """The later blocks are more of the same, and would take minutes."""
    whole = getattr(keras.applications, name)(
        include_top=False, weights=None, input_shape=(32, 32, 3)
    )
    for layer in whole.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    if last is None:
        last = next(each.name for each in whole.layers if each.name.endswith("0_block_0_identity"))
    features = keras.layers.GlobalAveragePooling2D()(whole.get_layer(last).output)
    model = keras.Model(whole.input, keras.layers.Dense(1)(features))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    assert_steps_as_its_own(model, IMAGES / 255, CLASSES)
