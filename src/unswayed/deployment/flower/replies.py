"""Read a node's reply, trusting nothing that it says about itself."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import Array, Message, MetricRecord
from numpy.lib import format as npy


class BadReply(Exception):
    """Its text is the reason to record."""


def read_arrays(reply: Message, like: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    if reply.has_error():
        raise BadReply("an error")
    records = list(reply.content.array_records.values())
    if len(records) != 1 or records[0].keys() != like.keys():
        raise BadReply("wrong keys")
    return {key: _read(records[0][key], own) for key, own in like.items()}


def _read(array: Array, like: np.ndarray) -> np.ndarray:
    """`Array.numpy` would allocate whatever the .npy header declares."""
    file = io.BytesIO(array.data)
    try:
        npy.read_magic(file)
        shape, fortran, dtype = npy.read_array_header_1_0(file)
    except Exception as error:  # The header is parsed as Python, and can fail in as many ways.
        raise BadReply("malformed array") from error
    if dtype != like.dtype:
        raise BadReply("wrong type")
    if shape != like.shape or len(array.data) - file.tell() != like.nbytes:
        raise BadReply("wrong shape")
    values = np.frombuffer(array.data, dtype, offset=file.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def median_metrics(replies: Sequence[Message]) -> MetricRecord:
    """The median of each number that most nodes reported."""
    columns = defaultdict(list)
    answered = [reply for reply in replies if not reply.has_error()]
    for reply in answered:
        records = reply.content.metric_records.values()
        for key, value in {k: v for record in records for k, v in record.items()}.items():
            if isinstance(value, int | float) and math.isfinite(value):
                columns[key].append(value)
    agreed = {key: values for key, values in columns.items() if 2 * len(values) > len(answered)}
    return MetricRecord({key: statistics.median(values) for key, values in agreed.items()})
