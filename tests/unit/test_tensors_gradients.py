"""Looking at a tensor that another thread trains. The fault is a crash, hence the subprocess."""

import subprocess
import sys

RACE = """
import sys, threading, time, torch
from gpucells.tensors import buffers

weight, found = torch.ones(4, requires_grad=True), 0

def train():
    while found < 2000:
        weight.sum().backward()
        weight.grad
        weight.grad = None

sys.setswitchinterval(1e-5)
(trainer := threading.Thread(target=train)).start()
while trainer.is_alive():
    for gradient in buffers.contents(weight):
        time.sleep(0)  # so that the trainer can finish freeing it
        found += buffers.memory_of(gradient)[2] == 16
    gradient = None
print(found >= 2000)
"""


def test_a_gradient_can_be_read_while_another_thread_clears_it():
    done = subprocess.run([sys.executable, "-c", RACE], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
