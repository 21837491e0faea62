"""An earlier commit of manyheads, timed by its own `benchmarks/ours.py`. See ../speed.py."""

import json
import sys
from functools import partial
from pathlib import Path

job = json.loads(sys.argv[1])
tree = Path(sys.argv[2])
sys.path[:0] = [str(tree), str(tree / "benchmarks")]

import ours  # noqa: E402

from manyheads.config.loading import load_config  # noqa: E402
from manyheads.ranks.job import LocalJob  # noqa: E402
from manyheads.ranks.layout import Layout  # noqa: E402
from manyheads.workflow.stages import TRAINING_MODULES  # noqa: E402

assert Path(sys.modules["manyheads"].__file__).is_relative_to(tree)
work = partial(ours.training, load_config(Path(job["config"])), job["warm_up"], job["steps"], False)
print(json.dumps(LocalJob().on_ranks(work, Layout(*job["layout"]), TRAINING_MODULES)))
