"""One Chromium, one Jupyter server and one warm kernel for all the browser tests."""

import itertools

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.pages import Notebook, Watch, launch_chromium
from tests.browser.server import Server

_numbers = itertools.count()


# Playwright runs an event loop in this thread, which must be gone before other tests start theirs.
@pytest.fixture(scope="module")
def context():
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        yield browser.new_context(viewport={"width": 1300, "height": 1700})
        browser.close()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("jupyter"))
    yield started
    started.stop()


@pytest.fixture
def watch(context):
    """A new page. Whatever a test does in it, the console has no errors and no request leaves the machine."""
    watched = Watch(context.new_page())
    yield watched
    errors, outside = list(watched.errors), list(watched.outside)
    watched.page.close()
    assert not errors
    assert not outside


@pytest.fixture
def page(watch):
    return watch.page


@pytest.fixture(scope="session")
def _kernel_id(server):
    return server.call("POST", "kernels", {"name": "python3"})["id"]


@pytest.fixture
def open_notebook(page, server, _kernel_id):
    """Opens a new notebook with these cells. They share a kernel, which saves importing torch for each."""

    def open_with(*cells, app="lab"):
        name = f"test{next(_numbers)}.ipynb"
        server.write(name, cells)
        session = {"path": name, "name": name, "type": "notebook", "kernel": {"id": _kernel_id}}
        server.call("POST", "sessions", session)
        notebook = Notebook(page, server, name, app=app)
        notebook.wait_for_kernel()
        return notebook

    stop = server.root / "stop"
    stop.unlink(missing_ok=True)
    yield open_with
    stop.touch()
    server.wait_until_idle(_kernel_id)
