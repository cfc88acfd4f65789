"""Running the same ops of a session many times, without `Session.run` preparing them each time."""

from typing import Any, List, Mapping, Sequence

import numpy as np
from tensorflow.core.protobuf import config_pb2

from tfsafeops._tf import tf

_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")


class SessionCall:
    """Runs `op`, and returns `fetches`, given arrays that fit `fed` exactly."""

    def __init__(self, fed: Sequence[tf.Tensor], fetches: List[Any], op: tf.Operation) -> None:
        self._fed, self._fetches, self._op = fed, fetches, op

    def __call__(self, session: Any, arrays: Sequence[Any], feed: Mapping[Any, Any]) -> List[Any]:
        """`feed` is a user's `feed_dict`."""
        # Any other session has hooks, or a `run` of its own.
        is_plain = type(session) in (tf.Session, tf.InteractiveSession)
        if not (is_plain and all(map(_fits, feed, feed.values()))):
            given = {**feed, **dict(zip(self._fed, arrays))}
            return session.run([self._op, *self._fetches], given)[1:]
        prepared, key = vars(session).setdefault("_tfsafeops_calls", {}), (self, *feed)
        if key not in prepared:
            options = config_pb2.CallableOptions(
                feed=[each.name for each in (*self._fed, *feed)],
                fetch=[each.name for each in self._fetches],
                target=[self._op.name],
            )
            prepared[key] = session._make_callable_from_options(options)
        public = (np.asarray(feed[each], each.dtype.as_numpy_dtype) for each in feed)
        return prepared[key](*arrays, *public)


def _fits(fed: Any, value: Any) -> bool:
    is_placeholder = isinstance(fed, tf.Tensor) and fed.op.type in _PLACEHOLDERS
    is_array = isinstance(value, (int, float, np.generic, np.ndarray))
    return is_placeholder and is_array and fed.shape.is_compatible_with(np.shape(value))
