"""`--cache` on cells that use a tokenizer, a transformers model or a data set, or leave a progress bar."""

import importlib.util
import textwrap

import pytest

MODELS = """
import datasets, gpucells, os, tokenizers, torch, transformers, tqdm.notebook, tqdm.std
from sentence_transformers import SentenceTransformer
transformers.logging.disable_progress_bar()
words = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat sat on the mat dog".split()
tok = transformers.BertTokenizer({word: at for at, word in enumerate(words)}, model_max_length=16)
torch.manual_seed(0)
model = transformers.BertModel(transformers.BertConfig(
    vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
)).eval()
model.save_pretrained("tiny"), tok.save_pretrained("tiny")
encoder = SentenceTransformer("tiny")
language = transformers.GPT2LMHeadModel(transformers.GPT2Config(
    vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3, pad_token_id=0
)).eval()
texts = ["a cat sat", "the dog sat on the mat", "a mat", "a bird"]
rows = datasets.Dataset.from_dict({"text": texts})
if not os.path.exists("rows"):
    rows.save_to_disk("rows"), rows.save_to_disk("more")
saved = datasets.load_from_disk("rows")
def tokenize(batch):
    return tok(batch["text"], truncation=True, padding="max_length", max_length=6)
"""
CELLS = {
    "embed": """
        parts, pbar = [], tqdm.std.tqdm(range(0, 4, 2))
        model.eval().to("cpu")
        for at in pbar:
            batch = tok(texts[at : at + 2], padding=True, truncation=True, return_tensors="pt")
            with torch.no_grad():
                parts.append(model(**batch).last_hidden_state[:, 0])
        y = torch.cat(parts).tolist(), pbar.n
    """,
    "layers": """
        with torch.inference_mode(), tqdm.notebook.tqdm(total=1) as bar:
            out = model(**tok(texts, padding=True, return_tensors="pt"), output_hidden_states=True)
            bar.update()
        y = out.hidden_states[0].tolist(), bar.n
    """,
    "sentences": "y = encoder.encode(texts, show_progress_bar=True).tolist()",
    "generate": """
        prompt = tok(texts[0], return_tensors="pt", return_token_type_ids=False)
        y = language.generate(**prompt, max_new_tokens=2).tolist()
    """,
    "mapping": "mapped = rows.map(tokenize, batched=True); y = mapped[:]",
    "saved": "on_disk = saved.map(tokenize, batched=True); y = on_disk[:]",
    "loaded": "y = datasets.load_from_disk('more').map(tokenize, batched=True)[:]",
}
# A change, and the cells that must run again after it.
CHANGES = (
    ("texts[0] = 'a dog sat'", "embed sentences"),
    ("model.pooler.dense.bias.data += 1", "embed layers"),
    ("tok.add_tokens(['bird'])", "embed mapping"),
    ("tok.padding_side = 'left'", "embed mapping"),
    ("encoder.max_seq_length = 3", "sentences"),
    ("language.generation_config.repetition_penalty = 2.0", "generate"),
    ("rows = rows.select([1, 0])", "mapping"),
)


def run(kernel, body):
    """Whether it was a hit, its `y`, and why."""
    kernel.run(f"%%gputask job --cache --wait\n{textwrap.dedent(body).strip()}")
    return kernel.look("gpucells.task('job').cached, y, gpucells.task('job').why")


def store(kernel, body):
    hit, y, why = run(kernel, body)
    assert not hit and "Its results were stored" in why, why
    return y


def restore(kernel, body):
    hit, y, why = run(kernel, body)
    assert hit, why
    return y


def enter(kernel, folder):
    kernel.run(f"import gpucells, os\nos.chdir({str(folder)!r})")
    kernel.run(f"os.environ['GPUCELLS_CACHE_DIR'] = {str(folder / 'store')!r}")


