"""Finding and reading a checkpoint."""

import contextlib
import os
import re
import tempfile
from typing import Any, Iterator

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import]

from tfsafeops._tf import saving, tf
from tfsafeops.errors import CheckpointError, InvalidArgumentError

_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


class CheckpointFile:
    """A checkpoint's tensors, by the names of the variables that they were saved from."""

    def __init__(self, path: Any, cleanup: contextlib.ExitStack) -> None:
        """It can be read until `cleanup` closes."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise InvalidArgumentError(
                f"path={path!r} is not a path. Pass what Saver.save returned, or its directory. "
                "tf.train.latest_checkpoint returns None for a directory with no checkpoint."
            )
        self.prefix = os.fsdecode(path)
        with self._reading():
            self.prefix = _prefix(self.prefix)
            self.literal_prefix = _without_wildcards(self.prefix, cleanup)
            self._reader = tf.train.NewCheckpointReader(self.literal_prefix)
            shapes = self._reader.get_variable_to_shape_map()
            dtypes = self._reader.get_variable_to_dtype_map()
            keys = saving.keys_by_name(self.literal_prefix, list(shapes))
        self._keys = {name: key for name, key in keys.items() if name and key in shapes}
        self.shapes = {name: shapes[key] for name, key in self._keys.items()}
        self.dtypes = {name: dtypes[key] for name, key in self._keys.items()}

    def read(self, name: str) -> np.ndarray:
        with self._reading():
            return np.asarray(self._reader.get_tensor(self._keys[name]))

    def read_slice(self, name: str, spec: str) -> np.ndarray:
        """Read one partition. A `Saver` may have stored only some of them under `name`."""
        config = tf.ConfigProto(device_count={"GPU": 0})
        with self._reading(), tf.Graph().as_default(), tf.Session(config=config) as session:
            [value] = tf.raw_ops.RestoreV2(
                prefix=self.literal_prefix,
                tensor_names=[self._keys[name]],
                shape_and_slices=[spec],
                dtypes=[self.dtypes[name]],
            )
            return session.run(value)

    def meta_graph(self) -> tf.MetaGraphDef:
        """Return the graph that was saved with the variables, or an empty one."""
        folder = os.path.dirname(os.path.dirname(self.prefix))
        is_export = self.prefix.endswith(os.path.join("variables", "variables"))
        path = os.path.join(folder, "saved_model.pb") if is_export else f"{self.prefix}.meta"
        try:
            with tf.io.gfile.GFile(path, "rb") as file:
                return saving.parse_meta_graph(file.read(), is_export)
        except (tf.errors.OpError, DecodeError, IndexError):  # the variables do not need it
            return tf.MetaGraphDef()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        # TensorFlow 2 turns a failed read into whichever of these its status code suggests.
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            detail = str(getattr(error, "message", error)).partition("\n")[0]
            raise CheckpointError(
                f"The checkpoint {self.prefix} cannot be read: it is truncated, damaged or "
                f"incomplete ({detail}). Copy its .index and .data files again, in binary mode."
            ) from None


def _prefix(path: str) -> str:
    prefixes = [path, _SUFFIX.sub("", path)]
    if tf.io.gfile.isdir(path):
        prefixes += [os.path.join(path, "variables", "variables"), *_latest_in(path)]
    for prefix in prefixes:
        if tf.io.gfile.exists(f"{prefix}.index"):
            return prefix
    if path.endswith((".h5", ".hdf5", ".keras")):
        raise CheckpointError(
            f"{path} is named like a Keras file, which is no checkpoint. Read it with "
            "model.load_weights, or with load_model(path, custom_objects=tso.custom_objects())."
        )
    for prefix in reversed(prefixes):  # the format before TensorFlow 0.12 is a single file
        is_file = tf.io.gfile.exists(prefix) and not tf.io.gfile.isdir(prefix)
        if is_file and not _SUFFIX.search(prefix):
            return prefix
    raise CheckpointError(
        f"There is no checkpoint at {path}: {prefixes[-1]}.index does not exist. Pass what "
        "Saver.save returned, such as 'logs/model.ckpt-1000', or the directory that it wrote to."
    )


def _without_wildcards(prefix: str, cleanup: contextlib.ExitStack) -> str:
    """Return a prefix of the same files that TensorFlow's readers do not take for a pattern.

    They look for the files by the pattern and then open them by the name, so no escaping helps.
    """
    if not re.search(r"[*?[]" if os.sep == "\\" else r"[*?[\\]", prefix):
        return prefix
    folder, name = os.path.split(prefix)
    stand_in = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
    for file in tf.io.gfile.listdir(folder or "."):
        if name in (file, _SUFFIX.sub("", file)):
            original, new = os.path.join(folder, file), stand_in + file[len(name) :]
            if os.name == "posix" and os.path.exists(original):
                os.symlink(os.path.abspath(original), new)
            else:
                tf.io.gfile.copy(original, new)
    return stand_in


def _latest_in(directory: str) -> Iterator[str]:
    state = tf.train.get_checkpoint_state(directory)
    if state is not None:
        # The state may hold the absolute path of a directory that has been moved or copied since.
        yield os.path.join(directory, re.split(r"[/\\]", state.model_checkpoint_path)[-1])
        yield state.model_checkpoint_path
    else:
        yield os.path.join(directory, "*")
