"""The source of a researcher's module of any length, of which `train` reaches nearly all."""

_START = '''
import json
import logging
import math
import random
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

logger = logging.getLogger(__name__)
DEVICE = torch.device("cpu")
EPSILON = 1e-6


@dataclass
class Config:
    name: str = "base"
    out: str = "runs"
    width: int = 8
    depth: int = 1
    heads: int = 2
    classes: int = 3
    batch: int = 2
    length: int = 4
    dropout: float = 0.1
    lr: float = 1e-3
    steps: int = 1
    seed: int = 0


class Meter:
    """A running mean."""

    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, n=1):
        self.total += value * n
        self.count += n

    @property
    def mean(self):
        return self.total / max(self.count, 1)


def seed_everything(seed):
    random.seed(seed)
    torch.manual_seed(seed)


def schedule(step, total, warm_up=10):
    if step < warm_up:
        return (step + 1) / warm_up
    return 0.5 * (1 + math.cos(math.pi * step / total))
'''

_TASK = '''

class Attention$(nn.Module):
    """Self-attention for task $."""

    def __init__(self, cfg):
        super().__init__()
        self.heads = cfg.heads
        self.qkv = nn.Linear(cfg.width, 3 * cfg.width)
        self.out = nn.Linear(cfg.width, cfg.width)
        self.drop = nn.Dropout(cfg.dropout)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(width // self.heads)
        mixed = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))


class Block$(nn.Module):
    """Attention and a feed-forward layer, each with a residual connection."""

    def __init__(self, cfg):
        super().__init__()
        self.norm = nn.LayerNorm(cfg.width)
        self.attention = Attention$(cfg)
        self.up = nn.Linear(cfg.width, 4 * cfg.width)
        self.down = nn.Linear(4 * cfg.width, cfg.width)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(F.gelu(self.up(x)))


class Head$(nn.Module):
    """Pools a sequence, and classifies it."""

    def __init__(self, cfg):
        super().__init__()
        self.blocks = nn.ModuleList([Block$(cfg) for _ in range(cfg.depth)])
        self.classify = nn.Linear(cfg.width, cfg.classes)
        nn.init.zeros_(self.classify.bias)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.classify(x.mean(dim=1))


def batch_$(cfg, augment=True):
    """Inputs and their labels."""
    x = torch.randn(cfg.batch, cfg.length, cfg.width, device=DEVICE)
    y = torch.randint(cfg.classes, (cfg.batch,), device=DEVICE)
    if augment and random.random() < 0.5:
        x = x + 0.0$ * torch.randn_like(x)
    return (x - x.mean()) / (x.std() + EPSILON), y


def loss_$(logits, y, gamma=2.0):
    """A focal loss, with smoothed labels."""
    each = F.cross_entropy(logits, y, reduction="none", label_smoothing=0.0$)
    weight = (1 - torch.exp(-each)) ** gamma
    return (weight * each).mean()


@torch.no_grad()
def score_$(head, cfg):
    """The accuracy on held-out batches."""
    head.eval()
    meter = Meter()
    for _ in range(2):
        x, y = batch_$(cfg, augment=False)
        right = head(x).argmax(dim=-1) == y
        meter.update(right.float().mean().item(), len(y))
    return meter.mean


def fit_$(cfg):
    """Train the head of task $, and report on it."""
    head = Head$(cfg).to(DEVICE)
    optimizer = torch.optim.AdamW(head.parameters(), lr=cfg.lr, weight_decay=0.0$)
    meter = Meter()
    for step in range(cfg.steps):
        for group in optimizer.param_groups:
            group["lr"] = cfg.lr * schedule(step, cfg.steps)
        x, y = batch_$(cfg)
        loss = loss_$(head(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        meter.update(loss.item())
    logger.debug("task $: %.3f", meter.mean)
    return {"loss": meter.mean, "accuracy": score_$(head, cfg)}


def describe_$(report):
    """For the notebook. Training does not call it."""
    return f"task $: {report['task $']['accuracy']:.1%}"
'''

_END = """

def train(cfg):
    seed_everything(cfg.seed)
    report = {}
$
    folder = Path(cfg.out) / cfg.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(json.dumps({"config": asdict(cfg), **report}))
    return report
"""


def source(lines: int) -> str:
    """At least that many."""
    tasks = range(1, 2 + (lines - (_START + _END).count("\n")) // (_TASK.count("\n") + 1))
    calls = "\n".join(f'    report["task {each}"] = fit_{each}(cfg)' for each in tasks)
    return "".join([_START, *(_TASK.replace("$", str(each)) for each in tasks), _END.replace("$", calls)])
