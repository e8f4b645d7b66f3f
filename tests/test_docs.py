"""The ```python blocks of the README and the docs run, each page's in order. One that cannot is fenced ```py."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = {
    str(path.relative_to(ROOT)): text
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if "```python" in (text := path.read_text(encoding="utf-8"))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(page, server, client, tmp_path, monkeypatch):
    text = PAGES[page].replace("localhost:50051", server.target)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    assert not any("Client()" in block[2] for block in blocks), "name the target, or the example misses the test server"
    monkeypatch.chdir(tmp_path)
    namespace, others = {"__name__": "__main__"}, {model.name for model in client.models()}
    try:
        for block in blocks:
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback points into the page
            exec(compile(lines_above + textwrap.dedent(block[2]), ROOT / page, "exec"), namespace)
    finally:
        for model in client.models():
            if model.name not in others:
                client.delete_model(model.name)
