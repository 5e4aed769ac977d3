"""The command that opens the review console."""

import json
import os
import secrets
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from lab.cli._parts import Commands, command, open_store, print_json, say
from lab.errors import LabError


def register(commands: Commands) -> None:
    parser = command(commands, "review", review, store=False)
    default = "default: $LAB_STORE, or ./store, or if there is none a demonstration"
    parser.add_argument("--store", default=os.environ.get("LAB_STORE"), metavar="DIR", help=default)
    parser.add_argument("--port", type=int, default=0, help="default: any that is free")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def review(arguments: Namespace) -> None:
    """Open the review console in JupyterLab, on this machine only and behind a token."""
    if not 0 <= arguments.port < 2**16:
        raise LabError(f"a port is a number up to 65535, not {arguments.port}")
    arguments.store = arguments.store or ("store" if Path("store").is_dir() else "")
    if arguments.store:
        open_store(arguments)
    # The kernel starts in another folder. It is told through the environment, as a URL may hold a password.
    local = arguments.store and Path(arguments.store).is_dir()
    os.environ["LAB_STORE"] = str(Path(arguments.store).absolute()) if local else arguments.store

    from jupyterlab.labapp import LabApp

    with TemporaryDirectory(prefix="lab-review-") as folder:
        page = f"/doc/tree/{fresh_copy(Path(folder)).name}"
        # Given as options, which outrank whatever the user's own Jupyter configuration says.
        options = {
            "ServerApp.ip": "127.0.0.1",
            "ServerApp.port": arguments.port,
            "ServerApp.port_retries": 0,
            "ServerApp.root_dir": folder,
            "ServerApp.base_url": "/",
            "ServerApp.allow_root": True,
            "ServerApp.allow_remote_access": False,
            "ServerApp.terminals_enabled": False,
            "ServerApp.open_browser": not arguments.no_browser,
            "ServerApp.log_level": "ERROR",
            "KernelManager.transport": "ipc",  # any local user could listen to a kernel's output over TCP
            "KernelManager.ip": Path(folder, ".kernel"),
            "IdentityProvider.token": secrets.token_hex(24),
            "LabApp.default_url": page,
            "LabApp.log_level": "ERROR",
            "LabApp.news_url": None,
            "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "LabApp.extension_manager": "readonly",
            "LabApp.workspaces_dir": Path(folder, ".workspaces"),
            "LabApp.user_settings_dir": quiet_settings(Path(folder, ".settings")),
        }
        server = LabApp.initialize_server([f"--{name}={value}" for name, value in options.items()])
        url = f"http://127.0.0.1:{server.port}{page}?token={server.identity_provider.token}"
        if arguments.json:
            print_json({"url": url})
        else:
            say(f"Open this address, and choose Run > Run All Cells. Ctrl+C twice ends it.\n{url}")
            print(flush=True)
        server.start()


def fresh_copy(folder: Path) -> Path:
    """The installed notebook stays as it is, and no output of a review outlives the command."""
    from lab.evidence import catalogue

    notebook = json.loads(catalogue.installed()["review"].read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    (folder / "review.ipynb").write_text(json.dumps(notebook), encoding="utf-8")
    return folder / "review.ipynb"


def quiet_settings(folder: Path) -> Path:
    """Settings under which JupyterLab neither calls out nor asks whether it may."""
    plugins = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "extensionmanager-extension/plugin": {"enabled": False},
    }
    for plugin, settings in plugins.items():
        path = folder / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    return folder
