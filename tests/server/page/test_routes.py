"""The page's files and headers, without a browser."""

import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from ling_edge.server.page.routes import FOLDER, add_page

FILES = sorted(file for file in FOLDER.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def http():
    app = FastAPI()
    add_page(app)
    return TestClient(app)


def test_the_page_may_load_only_its_own_files_and_may_not_be_framed(http):
    response = http.get("/")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = dict(directive.split(" ", 1) for directive in response.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert set(policy.values()) == {"'none'", "'self'"}


def test_every_file_is_served(http):
    assert FOLDER / "main.js" in FILES
    for file in FILES:
        assert http.get(f"/page/{file.relative_to(FOLDER).as_posix()}").content == file.read_bytes()


@pytest.mark.parametrize("path", ["/page/", "/page/missing.js", "/page/%2e%2e/routes.py", "/page/views"])
def test_nothing_else_is_served(http, path):
    assert http.get(path).status_code == 404


def test_no_script_turns_a_string_into_markup():
    """Some browsers lack Trusted Types, which would refuse these at run time."""
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|setHTML|document\.write|DOMParser|\beval\b")
    assert [file.name for file in FILES if sinks.search(file.read_text(encoding="utf-8"))] == []
