"""For --code: ends the engine's process if it opens a socket, starts a program or reads a model's file."""

import os
import sys


def forbid(event, arguments):
    reaches_out = event in ("socket.bind", "socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system")
    if reaches_out or (event in ("open", "os.listdir", "os.scandir") and "house-model" in str(arguments[0])):
        os.write(2, f"the replay did {event}{arguments}\n".encode())
        os._exit(9)


sys.addaudithook(forbid)
