"""The manual: its tutorial runs, its API reference is whole, and its links lead somewhere."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import selfcond
from selfcond.cli import COMMANDS
from tests.test_public_names import DOTTED, PUBLIC

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.S)


@pytest.mark.pretrained
def test_the_tutorial(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    blocks = re.findall(r"```sh\n(.*?)\n```", read(ROOT / "docs" / "tutorial.md"), re.S)
    prompted, steer, generate, evaluate, serve, ask = blocks
    model = re.match(r"MODEL=(\S+)", prompted)[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = {"shell": True, "text": True, "cwd": tmp_path, "env": os.environ | {"MODEL": model, "PATH": path}}

    def run(command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **shell).stdout

    assert run(prompted).count("Reply") == 3
    run(steer)
    texts = run(generate)
    run(evaluate)
    measures = json.loads((tmp_path / "short.json").read_text())
    assert measures["steered"]["presence"]["low"] > measures["plain"]["presence"]["high"]
    assert not measures["prompt_is_better"]
    with subprocess.Popen(f"exec {serve} --port {port}", stderr=subprocess.PIPE, **shell) as server:
        try:
            assert any("serving" in line for line in server.stderr)
            (choice,) = json.loads(run(ask.replace(":8000", f":{port}")))["choices"]
        finally:
            server.terminate()
    reply = choice["message"]["content"]
    assert reply.strip() and " ".join(reply.split()) in " ".join(texts.split())


def test_the_api_reference_has_every_public_name_and_its_calls_exist():
    page = prose(ROOT / "docs" / "reference.md").split("\n## Python API\n")[1].split("\n## ")[0]
    assert not set(PUBLIC) - set(re.findall(r"`(\w+)[(`]", page))
    calls = re.findall(r"^\| `\w+` \| `(\w+)[`.]", page.split("## A whole command")[1], re.M)
    assert len(calls) == len(COMMANDS)
    assert all(callable(getattr(selfcond, name)) for name in calls)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name
)
def test_the_docs_show_only_flat_names(page):
    assert not re.search(DOTTED, read(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}, path
