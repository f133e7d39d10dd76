"""Writes keras.onnx beside this file. It needs tensorflow and tf2onnx, which the tests do not."""

from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx
from keras import layers

keras.utils.set_random_seed(0)
image = keras.Input((16, 16, 3), name="image")
x = layers.Conv2D(8, 3, strides=2, padding="same")(image)
x = layers.ReLU(6)(layers.BatchNormalization()(x))
x = x + layers.SeparableConv2D(8, 3, padding="same", activation="swish")(x)
x = layers.Reshape((16, 8))(layers.MaxPooling2D()(x))
x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
x = layers.Bidirectional(layers.GRU(4))(layers.LSTM(6, return_sequences=True)(x))
model = keras.Model(image, layers.Dense(3, activation="softmax")(x))

# Fresh biases are zero, and the converter would drop them.
model.set_weights([weight if weight.any() else weight + 0.1 for weight in model.get_weights()])

signature = [tf.TensorSpec((None, 16, 16, 3), name="image")]
function = tf.function(lambda image: {"probabilities": model(image)}, input_signature=signature)
tf2onnx.convert.from_function(function, signature, output_path=str(Path(__file__).with_name("keras.onnx")))
