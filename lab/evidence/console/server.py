"""The web server behind `lab review`."""

import json
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from jupyterlab.labapp import LabApp

from lab.api import Store
from lab.evidence import catalogue


def serve(location: str | None, *, port: int, open_browser: bool, announce: Callable[[str], None]) -> None:
    """Serve the console of a store, or with no location a demonstration, until the process is told to stop."""
    if location:
        Store(location, create=False)
    # The kernel starts in another folder. It is told through the environment, as a URL may hold a password.
    os.environ["LAB_STORE"] = str(Path(location).absolute()) if location and Path(location).is_dir() else location or ""

    with TemporaryDirectory(prefix="lab-review-") as folder:
        page = f"/doc/tree/{fresh_copy(Path(folder)).name}"
        # Given as options, which outrank whatever the user's own Jupyter configuration says.
        options = {
            "ServerApp.ip": "127.0.0.1",
            "ServerApp.port": port,
            "ServerApp.port_retries": 0,
            "ServerApp.root_dir": folder,
            "ServerApp.base_url": "/",
            "ServerApp.allow_root": True,
            "ServerApp.allow_remote_access": False,
            "ServerApp.terminals_enabled": False,
            "ServerApp.open_browser": open_browser,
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
        announce(url)
        sys.stdout.flush()
        server.start()


def fresh_copy(folder: Path) -> Path:
    """The installed notebook stays as it is, and no output of a review outlives the command."""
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
