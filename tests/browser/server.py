"""A Jupyter server on loopback, with folders and settings of its own."""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import psutil

REPOSITORY = Path(__file__).parents[2]
# Another environment's Python tries its JupyterLab, IPython and ipywidgets instead.
PYTHON = os.environ.get("NBTRAIN_JUPYTER_PYTHON", sys.executable)

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}


class Server:
    def __init__(self, home):
        self.root = home / "notebooks"
        self.root.mkdir()
        self.token = secrets.token_hex(16)
        self.log = home / "server.log"
        for name, settings in _SETTINGS.items():
            path = home / "settings" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(settings))
        self.environment = {
            **os.environ,
            "JUPYTER_CONFIG_DIR": str(home / "config"),
            "JUPYTER_DATA_DIR": str(home / "data"),
            "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
            "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
            "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
            "JUPYTER_TOKEN": self.token,
            "IPYTHONDIR": str(home / "ipython"),
            "PYTHONPATH": str(REPOSITORY),
            "OMP_NUM_THREADS": "1",
        }
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            f"--ServerApp.root_dir={self.root}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            # Each of these would have the server ask the internet.
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
        ]
        with self.log.open("w") as log:
            command = [PYTHON, "-m", "jupyterlab", *options]
            self._process = subprocess.Popen(
                command, cwd=self.root, env=self.environment, stdout=log, stderr=log
            )
        try:
            self._wait_until_it_answers(home / "runtime" / f"jpserver-{self._process.pid}.json")
        except BaseException:
            self.stop()
            raise

    def _wait_until_it_answers(self, info):
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                # The address is written before the server listens.
                self.url = json.loads(info.read_text())["url"].rstrip("/")
                self.call("GET", "status")
                return
            except (OSError, ValueError):
                time.sleep(0.1)
        raise RuntimeError(f"JupyterLab did not start:\n{self.log.read_text()}")

    def call(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def wait_until_idle(self, kernel):
        deadline = time.monotonic() + 30
        while self.call("GET", f"kernels/{kernel}")["execution_state"] == "busy":
            if time.monotonic() > deadline:
                self.call("POST", f"kernels/{kernel}/interrupt")
                return
            time.sleep(0.1)

    def write(self, name, cells):
        kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernelspec})
        notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(notebook, self.root / name)

    def stop(self):
        children = psutil.Process(self._process.pid).children(True) if self._process.poll() is None else []
        self._process.terminate()
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for child in psutil.wait_procs(children, timeout=3)[1]:
            child.kill()
