"""The dashboard of a run that has recovered, as a real TensorBoard shows it in a real browser."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright
from support.harness import Command, at_step, manyheads

pytestmark = pytest.mark.e2e

# The tags of which each chart has drawn points.
DRAWN = """card => {
    const sets = card.$.loader.$.chart._chart?.datasets ?? [];
    return sets.filter(set => set.data().length).map(set => set.metadata().name);
}"""


def test_after_a_recovery_no_panel_is_empty_and_the_loss_has_a_mark(small):
    browser = shutil.which("chromium")
    if not (browser or os.environ.get("MANYHEADS_REQUIRE_SLURM")):
        pytest.skip("chromium is not installed")
    settings = ("run_dir=run", "train.validate_every=10", "train.layer_norms_every=5")
    dying = at_step(lambda _, step: step.number == 13 and os.kill(os.getpid(), signal.SIGKILL))
    assert Command("train", small, *settings, before=dying).finish().code == 1
    manyheads("train", small, *settings)

    command = [sys.executable, "-m", "tensorboard.main", "--logdir=run", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            page = playwright.chromium.launch(executable_path=browser).new_page()
            page.route(lambda url: not url.startswith(address), lambda route: route.abort())
            page.set_viewport_size({"width": 1500, "height": 4200})
            page.goto(f"{address}#custom_scalars")
            cards = page.locator("tf-custom-scalar-multi-line-chart-card")
            cards.first.wait_for()
            for _ in range(100):
                drawn = {
                    card.locator(".heading-label.name").first.inner_text(): card.evaluate(DRAWN) for card in cards.all()
                }
                if all(drawn.values()):
                    break
                page.wait_for_timeout(300)
            page.screenshot(path="dashboard.png")
        finally:
            server.terminate()
    assert [title for title, tags in drawn.items() if not tags] == [] and len(drawn) >= 20
    assert any("recovery/1" in tag for tag in drawn["Loss, with a mark at each recovery"])
