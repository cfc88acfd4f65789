"""Reading the graphs in a file, whatever its extension."""

import os
import re
import warnings
from typing import Any, List

from google.protobuf import message, text_format  # type: ignore[import]
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfsafeops._text import as_text
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

MAX_BINARY_MIB = 1024
MAX_TEXT_MIB = 128  # protobuf parses text in Python

_FORMS = {
    tf.GraphDef: lambda graph: [tf.MetaGraphDef(graph_def=graph)],
    tf.MetaGraphDef: lambda meta_graph: [meta_graph],
    SavedModel: lambda model: list(model.meta_graphs),
}
# Trying each in turn would make protobuf log errors about a valid file.
_LENGTH = rb"[\x80-\xff]*[\x00-\x7f]"
_BINARY_STARTS = [
    (SavedModel, rb"\x08"),  # the schema's version
    (tf.GraphDef, rb"\n%b\n%b[ -~]+\x12%b\w" % ((_LENGTH,) * 3)),  # a node's name and op
    (tf.MetaGraphDef, rb"[\n\x12]"),
]
_FIRST_FIELD = re.compile(r"^[ \t]*([a-z_]+)[ \t]*[{:<]", re.MULTILINE)
_OP_TYPE = re.compile(r"[\w.<>-]+")


def read_graphs(path: str) -> List[tf.MetaGraphDef]:
    path = _file_at(path)
    try:
        _check_size(path, os.path.getsize(path), MAX_BINARY_MIB, "a graph")
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}.") from None
    graphs = _from_binary(data) or _from_text(path, data)
    if not graphs:
        raise InvalidArgumentError(
            f"{path} holds no graph: it is empty, truncated or another kind of file. Pass a .meta, "
            ".pb or .pbtxt file, or a SavedModel's directory."
        )
    return graphs


def _file_at(path: str) -> str:
    candidates = [os.path.join(path, f"saved_model.{suffix}") for suffix in ("pb", "pbtxt")]
    for candidate in [path, *candidates, f"{path}.meta"]:
        if os.path.isfile(candidate):
            return candidate
    if os.path.isdir(path):
        raise InvalidArgumentError(
            f"{path} is a directory with no saved_model.pb. Pass a .meta, .pb or .pbtxt file in it."
        )
    problem = "is not a regular file" if os.path.exists(path) else "does not exist"
    raise InvalidArgumentError(f"{path} {problem}.")


def _check_size(path: str, size: int, limit_mib: int, what: str) -> None:
    if size > limit_mib * 2**20:
        raise InvalidArgumentError(
            f"{path} is too large: {size / 2**20:,.0f} MiB, where the limit for {what} is "
            f"{limit_mib} MiB. Audit a checkpoint's .meta file, which holds no weights."
        )


def _from_binary(data: bytes) -> List[tf.MetaGraphDef]:
    form = next((form for form, start in _BINARY_STARTS if re.match(start, data)), None)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # a parse that ends early
            return _graphs_in(form.FromString(data)) if form else []
    except (message.DecodeError, ValueError):
        return []


def _from_text(path: str, data: bytes) -> List[tf.MetaGraphDef]:
    text = as_text(data) or ""
    first = _FIRST_FIELD.search(text, 0, 2**20)
    for form in _FORMS:
        if first and first.group(1) in form.DESCRIPTOR.fields_by_name:
            _check_size(path, len(text), MAX_TEXT_MIB, "the text format")
            try:
                # Newer versions of TensorFlow write fields that older ones lack.
                return _graphs_in(
                    text_format.ParseLines(text.splitlines(), form(), allow_unknown_field=True)
                )
            except (text_format.ParseError, RecursionError, ValueError) as error:
                detail = " ".join(str(error).split())[:200]
                raise InvalidArgumentError(f"{path} is not a valid graph: {detail}") from None
    return []


def _graphs_in(parsed: Any) -> List[tf.MetaGraphDef]:
    """Return none unless all look right: other data often parses without an error."""
    graphs = _FORMS[type(parsed)](parsed)
    plausible = all(
        nodes and all(node.name and _OP_TYPE.fullmatch(node.op) for node in nodes)
        for nodes in (each.graph_def.node for each in graphs)
    )
    return graphs if plausible else []
