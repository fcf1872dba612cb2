"""What each page of the manual takes for granted. `gate()` stands for work that takes long."""

from harness.manual import CPU, GPU, MIG

BASE = """
import copy, os, pathlib, subprocess, sys, torch, gpucells
from torch import nn
X = torch.ones(3)
def MLP(width): return nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
def train(model, X): return model(X).item()
def fit(lr): return lr * 2
def plot(*values): pass
def train_step():
    gate()
    return 0.5
def module(path, source):
    path = pathlib.Path(path).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    sys.path.insert(0, str(path.parent))
    __import__("importlib").invalidate_caches()
"""

SAME_RESULTS = """
os.mkdir("results")
class Client:
    def put(self, key, value): pass
    def get(self, key): pass
client, other_client, long_job = Client(), Client(), gate
"""

TROUBLESHOOTING = """
module("site-packages/audiolib.py", "import probe\\ndef resample(clip, rate): probe.gate()")
import audiolib
class Slow(nn.Linear):
    def forward(self, x):
        gate()
        return super().forward(x)
model, X_train, X_test, clip = Slow(3, 1), X + 1, X + 2, X + 3
"""

CACHE = """
module("images/cat.txt", "")
encoder, model = nn.Linear(3, 2), nn.Linear(3, 1)
def load(folder): return torch.ones(len(os.listdir(folder)), 3)
def train_one_epoch(model): model.bias.data += 1
"""

LIBRARIES = """
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.path.abspath("hf"))
module("utils.py", "def clean(rows): rows.remove(None)")

import timm

import lightning as L

import optuna, polars as pl, seaborn as sns
from datasets import Dataset

from peft import LoraConfig, get_peft_model

from sklearn.model_selection import KFold, cross_val_score
from sklearn.svm import SVC
from tokenizers import Tokenizer, models
from torch.utils.tensorboard import SummaryWriter
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
words = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8)
model = base = GPT2LMHeadModel(GPT2Config(vocab_size=2, n_embd=8, n_layer=1, n_head=1)).eval()
rows, texts = [1, None], ["a", "b"]
raw = Dataset.from_dict({"text": texts})
class LitModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1)
    def training_step(self, batch): return self.net(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(1, 3))
X, y, folds = [[0], [1]] * 2, [0, 1] * 2, KFold(2)
frame = pl.DataFrame({"label": ["a", "b"], "loss": [0.5, 0.25]})
"""

ON_A_GPU = """
batch = torch.ones(4)
images, paths, model = torch.zeros(4, 3).cuda(), list("abcd"), nn.Linear(3, 1).cuda().eval()
def features(batch): return batch.cuda()
def model_for(device): return nn.Linear(3, 1, device=device)
class my_extension:
    def smooth(x): x.copy_(x.clone())
"""

_OWN = {
    ("cache", CPU): CACHE,
    ("cuda", CPU): "model, batches, device = nn.Linear(3, 1), [X, X], gpucells.device()",
    ("cuda", GPU): ON_A_GPU,
    ("libraries", CPU): LIBRARIES,
    ("resources", GPU): ON_A_GPU,
    ("same-results", CPU): SAME_RESULTS,
    ("troubleshooting", CPU): TROUBLESHOOTING,
    ("troubleshooting", GPU): "def process(tensor): gate()",
    ("workers", CPU): "module('settings.py', 'RATE = 1')",
    ("workers", MIG): "images, encoder = X, torch.clone",
}


def setup(page: str, place: str) -> list[str]:
    """Cells. A blank line starts a new one, so that each heavy import has a time limit of its own."""
    return [BASE, *_OWN.get((page, place), "").split("\n\n")]
