"""The descriptions of Hugging Face's libraries, against the libraries."""
# ruff: noqa: E501

import contextlib
import re
from pathlib import Path

import pytest
from harness.described import Trial, misspelt
from harness.hugging_face import SETUP

from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.objects import Kind

pytestmark = pytest.mark.slow

HELPERS = """
import accelerate, numpy as np
ids = lambda: torch.arange(4)[None]
rows = lambda: [{"input_ids": [2, 3], "labels": [1, 1]}, {"input_ids": [4], "labels": [0]}]
table = lambda: Dataset.from_dict({"text": list("abcd"), "label": [0, 1, 0, 1]})
new_lm = lambda: copy.deepcopy(lm)
optimizer = lambda: torch.optim.SGD([torch.ones(1, requires_grad=True)])
arguments = lambda: TrainingArguments("out", max_steps=1, disable_tqdm=True)
classifier = lambda: BertForSequenceClassification(bert_config())
trainer = lambda: Trainer(classifier(), arguments(), collator, encoded, encoded)
tuned.generate(ids(), max_new_tokens=1)  # the first leaves a method in it
tuned.save_pretrained("adapter"); words().save("words.json"); table().to_csv("table.csv"); table().save_to_disk("table")
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    pytest.importorskip("sentence_transformers")
    folder, namespace = tmp_path_factory.mktemp("files"), {}
    with contextlib.chdir(folder):
        exec(SETUP + HELPERS, namespace)
    return folder, namespace


@pytest.fixture
def trial(prepared):
    import datasets

    return Trial(*prepared, immutable=[datasets.table.Table, datasets.Value])


@pytest.mark.parametrize(
    ("package", "elsewhere"),
    [
        ("tokenizers", ""),
        ("datasets", "datasets.Features.*"),
        ("accelerate", ""),
        ("huggingface_hub", ""),
        ("safetensors", ""),
        ("sentence_transformers", ""),
        ("peft", "*.merge_and_unload *.unload"),  # through `__getattr__`
    ],
)
def test_every_name_exists(prepared, package, elsewhere):
    assert " ".join(misspelt(package, elsewhere)) == ""


def _methods_of_models(transformers):
    """Each class's name with each of its methods' names and text. Importing them all would take minutes."""
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for cls in re.sub(r'"""[\s\S]*?"""', "", file.read_text()).split("\nclass ")[1:]:
            for method in cls.split("\n    def ")[1:]:
                yield re.match(r"\w+", cls)[0], re.match(r"\w+", method)[0], method


def test_models_that_keep_state_or_change_their_configuration_are_listed(prepared):
    transformers, description = prepared[1]["transformers"], catalog.description("transformers")
    of_setup = (
        r"__init__|_?(set_|resize|tie|init|freeze|enable|disable|prune|unfreeze|apply|remove|reset|load)"
    )
    public, stateful, changers = set(dir(transformers)), set(), set()
    for cls, name, text in _methods_of_models(transformers):
        if name == "__init__" and re.search(r"\n +(self\.)?config\.[\w.]+ = ", text):
            changers |= set() if re.search(r" config = .*copy", text) else {cls} & public
        elif not re.match(of_setup, name) and re.search(r"\n +self\.\w+(\.data)? [-+*]?= ", text):
            stateful |= set() if re.search("Cache|InferenceSession|WindowLayer", cls) else {cls}
    listed = {name for name, entry in description.types.items() if entry.kind is Kind.STATEFUL}

    assert "Qwen2VLModel" in stateful and "BartForCausalLM" in changers
    assert {f"transformers.{cls}" for cls in stateful} - listed == set()
    assert [cls for cls in changers if catalog.function(f"transformers.{cls}").calls] == []
    assert misspelt("transformers", " ".join(f"transformers.{cls}" for cls in stateful)) == []


def test_transformers(trial):
    only = (
        "BertConfig GenerationConfig GPT2Config get_*schedule* DataCollator* default_data_collator set_seed"
    )
    samples = ["", "0", "tok", "rows()[:1]", "optimizer(), 1, 2", "'linear', optimizer(), 1, 2"]
    trial.functions("transformers", samples, only)
    trial.functions(
        "transformers", ["copy.deepcopy(BertModel(bert_config()).config)"], "BertModel BertForMaskedLM"
    )
    trial.methods("bert_config()", ["", "'bert'", "{'a': 1}"])
    trial.methods("new_lm()", ["", "'cpu'", "'lm'", "9"], skip="compile to_empty share_memory")
    trial.methods(
        "new_lm()", ["ids(), labels=ids()", "ids(), do_sample=True, max_new_tokens=2"], "forward generate"
    )
    for name in ("AutoModel", "AutoTokenizer", "AutoConfig"):
        trial.functions(f"transformers.{name}", ["'bert'"], "from_pretrained")
    texts = ["", "'a b'", "[2, 3]", "['a']", "rows()[:1]", "'lm'", "{'input_ids': [[2], [3, 4]]}"]
    trial.methods("tokenizer()", texts, "* __call__")
    trial.methods("tok('a b', return_tensors='pt')", ["", "0", "'cpu'"])
    for collator in ("DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorForLanguageModeling"):
        trial.methods(f"transformers.{collator}(tok)", ["rows()", "rows()[:1]"], "__call__")

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 70


def test_trainers(trial):
    trial.functions("transformers", ["'out'", "classifier(), arguments()"], "Trainer TrainingArguments")
    trial.methods("trainer()", ["", "encoded"], "train evaluate predict save_model save_state")
    trial.methods("accelerate.Accelerator()", ["", "ids()", "new_lm()", "new_lm(), 'out'"])

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 15


def test_datasets(trial):
    samples = ["", "1", "2, 0", "'label'", "'label', 'y'", "'torch'", "'new'", "seed=1", "lambda r: {'y': 1}"]
    trial.methods(
        "table()", [*samples, "'table.csv'", "'table'"], skip="from_csv from_json from_parquet from_text"
    )
    trial.methods(
        "table().train_test_split(0.5, seed=0)", samples, "map filter shuffle set_format with_format"
    )
    trial.functions("datasets", ["[table(), table()]", "'table'"], "concatenate_datasets load_from_disk")

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 30


def test_tokenizers(trial):
    trial.methods("words()", ["", "2", "'a'", "['a']", "[2]", "'words.json'"], skip="from_pretrained")

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 15


def test_peft(trial):
    trial.functions("peft", ["", "new_lm(), lora()", "new_lm()", "tuned"])
    samples = [
        "",
        "ids(), max_new_tokens=1",
        "ids(), labels=ids()",
        "'default'",
        "'other', lora()",
        "new_lm(), 'adapter'",
    ]
    trial.methods("copy.deepcopy(tuned)", samples, "*adapter* from_pretrained forward generate get_* save_*")

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 12


def test_sentence_transformers(trial):
    trial.methods(
        "embedder.eval()", ["", "texts", "np.eye(2), np.eye(2)"], "encode* similarity* get_*dimension"
    )
    trial.functions("sentence_transformers.util", ["torch.eye(2), torch.eye(2)", "torch.eye(2)"])

    assert "\n".join(trial.faults) == "" and len(trial.exercised) > 12


def test_safetensors(trial):
    trial.functions("safetensors.torch", ["{'a': ids()}", "{'a': ids()}, 'new'", "'lm/model.safetensors'"])

    assert "\n".join(trial.faults) == "" and len(trial.exercised) == 3
