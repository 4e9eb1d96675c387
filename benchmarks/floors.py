"""Bare pyzmq: what any design with an encrypted broker in Python must pay."""

import contextlib
import functools
import multiprocessing
import os

import zmq


def _proxy(pipe, keys):
    context = zmq.Context(min(os.cpu_count(), 8))  # I/O threads, as many as the broker has
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    for socket in (front, back):
        socket.curve_server, socket.curve_secretkey = True, keys[1]
    pipe.send([socket.bind_to_random_port("tcp://127.0.0.1") for socket in (front, back)])
    while True:
        for source, _ in zmq.zmq_poll([(front, zmq.POLLIN), (back, zmq.POLLIN)], -1):
            (back if source is front else front).send_multipart(source.recv_multipart())


def _connect(context, port, keys):
    socket = context.socket(zmq.DEALER)
    socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = keys[0], *keys
    socket.connect(f"tcp://127.0.0.1:{port}")
    return socket


def _echo(port, keys):
    socket, name = _connect(zmq.Context(), port, keys), multiprocessing.current_process().name.encode()
    while True:
        socket.send_multipart([socket.recv_multipart()[0], name])


@contextlib.contextmanager
def echo_cluster(workers):
    """Gives a function that sends n small messages through a proxy, one to each worker in turn, and awaits them."""
    spawn = multiprocessing.get_context("spawn")
    keys = zmq.curve_keypair()
    ours, theirs = spawn.Pipe()
    processes = [spawn.Process(target=_proxy, args=(theirs, keys), daemon=True)]
    processes[0].start()
    front, back = ours.recv()
    for _ in range(workers):
        processes.append(spawn.Process(target=_echo, args=(back, keys), daemon=True))
        processes[-1].start()
    with zmq.Context() as context, _connect(context, front, keys) as socket:
        try:
            while len(set(_exchange(socket, workers, b""))) < workers:
                pass  # until all have connected
            yield functools.partial(_exchange, socket)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _exchange(socket, count, message=b"x"):
    for _ in range(count):
        socket.send(message)
    return [socket.recv() for _ in range(count)]
