"""The sweeps. Never imported: this source is a cell, and each run's own process executes it too."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

WARM_UP = 3  # steps before a capture

torch.manual_seed(0)
sequences, targets = torch.randn(64, 128, 32).cuda(), torch.randn(64, 10).cuda()
features = sequences[:, 0].contiguous()


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(32, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.gru(x)[0][:, -1])


def perceptron(width: int) -> nn.Module:
    hidden = nn.Linear(128 * 32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


# Initialised here, since hand-written threads would race for the generator.
perceptrons = [perceptron(128 * size) for size in range(1, 9)]
recurrents = [Recurrent(32 * size) for size in range(1, 9)]
small = [nn.Sequential(nn.Linear(32, 32 * size), nn.ReLU(), nn.Linear(32 * size, 10)) for size in range(1, 9)]


def fit(initial: nn.Module, inputs: Tensor, steps: int) -> float:
    model = copy.deepcopy(initial).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return loss.item()


def capture(initial: nn.Module, side: Any) -> tuple[Any, Tensor, nn.Module]:
    """One step as a graph, its loss, and the model, which must outlive the graph."""
    model = copy.deepcopy(initial).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    return graph, loss, model


def fit_graphed(initial: nn.Module, steps: int) -> float:
    graph, loss, _model = capture(initial, torch.cuda.Stream())
    for _ in range(steps - WARM_UP):
        graph.replay()
    return loss.item()
