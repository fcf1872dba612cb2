"""Reading the tensors that an autograd graph has saved."""

import threading

import pytest
import torch

from gpucells.cuda.memory import graphs


def sizes(loss):
    kept = graphs.kept_by([loss.grad_fn], set())
    return {each.numel() for each in kept if isinstance(each, torch.Tensor)}


def picked(weight, count):
    return weight[torch.zeros(count, dtype=torch.long)].sum()


def test_a_freed_tuple_of_saved_tensors_hides_no_other():
    weight = torch.ones(3, requires_grad=True)
    kept, freed = [picked(weight, 5), picked(weight, 11)], picked(weight, 7)
    freed.backward()
    assert sizes(kept[0] + freed + kept[1]) == {3, 5, 11}


def test_no_hook_of_the_users_runs():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.repeat(2), pytest.fail):
        loss = torch.ones(3, requires_grad=True).sin().sum()
    assert sizes(loss) == {3, 6}


def test_it_refuses_while_another_thread_is_in_a_backward_pass():
    meeting = threading.Barrier(2, timeout=30)
    loss = torch.ones(3, requires_grad=True).exp().sum()
    loss.register_hook(lambda gradient: (meeting.wait(), meeting.wait(), gradient)[2])
    thread = threading.Thread(target=loss.backward)
    thread.start()
    meeting.wait()
    try:
        with pytest.raises(graphs.BackwardPassRuns):
            sizes(loss)
    finally:
        meeting.wait()
        thread.join()
