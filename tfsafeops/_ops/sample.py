"""What a record's example is built from. The tests supply it."""

from typing import Any, Callable, Optional

from tfsafeops._tf import tf


class Sample:
    """Makes small float32 and int32 inputs. Those of the examples get the batch as axis 0."""

    size: tf.Tensor  # of the batch

    def floats(self, *shape: int) -> tf.Tensor:
        raise NotImplementedError

    def ids(self, limit: int, *shape: int) -> tf.Tensor:
        raise NotImplementedError

    def weight(self, *shape: int) -> tf.Tensor:
        raise NotImplementedError

    def outer_weight(self, *shape: int) -> tf.Tensor:
        """Return a weight of the graph around the one that is being built, if there is one."""
        raise NotImplementedError

    def variable(self, *shape: int, resource: bool) -> tf.Variable:
        raise NotImplementedError

    def flag(self) -> tf.Tensor:
        """Return a scalar boolean that only a run knows."""
        raise NotImplementedError

    def fused_layer(self, sequences: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def use_control_flow(self, version: Optional[int]) -> None:
        """With None, either version will do."""
        raise NotImplementedError


# Given the raw op under test, whose arguments are positional, it returns the examples' results.
Example = Callable[[Sample, Callable[..., Any]], Any]
