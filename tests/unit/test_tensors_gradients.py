"""Looking at a tensor that another thread trains. The fault is a crash, hence the subprocess."""

import subprocess
import sys

import pytest

RACE = """
import sys, threading, time, torch
from gpucells.tensors import buffers
from gpucells.tensors.gradients import gradients_of

weight, found = torch.ones(4, requires_grad=True), 0

def train():
    while found < 2000:
        weight.requires_grad_().sum().backward()
        weight.requires_grad_(sys.argv[1] == "trainable")
        weight.grad
        weight.grad = None

sys.setswitchinterval(1e-5)
(trainer := threading.Thread(target=train)).start()
while trainer.is_alive():
    for gradient in gradients_of([weight, weight]):
        time.sleep(0)  # so that the trainer can finish freeing it
        found += buffers.memory_of(gradient)[2] == 16
    gradient = None
print(found >= 2000)
"""


@pytest.mark.parametrize("weight", ["trainable", "frozen"])
def test_a_gradient_can_be_read_while_another_thread_clears_it(weight):
    done = subprocess.run([sys.executable, "-c", RACE, weight], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
