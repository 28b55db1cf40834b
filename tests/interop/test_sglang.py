import os
import re
import shlex
from typing import ClassVar

import httpx
import pytest

from tests.support.backend_suite import Suite, address_of

PROGRAM = os.environ.get("SGLANG")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="SGLang publishes no CPU package; name its program in SGLANG")


class TestSGLang(Suite):
    backend = "sglang"
    option: ClassVar = {"regex": "b{99}"}
    wrong_option: ClassVar = {"min_new_tokens": -1}

    @staticmethod
    def launch(model, folder):
        own = "--enable-metrics", "--decode-log-interval=1", *shlex.split(os.environ.get("SGLANG_ARGS", ""))
        return folder, [f"--backend-program={PROGRAM}", "--kv-tokens=65536", "--", *own]

    def work(self, engine):
        text = httpx.get(f"{address_of(engine)}/metrics", trust_env=False, follow_redirects=True).text
        patterns = r"num_running_reqs{.*}", r'realtime_tokens_total{.*mode="decode".*}'
        return [sum(map(float, re.findall(rf"^sglang:{each} (.*)", text, re.MULTILINE))) for each in patterns]
