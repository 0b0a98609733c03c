import pytest

from tests.samples import run_sample, samples
from tests.support import output

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("language", "code"), samples(needing="gpu"))
def test_a_sample_runs(tmp_path, language, code):
    print(output(run_sample(language, code, tmp_path)))
