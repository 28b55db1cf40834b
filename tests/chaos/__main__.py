"""`python -m tests.chaos REQUESTS`. It needs Linux."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import mkdtemp

from tests.chaos.trial import run_trial
from tests.chaos.workload import ResumingDeployment
from tests.support.deployment import Deployment
from tests.support.models import save_random_model

folder = Path(mkdtemp(prefix="baton-chaos-"))
print(f"The processes' logs go to {folder}")
os.environ["XDG_STATE_HOME"] = str(folder)
model, requests, console = save_random_model(folder / "model"), int(sys.argv[1]), sys.stdout
(folder / "reference").mkdir()
with (
    redirect_stdout(None),  # a deployment prints its logs when it ends
    Deployment(model, folder / "reference") as reference,
    ResumingDeployment(model, folder) as cluster,
    redirect_stdout(console),
):
    outcome = run_trial(cluster, reference.serve("--unified=1"), requests, distinct_requests=min(requests, 1000))

early, late = outcome.pss_bytes
for name, sizes in (("after a fifth of the requests", early), ("at the end", late)):
    print(f"PSS {name}: {sum(sizes) / 1e6:.0f} MB, the master's first: {[round(size / 1e6) for size in sizes]}")
assert abs(sum(late) / sum(early) - 1) <= 0.05
assert min(outcome.counts[name] for name in ("moves", "resumes", "tokens_loaded", "kv_copy_bytes")) >= requests // 2500
