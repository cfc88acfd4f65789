"""Whether to build for a GPU, where the best graph depends on the device."""

from tfsafeops._tf import internal, tf


def has_gpu() -> bool:
    """Whether this machine has a card that TensorFlow can use.

    The build does not tell: TensorFlow 2's ordinary wheel is built for CUDA.
    """
    return bool(tf.config.experimental.get_visible_devices("GPU"))


def eager_device() -> str:
    """Return what the open eager `tf.device` scopes ask for. They hold while a function traces."""
    return internal("eager.context:context")().device_name


def is_local_cpu() -> bool:
    """Whether no open eager `tf.device` scope asks for another process or kind of device."""
    asked = tf.DeviceSpec.from_string(eager_device())
    return asked.job in (None, "localhost") and asked.device_type in (None, "CPU")


def building_for_gpu() -> bool:
    """Whether an op made now would run on a GPU: it is asked for, or there and not ruled out."""
    asked = "" if tf.executing_eagerly() else tf.constant(0, name="device_probe").device
    kind = tf.DeviceSpec.from_string(asked).device_type
    kind = kind or tf.DeviceSpec.from_string(eager_device()).device_type
    return kind == "GPU" if kind else has_gpu()
