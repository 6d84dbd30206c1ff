"""A step's inputs on their way from a data worker to its rank.

They can hold hundreds of megabytes of pixels. Inside a pickle, those would be copied several times, and the rank could
launch no kernel meanwhile, since unpickling holds the interpreter's lock. So large arrays follow the pickle instead.
"""

import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

LARGE_BYTES = 2**20


def send(pipe: Connection, value: object) -> None:
    large: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE_BYTES:
            return True
        large.append(buffer.raw())
        return False

    pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
    pipe.send((pickled, [len(buffer) for buffer in large]))
    with _socket_of(pipe) as stream:
        for buffer in large:
            stream.sendall(buffer)


def receive(pipe: Connection) -> Any:
    """Raises `EOFError` or `OSError` if the sender has ended."""
    pickled, sizes = pipe.recv()
    with _socket_of(pipe) as stream:
        large = [_read_exactly(stream, size) for size in sizes]
    return pickle.loads(pickled, buffers=large)


def _socket_of(pipe: Connection) -> socket.socket:
    """A two-way pipe is a pair of sockets."""
    stream = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    stream.setblocking(True)  # whatever default timeout a library has set
    return stream


def _read_exactly(stream: socket.socket, size: int) -> memoryview:
    buffer = np.empty(size, dtype=np.uint8).data  # a bytearray would first be filled with zeros, under the lock
    done = 0
    while done < size:
        count = stream.recv_into(buffer[done:], 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        done += count
    return buffer
