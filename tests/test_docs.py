import re

import pytest

import ckptmgr
from tests.helpers import REPO, run_python

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readmes_loop_trains_and_then_resumes(tmp_path):
    runs = []
    for _ in range(2):
        result = run_python(snippets(PAGES[0])[0], cwd=tmp_path)
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
        runs.append(ckptmgr.list_checkpoints(tmp_path / "runs/first"))
    assert [info.number for info in runs[0]] == [7, 8, 9]
    assert runs[0] == runs[1]


@pytest.mark.parametrize("code", [code for page in PAGES[1:] for code in snippets(page)], ids=len)
def test_the_code_in_the_manual_runs(tmp_path, code):
    result = run_python(code, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
