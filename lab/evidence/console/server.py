"""The web server behind `lab review`: Voilà, which shows a notebook's widgets as a page with no cells."""

import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from jupyter_server.serverapp import ServerApp
from nbformat import v4
from traitlets.config import Config

from lab.api import Store

CELL = f"""import os
from IPython.display import Javascript, display
from lab.evidence.console import Console
display(Javascript(filename={str(Path(__file__).with_name("page.js"))!r}), Console(os.environ["LAB_STORE"] or None))"""
PAGE = "/voila/render/review.ipynb"
# Voilà's page asks a public server for icons, which the console does not use.
OWN_CONTENT_ONLY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


def serve(location: str | None, *, port: int, open_browser: bool, announce: Callable[[str], None]) -> None:
    """Serve the console of a store, or with no location a demonstration, until the process is told to stop."""
    if location:
        Store(location, create=False)
    # The kernel starts in another folder. It is told through the environment, as a URL may hold a password.
    os.environ["LAB_STORE"] = str(Path(location).absolute()) if location and Path(location).is_dir() else location or ""

    with TemporaryDirectory(prefix="lab-review-") as folder:
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = v4.new_notebook(cells=[v4.new_code_cell(CELL)], metadata={"kernelspec": kernel})
        nbformat.write(notebook, Path(folder, "review.ipynb"))
        server = ServerApp.instance(config=Config({"ServerApp": {"jpserver_extensions": {"voila": True}}}))
        # Given as options, which outrank whatever the user's own Jupyter configuration says.
        options = {
            "ServerApp.ip": "127.0.0.1",
            "ServerApp.port": port,
            "ServerApp.port_retries": 0,
            "ServerApp.root_dir": folder,
            "ServerApp.base_url": "/",
            "ServerApp.default_url": PAGE,
            "ServerApp.allow_root": True,
            "ServerApp.allow_remote_access": False,
            "ServerApp.answer_yes": True,
            "ServerApp.open_browser": open_browser,
            "ServerApp.log_level": "ERROR",
            "ServerApp.tornado_settings": {"headers": {"Content-Security-Policy": OWN_CONTENT_ONLY}},
            "MappingKernelManager.cull_idle_timeout": 600,  # with no page connected: its browser was killed
            "KernelManager.transport": "ipc",  # any local user could listen to a kernel's output over TCP
            "KernelManager.ip": Path(folder, ".kernel"),
            "IdentityProvider.token": secrets.token_hex(24),
        }
        server.initialize([f"--{name}={value}" for name, value in options.items()], find_extensions=False)
        assert server.kernel_spec_manager
        server.kernel_spec_manager.kernel_dirs = []  # this very interpreter, whatever kernels the user has registered
        announce(f"http://127.0.0.1:{server.port}{PAGE}?token={server.identity_provider.token}")
        sys.stdout.flush()
        server.start()
