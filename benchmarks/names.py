"""The names of the rows that targets refer to."""

PLAIN = "tf.gradients"
GRADIENTS = "tso.gradients"
WRITING = "writing the result alone"
PER_EXAMPLE = "tso.per_example_gradients"
CLIPPED = "tso.clipped_gradient_sum"
NORMS = "tso.per_example_gradient_norms"
SQUARES = "tso.squared_gradient_sum"
DOTS = "tso.per_example_gradient_dots"
VECTORIZED = "tf.vectorized_map"
OPACUS = "Opacus"
OPACUS_CLIPPED = "Opacus, ghost clipping"
JAX = "JAX, vmap"

LAYER = "tso.lstm_layer"
LAYER_GATE_MASKS = "tso.lstm_layer, a mask per gate"
LAYER_ONE_MASK = "tso.lstm_layer, one mask"
KERAS_GATE_MASKS = "Keras, implementation=1"
KERAS_ONE_MASK = "Keras, implementation=2"
GRU_FORMS = {  # by `reset_after` and `implementation`
    (False, 1): "reset before, a mask per gate",
    (True, 1): "reset after, a mask per gate",
    (True, 2): "reset after, one mask",
}
KERAS_GRU = "Keras' GRU, {}"
GRU = "tso.gru_layer, {}"
EAGER = "tso.lstm_layer, eager"
IN_FUNCTION = "tso.lstm_layer, in tf.function"
FUSED = "LSTMBlockFusedCell, no dropout"
PYTORCH = "PyTorch, no dropout"
MATMULS = "three matmuls"
STEPWISE = "their work, step by step"

STOCK = "stock"
SAFE = "tso"

BASE = "as given"
MORE_EXAMPLES = "ten times the batch"
MORE_STEPS = "ten times the steps"
