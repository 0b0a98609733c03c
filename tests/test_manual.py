import re

import pytest

import gpuselect
from tests.samples import PAGES, ROOT, run_sample, samples
from tests.support import output


@pytest.mark.exhaustive
@pytest.mark.parametrize(("language", "code"), samples())
def test_a_sample_runs(machine, tmp_path, language, code):
    machine("dgx-a100")
    output(run_sample(language, code, tmp_path))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            prose = re.sub(r"(?s)```.*?```", "", target.read_text().lower())
            headings = re.findall(r"(?m)^#+ (.*)", prose)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_names_everything_public():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in gpuselect.__all__ if not re.search(rf"`{name}\b", page)] == []
