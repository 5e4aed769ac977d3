"""A server that keeps lines in a log, and its clients: small_server.py KIND serve|load|show PLACE PORT [FILE]

A request is a line of JSON. LOCK lasts as long as its connection, and ADD is synced before it is answered.
"""

import csv
import json
import os
import socket
import socketserver
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

kind, command, place, port, *files = sys.argv[1:]
log, lock = Path(place, "log"), threading.Lock()


def stored():
    lines = log.read_bytes().split(b"\n")
    batches = []
    for line in lines:
        with suppress(ValueError):  # an outage has torn it
            batches.append(json.loads(line))
    return batches


class Session(socketserver.StreamRequestHandler):
    def handle(self):
        with ExitStack() as held:
            for verb, rows in map(json.loads, self.rfile):
                if verb == "LOCK":
                    held.enter_context(lock)
                elif verb != "GET":
                    with log.open("ab", buffering=0) as file:
                        file.write(b"\n" + json.dumps([verb, rows]).encode())
                        if kind != "unsynced":
                            os.fsync(file.fileno())
                events = []
                for verb, rows in stored():
                    events = [] if verb == "CLEAR" else events + rows
                self.wfile.write(json.dumps(events).encode() + b"\n")


def connect():
    true_port = Path(place, "port").read_text() if kind == "bypass" and command == "load" else port
    stream = socket.create_connection(("127.0.0.1", int(true_port))).makefile("rwb")

    def ask(verb, rows=()):
        stream.write(json.dumps([verb, rows]).encode() + b"\n")
        stream.flush()
        if not (answer := stream.readline()):
            raise ConnectionError("the server hung up")
        return json.loads(answer)

    return ask


def load(rows, *, again=True):
    ask = connect()
    known = ask("GET" if kind in ("blind-retry", "no-lock") else "LOCK")
    new = [row for row in rows if row not in known]
    if kind == "reload":
        ask("CLEAR")
        new += known
    try:
        ask("ADD", new)
    except ConnectionError:
        if not again:
            raise
        connect()("ADD", new) if kind == "blind-retry" else load(rows, again=False)


if command == "serve":
    if kind == "broken":
        sys.exit("no licence")
    log.touch()
    os.fsync(os.open(place, os.O_RDONLY))
    Path(place, "port").write_text(port)
    socketserver.ThreadingTCPServer(("127.0.0.1", int(port)), Session).serve_forever()
elif command == "show":
    print(json.dumps({"versions": {"v1": {"events": connect()("GET")}}}))
else:
    with Path(files[0]).open(newline="", encoding="utf-8") as file:
        load([list(row) for row in dict.fromkeys(tuple(row[:3]) for row in list(csv.reader(file))[1:])])
