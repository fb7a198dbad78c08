"""HOSTS FOLDER COMMAND...: in new namespaces, serves a folder at the addresses of a hosts file."""

import fcntl
import socket
import struct
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SET_FLAGS, SET_ADDRESS, UP = 0x8914, 0x8916, 1


def main(hosts, folder, *command):
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
        for number, line in enumerate(Path(hosts).read_text().splitlines()):
            alias, packed = b"lo:%d" % number, socket.inet_aton(address := line.split()[0])
            fcntl.ioctl(control, SET_ADDRESS, struct.pack("16sH2x4s16x", alias, 2, packed))
            handler = partial(SimpleHTTPRequestHandler, directory=folder)
            server = ThreadingHTTPServer((address, 80), handler)
            threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
