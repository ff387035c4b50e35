"""Every Python example in the README and the docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

import nbtrain

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), flags=re.S | re.M)


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.S | re.M)


@pytest.mark.kernel
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_in_order(kernel, page):
    for example in examples(page):
        reply = kernel.run(example)
        assert reply.status == "ok", f"{example}\n{reply.traceback}{reply.stderr}"
        assert "was turned off" not in reply.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (page.parent / path) if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text_of(PAGES[0])] == []


@pytest.mark.parametrize(("package", "page"), [("", "api"), ("train", "toolkit"), ("distributed", "toolkit")])
def test_every_public_name_is_documented(package, page):
    names = (getattr(nbtrain, package) if package else nbtrain).__all__
    words = set(re.findall(r"\w+", text_of(ROOT / "docs" / f"{page}.md")))
    assert set(names) - words - {"__version__"} == set()
