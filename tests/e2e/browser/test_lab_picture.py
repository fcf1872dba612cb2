"""The scene in the README. To redraw it:

GPUCELLS_PICTURE=docs/images/jupyterlab.png pytest tests/e2e/browser/test_lab_picture.py
"""

import os

import pytest
from harness.machines import stand_in
from PIL import Image
from playwright.sync_api import expect

# The stand-in computes nothing, so these only take memory and time, and print made-up losses.
PROPS = """
import gpucells, time, torch
from probe import gate

def take(gib):
    return torch.empty(int(gib * 2**30), dtype=torch.uint8, device=gpucells.device())

def load_embeddings():
    time.sleep(1.2)
    return take(2)

def train(x, width):
    activations = take(width / 4096 + 1.5)
    take(0.8)
    print(f"epoch 7/20   loss {0.9 - width / 40000:.3f}")
    torch.cuda._sleep(60 * 10**9)
    gate()
    return width

def evaluate(*models):
    pass
"""


@pytest.mark.gpu
def test_the_scene_in_the_readme(lab, tmp_path):
    (lab.server.notebooks / "experiment.py").write_text(PROPS)
    lab.page.set_viewport_size({"width": 1120, "height": 640})
    notebook = lab.open(
        "%load_ext gpucells\nfrom experiment import evaluate, load_embeddings, train",
        "%%gputask data\nX = load_embeddings()",
        "%%gputask small --mem 4GiB --readonly X\nsmall = train(X, width=2048)",
        "%%gputask large --mem 10GiB --device cuda:1 --readonly X\nlarge = train(X, width=16384)",
        "%%gputask compare\nevaluate(small, large)",
        machine=stand_in("16384,16384"),
        name="train.ipynb",
    )
    lab.command("application:toggle-left-area")
    lab.command("gpucells:show-sidebar")
    notebook.run_all()
    notebook.until_shown(2, "epoch")
    notebook.until_shown(3, "epoch")
    states = lab.page.locator(".gpucells-badge .gpucells-state")
    expect(states).to_have_text(["done", "running", "running", "queued"])
    expect(notebook.cell(3).locator(".gpucells-facts")).to_contain_text(" GiB")
    expect(lab.page.locator(".gpucells-remark")).to_have_text(["runs small", "runs large"])

    if target := os.getenv("GPUCELLS_PICTURE"):
        notebook.select(0)
        lab.page.wait_for_timeout(5000)  # for the clocks to show something
        lab.screenshot(tmp_path / "full.png")
        Image.open(tmp_path / "full.png").convert("RGB").quantize(256).save(target, optimize=True)
