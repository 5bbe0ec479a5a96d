import psutil
import pytest

from jaxinfer.errors import JaxinferError
from jaxinfer.tools.bench.process import first_line, peak_memory_gib


def test_the_time_covers_what_comes_before_the_line():
    code = "import os, time; time.sleep(float(os.environ['PAUSE'])); print()"
    assert first_line(code, {"PAUSE": "0.2"})[1] >= 0.2


def test_a_failed_process_gives_no_figure():
    with pytest.raises(JaxinferError, match="no such model"):
        first_line("raise SystemExit('no such model')")


def test_peak_memory_is_in_gib():
    resident = psutil.Process().memory_info().rss
    assert 0.9 * resident <= peak_memory_gib() * 2**30 <= psutil.virtual_memory().total
