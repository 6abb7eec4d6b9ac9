"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("build/release/*.md")) + sorted(
    ROOT.glob("build/release/docs/*.md")
)


def code_in(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


def run_script(parent, path):
    runpy.run_path(path, run_name="__main__")
    return "finished"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_in(page) and page.name != "gpu.md"],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run_as_one_script(page, start_child, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(code_in(page))
    # One page trains three agents.
    assert start_child(run_script, str(script)).receive(8 * PATIENCE) == "finished"


@pytest.mark.compat
@pytest.mark.parametrize(
    "page",
    [page for page in RELEASED_PAGES if code_in(page) and page.name != "gpu.md"],
    ids=lambda page: page.name,
)
def test_the_examples_of_the_last_release_still_run(page, start_child, tmp_path):
    test_the_examples_of_a_page_run_as_one_script(page, start_child, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text())
    assert {ROOT / path for path in linked} == set(ROOT.glob("docs/*.md"))


def quoted_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    return re.findall(r"`(.*?)`", " ".join(re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)))


@pytest.fixture(scope="module")
def sources():
    """All of the product's code, with the literals that a line break divides joined again."""
    folders = "base", "rpc", "tree", "batching", "src", "libtorch", "python", "cmake"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text() for path in paths if path.suffix in {".cc", ".h", ".py", ".cmake"}]
    return re.sub(r'"\n\s*f?"', "", "\n".join(texts))


@pytest.mark.parametrize("message", quoted_messages())
def test_troubleshooting_quotes_real_messages(message, sources):
    missing = [part for part in map(str.strip, message.split("…")) if part not in sources]
    assert not missing


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("remote_call.py", "{'a': tensor(3.), 'b': tensor(10)}\n"),
        ("batched_model.py", "{torch.Size([2])}\n{32: 2}\n"),
    ],
)
def test_the_example_programs_print_their_results(example, output, capsys):
    runpy.run_path(str(ROOT / "examples" / example))
    assert capsys.readouterr().out == output


def test_the_embedding_server_gives_the_unbatched_answers_with_less_padding():
    example = ROOT / "examples/embedding_server.py"
    command = [sys.executable, example, "--sentences=160", "--device=cpu"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    rows = {name: figures for name, *figures in map(str.split, run.stdout.splitlines()[1:])}
    padding = {name: int(figures[3].rstrip("%")) for name, figures in rows.items()}
    assert 0 == padding["unbatched"] < padding["length-grouped"] < padding["batched"]
    assert max(float(figures[4]) for figures in rows.values()) < 1e-4
