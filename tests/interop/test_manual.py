import subprocess
import sys

import pytest

from tests.support.manual import PYTHON_CLIENTS, client_setup


@pytest.mark.parametrize("title", PYTHON_CLIENTS)
def test_each_clients_lines_in_the_manual_get_an_answer(title, cluster):
    code = client_setup(title, cluster.url)[1]
    assert "Paris" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
