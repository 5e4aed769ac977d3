"""Private instances of the services, on loopback, with throwaway credentials. Each starts when it is first needed."""

import base64
import hmac
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest import mock
from urllib.parse import urlencode

from lab.errors import LabError

Kind = Literal["s3", "az"]
HOST = "127.0.0.1"
START_S = 90
LIBRARIES = ("distributed", "moto", "flask", "obstore", "pika", "psycopg")
# Settings that would point a client at something other than these instances.
FOREIGN = ("AWS_", "AZURE_", "AZURITE_", "PG", "RABBITMQ_", "ERL_", "MOTO_", "LAB_BROKER", "LAB_STORE")


def search_path() -> str:
    """Debian keeps the servers off PATH, where its `rabbitmq-server` is a wrapper for the system's own instance."""
    newest = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name), reverse=True)
    azurite = Path(sys.prefix, "azurite/node_modules/.bin")
    places = [*newest, "/usr/lib/rabbitmq/bin", azurite, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin"]
    return os.pathsep.join(map(str, places))


def programs() -> dict[str, str | None]:
    names = ("initdb", "postgres", "pgbouncer", "rabbitmq-server", "epmd", "node", "azurite-blob")
    return {name: shutil.which(name, path=search_path()) for name in names}


def missing(*needed: str) -> list[str]:
    """Of these programs and libraries; or of all."""
    absent = [name for name, path in programs().items() if not path] + [n for n in LIBRARIES if not find_spec(n)]
    return [name for name in absent if name in needed or not needed]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def unprivileged(folder: Path) -> dict[str, Any]:
    """Options that start a server as a user other than root, which PostgreSQL refuses. That user gets the folder."""
    if os.getuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in (folder, *folder.iterdir()):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@dataclass
class Server:
    command: Sequence[object]
    port: int
    folder: Path
    options: dict[str, Any] = field(default_factory=dict)
    answers: Callable[[], object] = lambda: None  # raises until the server is ready
    crash: signal.Signals = signal.SIGKILL
    process: subprocess.Popen[bytes] | None = None

    def start(self) -> "Server":
        if self.process:
            return self
        log, deadline = self.folder / "log", time.monotonic() + START_S
        with log.open("ab") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(list(map(str, self.command)), cwd=self.folder, **streams, **self.options)
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                socket.create_connection((HOST, self.port)).close()
                self.answers()
                return self
            time.sleep(0.1)
        self.stop()
        raise LabError(f"{self.folder.name} did not start: {log.read_text(errors='replace')[-2000:]}")

    def stop(self) -> None:
        """Without warning, as in a crash."""
        if self.process:
            self.process.send_signal(self.crash)
            self.process.wait()
            self.process = None


class Services:
    """While it is open, this process and its children have the environment that reaches these instances."""

    def __init__(self, *needed: str) -> None:
        if absent := missing(*needed):
            raise LabError(f"{', '.join(absent)} not installed; `make test-services` installs everything")
        self._programs, self._stack = programs(), ExitStack()
        # PostgreSQL may run as another user, who could not enter a private $TMPDIR.
        self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="lab-services-", dir="/tmp")))
        self._folder.chmod(0o711)
        self._servers: dict[str, Server] = {}
        self._key = secrets.token_bytes(32)
        self._password = f"p{secrets.token_hex(12)}"
        names = ("postgres", "pgbouncer", "s3", "az", "rabbitmq", "epmd", "erlang")
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
        self._stack.enter_context(mock.patch.dict(os.environ, inherited | self._environment(), clear=True))

    def __enter__(self) -> "Services":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def location(self, kind: Kind = "az", name: str | None = None, *, port: int | None = None) -> str:
        """The URL of a store that does not exist yet."""
        self.server("postgres")
        self.server(kind)
        name = name or f"s{secrets.token_hex(6)}"
        return (
            f"postgresql://lab@{HOST}:{port or self.ports['postgres']}/postgres?schema={name}&files={kind}://lab/{name}"
        )

    def broker(self) -> str:
        self.server("rabbitmq")
        return self._amqp()

    def server(self, name: str) -> Server:
        if name not in self._servers:
            (folder := self._folder / name).mkdir(mode=0o700)
            self._servers[name] = getattr(self, f"_{name}")(folder)
            self._stack.callback(self._servers[name].stop)
        return self._servers[name].start()

    def sql(self, statement: str) -> list[tuple[Any, ...]]:
        """Run statements as the database's owner."""
        import psycopg

        with psycopg.connect(host=HOST, port=self.ports["postgres"], user="lab", dbname="postgres") as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def signature(self, permissions: str) -> str:
        """An account SAS for Azurite."""
        fields = {"sp": permissions, "ss": "b", "srt": "sco", "se": "2100-01-01T00:00:00Z", "sv": "2019-12-12"}
        signed = "lab\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(**fields)
        return urlencode({**fields, "sig": base64.b64encode(hmac.digest(self._key, signed.encode(), "sha256"))})

    def _environment(self) -> dict[str, str]:
        return {
            "PGPASSWORD": self._password,
            "PGSSLMODE": "disable",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.ports['s3']}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ENDPOINT": f"http://{HOST}:{self.ports['az']}/lab",
            "AZURE_STORAGE_ACCOUNT_NAME": "lab",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(self._key).decode(),
            "AZURE_ALLOW_HTTP": "true",
            "PATH": search_path(),  # for subjects whose servers the fault bench starts
            **dict.fromkeys(("no_proxy", "NO_PROXY"), HOST),
        }

    def _amqp(self) -> str:
        return f"amqp://lab:{self._password}@{HOST}:{self.ports['rabbitmq']}/%2F"

    def _postgres(self, folder: Path) -> Server:
        (folder / "password").write_text(self._password)
        user = unprivileged(folder)
        create = "-D data -U lab --pwfile password --auth scram-sha-256 --encoding UTF8 --locale C --no-sync"
        made = subprocess.run([str(self._programs["initdb"]), *create.split()], cwd=folder, capture_output=True, **user)
        if made.returncode:
            raise LabError(f"initdb failed: {made.stderr.decode(errors='replace')}")
        port = self.ports["postgres"]
        command = [self._programs["postgres"], "-D", "data", "-h", HOST, "-p", port, "-k", "", "-N", 300]
        # SIGQUIT is its immediate shutdown: every process ends at once, and the next start replays the log.
        return Server(command, port, folder, user, lambda: self.sql("SELECT 1"), signal.SIGQUIT)

    def _pgbouncer(self, folder: Path) -> Server:
        """Transaction pooling over one session, which every client therefore shares."""
        port = self.ports["pgbouncer"]
        settings = {"listen_addr": HOST, "listen_port": port, "unix_socket_dir": "", "default_pool_size": 1}
        settings |= {"pool_mode": "transaction", "auth_type": "scram-sha-256", "auth_file": "users"}
        lines = ["[databases]", f"postgres = host={HOST} port={self.server('postgres').port}", "[pgbouncer]"]
        (folder / "settings.ini").write_text("\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items())]))
        (folder / "users").write_text(f'"lab" "{self._password}"')
        return Server([self._programs["pgbouncer"], "settings.ini"], port, folder, unprivileged(folder))

    def _s3(self, folder: Path) -> Server:
        command = [sys.executable, "-m", "moto.server", "--host", HOST, "--port", self.ports["s3"]]
        return Server(command, self.ports["s3"], folder, answers=lambda: self._put("s3", "/lab"))

    def _az(self, folder: Path) -> Server:
        port = self.ports["az"]
        command = [self._programs["azurite-blob"], "--blobHost", HOST, "--blobPort", port]
        command += ["--disableTelemetry", "--silent", "--skipApiVersionCheck", "--inMemoryPersistence"]
        environment = os.environ | {"AZURITE_ACCOUNTS": f"lab:{base64.b64encode(self._key).decode()}"}
        container = f"/lab/lab?restype=container&{self.signature('wc')}"
        return Server(command, port, folder, {"env": environment}, lambda: self._put("az", container))

    def _put(self, name: str, path: str) -> None:
        connection = HTTPConnection(HOST, self.ports[name], timeout=START_S)
        connection.request("PUT", path)
        status = connection.getresponse().status
        connection.close()
        if status >= 300:
            raise LabError(f"{name} answered {status}")

    def _epmd(self, folder: Path) -> Server:
        port = self.ports["epmd"]
        return Server([self._programs["epmd"], "-address", HOST, "-port", port], port, folder)

    def _rabbitmq(self, folder: Path) -> Server:
        import pika

        self.server("epmd")
        settings = f"listeners.tcp.1 = {HOST}:{self.ports['rabbitmq']}\ndefault_user = lab\n"
        (folder / "rabbitmq.conf").write_text(f"{settings}default_pass = {self._password}\n")
        (folder / "plugins").write_text("[].")
        own = {"CONFIG_FILE": "rabbitmq.conf", "CONF_ENV_FILE": "none", "ADVANCED_CONFIG_FILE": "none.config"}
        own |= {"ENABLED_PLUGINS_FILE": "plugins", "MNESIA_BASE": "data", "LOG_BASE": "logs"}
        environment = os.environ | {f"RABBITMQ_{name}": str(folder / value) for name, value in own.items()}
        environment |= {
            "HOME": str(folder),
            "RABBITMQ_NODENAME": "lab@localhost",
            "RABBITMQ_DIST_PORT": str(self.ports["erlang"]),
            "RUNNING_UNDER_SYSTEMD": "true",  # the script then becomes the server, so its id is the one to signal
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self.ports["epmd"]),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            "+sbwt none +sbwtdcpu none +sbwtdio none",
        }

        def answers() -> None:
            pika.Connection(pika.URLParameters(self._amqp())).close()

        return Server(
            [self._programs["rabbitmq-server"]], self.ports["rabbitmq"], folder, {"env": environment}, answers
        )


def dask(workers: int) -> Any:
    """A client of a new cluster of worker processes, each on one core. Closing it stops them."""
    from distributed import Client

    return Client(
        n_workers=workers,
        threads_per_worker=1,
        host=HOST,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{HOST}:0"},
        worker_dashboard_address=f"{HOST}:0",
        memory_limit=0,
        env={"POLARS_MAX_THREADS": "1"},
        silence_logs=100,
        set_as_default=False,
    )
