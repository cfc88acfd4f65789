"""The errors and warnings that the library raises."""

__all__ = [
    "CheckpointError",
    "Error",
    "ExamplesMixError",
    "FallbackWarning",
    "InvalidArgumentError",
    "SafetyWarning",
    "UnsupportedGraphError",
    "UnsupportedTensorFlowError",
]


class Error(ValueError):
    """The base of every error that the library raises."""

    ag_pass_through = True  # or AutoGraph would replace it by a StagingError


class InvalidArgumentError(Error):
    """An argument has a value or a type that cannot work."""


class UnsupportedGraphError(Error):
    """The requested method cannot give an exact result on this graph."""


class ExamplesMixError(UnsupportedGraphError):
    """The examples of a batch are not proved separate, so clipping would bound nothing."""


class CheckpointError(Error):
    """A checkpoint cannot be read, or does not fit the variables."""


class UnsupportedTensorFlowError(Error):
    """The installed TensorFlow or Keras lacks something that the call needs."""


class SafetyWarning(UserWarning):
    """The program runs, but probably does not do what its author meant."""


class FallbackWarning(UserWarning):
    """The result is exact, but came from a slower method."""
