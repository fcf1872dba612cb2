# ruff: noqa: N812, C408
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision import transforms as T

MEAN, STD = (0.5, 0.5, 0.5), (0.2, 0.2, 0.2)


class Pictures(Dataset):
    def __init__(self, frame, root, transform=None):
        self.frame, self.root, self.transform = frame.reset_index(drop=True), Path(root), transform

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        image = Image.open(self.root / row["name"]).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, torch.tensor(row["label"], dtype=torch.long)


class Table(Dataset):
    def __init__(self, features, labels):
        self.features = torch.as_tensor(features, dtype=torch.float32)
        self.labels = np.asarray(labels)

    def __len__(self):
        return self.features.shape[0]

    def __getitem__(self, index):
        return {"x": self.features[index], "y": int(self.labels[index])}


def collate(batch):
    xs = pad_sequence([item["x"] for item in batch], batch_first=True)
    return xs, torch.tensor([item["y"] for item in batch])


def transform(train):
    steps = [T.RandomCrop(8, padding=1), T.RandomHorizontalFlip()] if train else [T.Resize(8)]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def loaders(data, batch_size):
    train, valid = random_split(data, [0.8, 0.2], generator=torch.Generator().manual_seed(0))
    options = dict(batch_size=batch_size, collate_fn=collate, pin_memory=torch.cuda.is_available())
    return DataLoader(train, shuffle=True, **options), DataLoader(valid, **options)
