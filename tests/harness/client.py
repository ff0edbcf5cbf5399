"""The client of `forked.Launcher`. As an executable, it runs the command that it is linked as.

It forwards arguments, directory, environment and descriptors, but not signals or resource limits.
"""

import marshal
import os
import socket
import sys


def send_request(server_directory, descriptors, **request):
    """Run `request` and return its exit status and CPU seconds.

    `descriptors` maps each descriptor number in the command to an open descriptor of the caller.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"{server_directory}/socket")
        message = marshal.dumps((list(descriptors), request))
        socket.send_fds(connection, [message], descriptors.values())
        return marshal.loads(connection.recv(1024))


if __name__ == "__main__":
    server_directory, name = os.path.split(sys.argv[0])
    # Bash passes a process substitution as /dev/fd/N, counting down from 63.
    numbers = [0, 1, 2, *(n for n in map(int, os.listdir("/dev/fd")) if 48 <= n < 64)]  # noqa: PTH208
    status, _ = send_request(
        server_directory,
        {number: number for number in numbers},
        arguments=[name, *sys.argv[1:]],
        directory=os.getcwd(),  # noqa: PTH109 (importing pathlib would add to the start-up time)
        environment=dict(os.environ),
    )
    sys.exit(status if status >= 0 else 128 - status)
