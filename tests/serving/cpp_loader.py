"""Answers requests with TensorFlow's C++ loader, the one in TensorFlow Serving, through its C API.

It reads requests.pkl and writes answers.pkl, and never imports TensorFlow's Python package.
"""

import ctypes
import importlib.util
import pickle
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

STRING = 7  # This is TensorFlow's number for the type, whose cells take 24 bytes.
PACKAGE = Path(importlib.util.find_spec("tensorflow").origin).parent
LIBRARY = ctypes.CDLL(next(PACKAGE.glob("libtensorflow_cc.*")))


class Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


def call(name, *arguments, returns=c_void_p):
    function = getattr(LIBRARY, f"TF_{name}")
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def checked(name, *arguments):
    status = call("NewStatus")
    result = call(name, *arguments, status)
    if call("GetCode", status, returns=c_int):
        raise RuntimeError(call("Message", status, returns=c_char_p))
    return result


def array(kind, items):
    return (kind * len(items))(*items)


def ports(graph, names):
    parts = [name.encode().split(b":") for name in names]
    return array(Output, [(call("GraphOperationByName", graph, op), int(i)) for op, i in parts])


def tensor_of(proto):
    tensor = call("AllocateTensor", 1, array(c_int64, [0]), 1, c_size_t(0))
    checked("TensorFromProto", call("NewBufferFromString", proto, c_size_t(len(proto))), tensor)
    return tensor


def content_of(tensor):
    """Return the bytes of a tensor of numbers, or those of each string."""
    start = call("TensorData", tensor).value
    size = call("TensorByteSize", tensor, returns=c_size_t)
    if call("TensorType", tensor, returns=c_int) != STRING:
        return ctypes.string_at(start, size)
    count = call("TensorElementCount", tensor, returns=c_int64)
    return [
        ctypes.string_at(
            call("StringGetDataPointer", cell), call("StringGetSize", cell, returns=c_size_t)
        )
        for cell in (c_void_p(start + 24 * index) for index in range(count))
    ]


def answers(folder, requests):
    graph = call("NewGraph")
    options = [call("NewSessionOptions"), None, folder.encode(), array(c_char_p, [b"serve"]), 1]
    session = checked("LoadSessionFromSavedModel", *options, graph, None)
    for feeds, fetches in requests:
        values = array(c_void_p, [tensor_of(proto) for proto in feeds.values()])
        results = array(c_void_p, [None] * len(fetches))
        inputs = [ports(graph, feeds), values, len(feeds)]
        outputs = [ports(graph, fetches), results, len(fetches)]
        checked("SessionRun", session, None, *inputs, *outputs, None, 0, None)
        yield [content_of(c_void_p(result)) for result in results]


if __name__ == "__main__":
    by_folder = pickle.loads(Path("requests.pkl").read_bytes())
    found = [answer for each in by_folder.items() for answer in answers(*each)]
    Path("answers.pkl").write_bytes(pickle.dumps(found))