@pytest.mark.slow
def test_cells_with_tokenizers_hit_after_a_restart_and_miss_after_a_change(kernels, tmp_path):
    if not importlib.util.find_spec("sentence_transformers"):
        pytest.skip("needs sentence-transformers")
    with kernels.lend(fresh=True) as kernel:
        enter(kernel, tmp_path)
        kernel.run(MODELS)
        stored = {name: store(kernel, body) for name, body in CELLS.items()}
        assert {name: restore(kernel, body) for name, body in CELLS.items()} == stored
        kernel.run("saved.map(lambda row: {'n': 1})")  # which leaves another file beside it

    with kernels.lend(fresh=True) as kernel:
        enter(kernel, tmp_path)
        kernel.run(MODELS)
        (tmp_path / "dog").mkdir()  # a word of the vocabulary names no folder
        assert {name: restore(kernel, body) for name, body in CELLS.items()} == stored
        assert kernel.look("pbar.n, bar.n, len(mapped), len(on_disk['input_ids'][0])") == (2, 1, 4, 6)
        for change, names in CHANGES:
            kernel.run(change)
            for name in names.split():
                store(kernel, CELLS[name])

        assert "`model` changed while it ran" in run(kernel, "model.train(); y = 0")[2]

        kernel.run("tok('a', padding='max_length', max_length=5); raw = tok.backend_tokenizer")
        direct = "y = len(raw.encode('a').ids)", "y = len(tok.backend_tokenizer.encode('a').ids)"
        assert [store(kernel, body) for body in direct] == [5, 5]
        kernel.run("tok('a', padding='max_length', max_length=7)")
        assert [store(kernel, body) for body in direct] == [7, 7]

        # The first release counted the last call's padding too.
        body = "y = tok('a', padding='max_length', max_length=7).input_ids"
        kernel.run("""
            from unittest import mock
            from gpucells.cache import leftovers
            as_released = mock.patch.dict(leftovers._BY_CLASS, clear=True)
            as_released.start();
        """)
        y = store(kernel, body)
        kernel.run("as_released.stop()")
        assert restore(kernel, body) == y


@pytest.mark.parametrize(
    ("body", "later", "expected"),
    [
        (
            "for y in (bar := tqdm([4, 5])): bar.set_postfix(y=y)",
            "bar.n, list(bar), '2/2' in str(bar)",
            (2, [4, 5], True),
        ),
        ("bar = tqdm(total=3); bar.update(y := 2);", "bar.n, bar.total, bar.close()", (2, 3, None)),
        ("bar = tqdm(n for n in (4, 5)); y = sum(bar)", "bar.n", 2),
    ],
    ids=["over a list", "left open", "over a generator"],
)
def test_a_bar_comes_back_with_its_counts(kernel, tmp_path, body, later, expected):
    pytest.importorskip("tqdm")
    enter(kernel, tmp_path)
    kernel.run("from tqdm.auto import tqdm")
    assert store(kernel, body) == restore(kernel, body)
    assert kernel.look(later) == expected


def test_a_bar_never_passes_for_one_whose_iterator_is_spent(kernel, tmp_path):
    pytest.importorskip("tqdm")
    enter(kernel, tmp_path)
    kernel.run("from tqdm import tqdm")
    assert "were not stored" in run(kernel, "bar = tqdm(n for n in (4, 5)); y = 0")[2]
    body = "bar = tqdm(n for n in (4, 5))\nfor y in bar: break"
    assert store(kernel, body) == restore(kernel, body)
    assert "came from the cache" in kernel.fail("list(bar)").error


def test_a_rich_progress_display_comes_back_with_its_tasks(kernel, tmp_path):
    pytest.importorskip("rich")
    enter(kernel, tmp_path)
    kernel.run("from rich.progress import Progress")
    body = "with Progress() as progress:\n    progress.advance(y := progress.add_task('rows', total=3), 2)"
    assert store(kernel, body) == restore(kernel, body)
    assert kernel.look("[(t.description, t.completed, t.total) for t in progress.tasks]") == [("rows", 2, 3)]
