"""The code in the docs and the examples runs, and the docs' links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
# Runs a page's blocks as one program that may `await` at its top level.
RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code, {"__name__": "builtins"}):
    asyncio.run(coroutine)
"""


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


# test_walk_throughs.py follows the pages that are named first-*.md.
WITH_CODE = [p for p in PAGES if any(b[0] == "python" for b in blocks(p)) and not p.name.startswith("first-")]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    """A block with a title is a file that the other blocks use."""
    program = []
    for language, title, code in blocks(page):
        if title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(code, encoding="utf-8")
            if language == "python" and not program and all(block[1] for block in blocks(page) if block[0] == "python"):
                program.append(f"import runpy; runpy.run_path({title!r})")
        elif language == "python":
            program.append(code)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    command = [sys.executable, "-c", RUNNER, page.name]
    run = subprocess.run(command, input="\n".join(program), cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")


def write_modules(page, folder):
    """Write a page's Python as a package in which each line keeps the number that it has in the page."""
    text = page.read_text(encoding="utf-8")
    found = [block for block in BLOCK.finditer(text) if block[1] == "python"]
    siblings = "|".join(block[2].removesuffix(".py").replace("/", ".") for block in found if block[2])
    package = "page_" + page.stem.replace("-", "_")
    modules = {"__init__.py": ""}
    for block in found:
        name, code = block[2] or "untitled.py", block[3]
        if siblings:  # Several pages have a notes.py, so each page imports from its own package.
            code = re.sub(rf"^from ({siblings}) import", rf"from {package}.\1 import", code, flags=re.MULTILINE)
        before = modules.get(name, "")
        modules[name] = before + "\n" * (text.count("\n", 0, block.start(3)) - before.count("\n")) + code
    for name, code in modules.items():
        (folder / package / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / package / name).write_text(code, encoding="utf-8")
    return package


@pytest.mark.timeout(900)
def test_the_code_of_all_pages_passes_mypy(tmp_path, pytestconfig):
    """Examples need no annotations, but the bodies of their functions are checked all the same."""
    packages = [write_modules(page, tmp_path) for page in PAGES]
    options = ["--config-file=", "--check-untyped-defs", "--disable-error-code=top-level-await"]
    # The package itself has a stricter run of its own, and Django ships no types.
    options += ["--follow-imports=silent", "--disable-error-code=import-untyped"]
    cache = f"--cache-dir={pytestconfig.cache.mkdir('mypy-docs')}"
    command = [sys.executable, "-m", "mypy", *options, cache, *packages]
    environment = {**os.environ, "MYPYPATH": str(ROOT / "src")}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    *lines, summary = run.stdout.splitlines() or [run.stderr]
    assert re.search(r"\d+ source files", summary), run.stdout + run.stderr
    # The pages use `async with` at their top level, as a notebook does, and mypy has no switch for that.
    errors = [line for line in lines if ": error:" in line and "outside async function" not in line]
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


@pytest.mark.parametrize(
    ("example", "said", "times"),
    [("demo.py", "purge:  Deleted.", 2), ("tasks.py", "Copied 4 files.", 1), ("skills.py", "30 days", 1)],
)
def test_an_example_runs(example, said, times, tmp_path):
    command = [sys.executable, ROOT / "examples" / example]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr, run.stdout.count(said)) == (0, "", times)
