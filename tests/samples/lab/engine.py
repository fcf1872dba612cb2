import argparse
import copy
import json
import logging
import math
import os
import random
import time
from collections import defaultdict, deque
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from .nets import build

logger = logging.getLogger(__name__)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Config:
    name: str = "base"
    model: str = "mlp"
    out: str = "runs"
    lr: float = 1e-3
    epochs: int = 2
    seed: int = 0
    amp: bool = False
    betas: list = field(default_factory=lambda: [0.9, 0.99])

    @property
    def folder(self):
        return Path(self.out) / self.name


def parse(argv):
    parser = argparse.ArgumentParser(description="train")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--amp", action="store_true")
    return parser.parse_args(argv)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)


@contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    logger.info("%s took %.1f s", name, time.perf_counter() - start)


class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.sum, self.count, self.recent = 0.0, 0, deque(maxlen=20)

    def update(self, value, n=1):
        self.recent.append(value)
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / max(self.count, 1)

    def __str__(self):
        return f"{self.avg:.3f}"


class EarlyStopping:
    def __init__(self, patience=3):
        self.patience, self.best, self.bad, self.state = patience, math.inf, 0, None

    def __call__(self, loss, model):
        if loss < self.best:
            self.best, self.bad = loss, 0
            self.state = {k: v.detach().cpu().clone() for k, v in model.state_dict().items()}
        else:
            self.bad += 1
        return self.bad >= self.patience


class EMA:
    def __init__(self, model, decay=0.99):
        self.module, self.decay = copy.deepcopy(model).eval(), decay
        for p in self.module.parameters():
            p.requires_grad_(False)

    @torch.no_grad()
    def update(self, model):
        for ours, theirs in zip(self.module.state_dict().values(), model.state_dict().values(), strict=True):
            if ours.dtype.is_floating_point:
                ours.mul_(self.decay).add_(theirs.detach(), alpha=1 - self.decay)


def accuracy(output, target, topk=(1,)):
    _, pred = output.topk(max(topk), 1, True, True)
    correct = pred.t().eq(target.view(1, -1).expand_as(pred.t()))
    return [correct[:k].reshape(-1).float().sum(0, keepdim=True).mul_(100.0 / target.size(0)) for k in topk]


@torch.inference_mode()
def evaluate(model, loader, criterion=None):
    model.eval()
    criterion = criterion or nn.CrossEntropyLoss()
    meters = defaultdict(Meter)
    for x, y in loader:
        x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE)
        out = model(x)
        meters["loss"].update(criterion(out, y).item(), len(x))
        meters["top1"].update(accuracy(out, y)[0].item(), len(x))
    return {name: meter.avg for name, meter in meters.items()}


class Trainer:
    def __init__(self, config, model=None):
        self.config = config
        self.model = (model or build(config.model)).to(DEVICE)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=config.lr, betas=tuple(config.betas))
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda s: min(1, (s + 1) / 10))
        self.scaler = torch.amp.GradScaler(enabled=config.amp)
        self.ema, self.stopper, self.history = EMA(self.model), EarlyStopping(), []

    def epoch(self, loader):
        self.model.train()
        meter = Meter()
        bar = tqdm(enumerate(loader), total=len(loader), leave=False)
        for _, batch in bar:
            x, y = (t.to(DEVICE) for t in batch)
            with torch.autocast(DEVICE.type) if self.config.amp else nullcontext():
                loss = self.criterion(self.model(x), y)
            self.optimizer.zero_grad(set_to_none=True)
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.ema.update(self.model)
            meter.update(loss.item(), x.size(0))
            bar.set_postfix(loss=f"{meter.avg:.3f}", lr=self.scheduler.get_last_lr()[0])
        return meter.avg

    def fit(self, train, valid):
        for epoch in range(self.config.epochs):
            with timed(f"epoch {epoch}"):
                loss = self.epoch(train)
            scores = evaluate(self.ema.module, valid, self.criterion)
            self.history.append({"epoch": epoch, "train": loss, **scores})
            if self.stopper(scores["loss"], self.model):
                break
        self.model.load_state_dict(self.stopper.state)
        return self.history

    def save(self):
        folder = self.config.folder
        folder.mkdir(parents=True, exist_ok=True)
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state, folder / "last.tmp")
        os.replace(folder / "last.tmp", folder / "last.pt")
        (folder / "config.json").write_text(json.dumps(asdict(self.config), indent=2))
        with open(os.path.join(folder, "history.json"), "w") as file:
            json.dump(self.history, file)


def run(config, train, valid):
    seed_everything(config.seed)
    trainer = Trainer(config)
    history = trainer.fit(train, valid)
    trainer.save()
    return history
