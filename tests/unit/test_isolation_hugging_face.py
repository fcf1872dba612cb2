"""What transformers sets for the whole process, or in a tokenizer."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from gpucells.isolation.default_dtype import DefaultDtype
from gpucells.isolation.model_loading import isolate_loading
from gpucells.isolation.tokenizer_calls import lock_tokenizers
from gpucells.patching.patches import Patches

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

EXPRESSIONS = """
torch.empty(2).fill_(0.1); torch.randn(2); torch.normal(0.0, 1.0, (2,)); torch.tensor([0.1])
torch.tensor([1])
torch.full((2,), 0.1); torch.full((2,), 1); torch.arange(0, 1, 0.1); torch.arange(3); torch.linspace(0, 1, 7)
torch.arange(300, 309) / 7; 1 / torch.arange(1, 9); 3.3 ** torch.arange(5); torch.arange(5).exp()
torch.arange(3).float() / 7; torch.ones(1, dtype=torch.float32) * 2; torch.arange(2).to(torch.float32)
torch.Tensor(3).uniform_(); torch.Tensor([0.5]); torch.FloatTensor([0.1]); torch.nn.Linear(2, 2).weight
torch.where(torch.arange(2) > 0, 0.1, 0.0); torch.tensor(torch.ones(1, dtype=torch.float32).numpy())
torch.ones(1, dtype=torch.get_default_dtype()); torch.arange(2).type(torch.FloatTensor)"""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_threads_dtype_gives_what_the_processs_does(dtype):
    def values():
        torch.manual_seed(0)
        made = {text: eval(text) for text in EXPRESSIONS.strip().replace("\n", "; ").split("; ")}
        return {text: (each.dtype, each.tolist()) for text, each in made.items()}

    with DefaultDtype(torch).using(dtype):
        ours = values()
    torch.set_default_dtype(dtype)
    try:
        assert ours == values()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def patches():
    yield (made := Patches())
    made.undo()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "vit"])
def test_models_are_built_and_loaded_as_without_the_patches(transformers, patches, tmp_path, name, dtype):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    auto = transformers.AutoModelForSequenceClassification
    auto = transformers.AutoModelForImageClassification if name == "vit" else auto

    def tensors():
        torch.manual_seed(0)
        built = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(name, vocab_size=8, **sizes), dtype=dtype
        )
        built.save_pretrained(tmp_path)
        both = torch.nn.ModuleList([built, auto.from_pretrained(tmp_path)])  # with a new head
        found = [*both.named_parameters(), *both.named_buffers(), ("next", torch.rand(1))]
        return {key: (each.dtype, each.tolist()) for key, each in found}

    plain = tensors()
    isolate_loading(patches, lambda: True)

    assert tensors() == plain


@pytest.mark.parametrize("paused_in", ["__init__", "_init_weights"])
def test_a_load_changes_nothing_for_other_threads(transformers, patches, tmp_path, monkeypatch, paused_in):
    cls, config = (
        transformers.GPT2LMHeadModel,
        transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2),
    )
    cls(config).save_pretrained(tmp_path)
    isolate_loading(patches, lambda: True)
    weight, before = (
        cls.from_pretrained(tmp_path).lm_head.weight,
        (torch.nn.init.zeros_, torch.get_default_dtype),
    )
    barrier, method, resumed = threading.Barrier(2, timeout=30), getattr(cls, paused_in), threading.Event()

    def pause(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread() and not resumed.is_set():
            barrier.wait()
            barrier.wait()
            resumed.set()
        return method(*args, **kwargs)

    monkeypatch.setattr(cls, paused_in, pause)
    resized = {"n_embd": 4, "ignore_mismatched_sizes": True}  # so that it has weights to initialise
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(cls.from_pretrained, tmp_path, dtype=torch.bfloat16, **resized)
        barrier.wait()
        model = cls(config)
        torch.nn.init.zeros_(weight)
        dtype = (torch.arange(2) / 2).dtype
        barrier.wait()

    assert model.lm_head.weight is model.transformer.wte.weight and not weight.any()
    assert (dtype, model.dtype, loading.result().dtype) == (torch.float32, torch.float32, torch.bfloat16)
    assert before == (torch.nn.init.zeros_, torch.get_default_dtype)


@pytest.mark.parametrize("other", ["call", "tokenize", "hash", "fork"])
def test_nothing_gets_at_a_tokenizer_during_a_call(transformers, patches, monkeypatch, other):
    from datasets.fingerprint import Hasher
    from tokenizers import Tokenizer, models

    tok = transformers.TokenizersBackend(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), pad_token="a")
    lock_tokenizers(patches, lambda: (0, 0))
    attempts = {
        "call": lambda: tok("a"),
        "tokenize": lambda: tok.tokenize("a"),
        "hash": lambda: Hasher.hash(tok),
        "fork": lambda: os.waitpid(os.fork() or os._exit(0), 0),
    }
    configure, started, early = type(tok).set_truncation_and_padding, [], []

    def configure_and_pause(self, **settings):
        configure(self, **settings)
        if threading.current_thread() is threading.main_thread():
            started.append(pool.submit(attempts[other]))
            early.extend(wait(started, timeout=0.5).done)

    monkeypatch.setattr(type(tok), "set_truncation_and_padding", configure_and_pause)
    with ThreadPoolExecutor() as pool:
        assert tok("a", padding="max_length", max_length=3).input_ids == [0, 0, 0]

    assert started[0].result() and not early


def test_a_saved_tokenizer_has_the_settings_of_the_last_call_in_order(transformers, patches, tmp_path):
    from tokenizers import Tokenizer, models

    tok = transformers.TokenizersBackend(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), pad_token="a")
    cells = []
    lock_tokenizers(patches, lambda: (cells[-1], 0))
    for cell in (2, 1):
        cells.append(cell)
        tok("a", truncation=True, padding="max_length", max_length=cell + 4)

    for cell, length in ((1, 5), (3, 6)):
        cells.append(cell)
        tok.save_pretrained(tmp_path)
        saved = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        assert saved.truncation["max_length"] == saved.padding["length"] == length
