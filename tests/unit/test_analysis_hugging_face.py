"""Which cells that use Hugging Face's libraries are ordered, and for what."""
# ruff: noqa: E501

import pytest
from harness.hugging_face import SETUP
from harness.tracing import Tracing

pytestmark = pytest.mark.slow

MORE = """
import numpy as np
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoConfig, BartConfig, BartForCausalLM, LlamaConfig, LlamaModel, TrainerCallback
x, shared_lora, batch = torch.arange(4)[None], lora(), tok(texts, padding=True, return_tensors="pt")
loader = DataLoader(encoded.remove_columns("text"), batch_size=2, collate_fn=collator)
classifier = BertForSequenceClassification(bert_config())
trainer = Trainer(classifier, TrainingArguments("live"), collator, encoded, processing_class=tok)
other = Trainer(BertModel(bert_config()), TrainingArguments("other"), collator, encoded, processing_class=tok)
exact = TrainingArguments("exact", full_determinism=True)
masking, seeded = DataCollatorForLanguageModeling(tok), DataCollatorForLanguageModeling(tok, seed=1)
bart, in_training = BartConfig(), SentenceTransformer("bert").train()
rope = {"rope_type": "dynamic", "factor": 2.0}
llama = LlamaModel(LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                               num_attention_heads=2, rope_parameters=rope)).eval()
def accuracy(prediction):
    logits, labels = prediction
    return {"accuracy": (np.argmax(logits, axis=-1) == labels).mean()}
"""
TRAIN = """
model = AutoModelForSequenceClassification.from_pretrained("bert", num_labels=2)
args = TrainingArguments(output_dir="{}", eval_strategy="epoch")
t = Trainer(model=model, args=args, train_dataset=encoded, eval_dataset=encoded, data_collator=collator,
            processing_class=tok, compute_metrics=accuracy)
t.train()
print(t.evaluate(), t.predict(encoded).predictions.argmax(-1), t.state.log_history)
t.save_model()
"""
LOOP = """
model = AutoModelForSequenceClassification.from_pretrained("bert").to("cpu")
opt = torch.optim.AdamW(model.parameters())
schedule = get_scheduler("linear", optimizer=opt, num_warmup_steps=0, num_training_steps=2)
model.train()
for b in loader:
    b = {k: v.to("cpu") for k, v in b.items()}
    loss = model(**b).loss
    loss.backward(); opt.step(); schedule.step(); opt.zero_grad()
"""
ACCELERATED = """
acc, model = Accelerator(), BertForSequenceClassification(bert_config())
model, opt, batches = acc.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for b in batches:
    with acc.accumulate(model):
        acc.backward(model(**b).loss); opt.step(); opt.zero_grad()
"""
TUNE = """
model = get_peft_model(copy.deepcopy(lm), {})
model.print_trainable_parameters()
opt = torch.optim.AdamW(model.parameters()); model.train()
model(x, labels=x).loss.backward(); opt.step()
"""
LOAD = "AutoModel.from_pretrained('bert')"

OVERLAP = [
    "with torch.no_grad(): y = lm(**tok(texts, padding=True, return_tensors='pt').to('cpu')).logits.argmax(-1)",
    "with torch.inference_mode(): y = lm(**batch, output_hidden_states=True).hidden_states[-1].mean(1)",
    "lm.eval()\nwith torch.no_grad(): y = lm.transformer(x).last_hidden_state",
    "with torch.no_grad():\n for b in loader: tuned(**b).logits.sum().item()",
    "print(tok.decode(lm.generate(**batch, max_new_tokens=2, pad_token_id=tok.pad_token_id)[0]))",
    "tok.batch_decode(tuned.generate(x, do_sample=True), skip_special_tokens=True)",
    "e = embedder.encode(texts); util.cos_sim(e, e); embedder.similarity(e, e)",
    "print(classify(texts)[0]['label'])",
    "p = pipeline('text-generation', model='lm'); p('a b', max_new_tokens=2)",
    "t = AutoTokenizer.from_pretrained('lm'); t.pad_token = t.eos_token; t(texts)['input_ids']",
    "m = AutoModelForCausalLM.from_pretrained('lm', dtype=torch.bfloat16).eval(); m.generate(x)",
    "m = GPT2LMHeadModel.from_pretrained('lm'); m.config.use_cache = False; m(x, labels=x).loss.backward()",
    "m = BertModel(config); m.train(); o = torch.optim.SGD(m.parameters()); m(x)[0].sum().backward(); o.step()",
    "AutoModel.from_config(config); AutoConfig.from_pretrained('bert', num_labels=3)",
    "d = ds.map(tokenize, batched=True).filter(lambda r: r['label'] > 0).shuffle(seed=0).train_test_split(0.5)\n"
    "d.set_format('torch'); d['train'].select(range(1))",
    "print(lm.config.n_layer, lm.device, lm.num_parameters()); tuned.eval(); {k: v.to(lm.device) for k, v in batch.items()}",
    "lm.generate(batch['input_ids'].to('cpu'))",
    "masking([batch['input_ids'][0]])",
    "PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained('lm'), 'lm').merge_and_unload().generate(x)",
    LOOP,
    TUNE.format("lora()"),
    (TRAIN.format("a"), LOAD),
    (TRAIN.format("a"), LOOP),
    ("trainer.train()", LOAD),
    (ACCELERATED, LOAD),
    (LOOP, "AutoModel.from_pretrained('someone/on-the-hub')"),
]
ORDERED = [
    ("lm(x, labels=x).loss.backward()", "lm.generate(x)", "CHANGES lm"),
    ("tok.add_tokens(['g'])", "tok(texts)", "CHANGES tok"),
    ("tok.backend_tokenizer.encode('a b').ids", "tok(texts, truncation=True)", "CHANGES tok"),
    ("tok(texts, padding=True)", "tok._tokenizer.padding", "USES tok"),
    ("tok.padding_side = 'left'", "collator([])", "CHANGES collator"),
    ("lm.resize_token_embeddings(9)", "lm.generate(x)", "CHANGES lm"),
    ("lm.generate(x, cache_implementation='static')", "lm.generate(x)", "CHANGES lm"),
    ("with torch.no_grad(): llama(x)", "with torch.no_grad(): llama(x)", "CHANGES llama"),
    ("with tuned.disable_adapter(): pass", "tuned.generate(x)", "CHANGES tuned"),
    ("in_training.encode(texts)", "copy.deepcopy(in_training)", "CHANGES in_training"),
    ("batch.to('cpu')", "lm.generate(**batch)", "CHANGES batch"),
    ("seeded([])", "DataLoader([], collate_fn=seeded)", "CHANGES seeded"),
    ("ds.set_format('torch')", "ds[0]", "CHANGES ds"),
    ("BartForCausalLM(bart)", "bart.is_decoder", "CHANGES bart"),
    ("AutoModelForCausalLM.from_config(bart)", "bart.is_decoder", "CHANGES bart"),
    (TUNE.format("shared_lora"), TUNE.format("shared_lora"), "CHANGES shared_lora"),
    ("trainer.train()", "classifier.state_dict()", "CHANGES classifier"),
    ("trainer.train()", "AutoModel.from_pretrained('live/checkpoint-1')", "WRITES_FILE"),
    ("Trainer(BertModel(bert_config()), trainer.args).train()", "os.listdir('live')", "WRITES_FILE"),
    ("Trainer(BertModel(bert_config())).train()", "os.listdir('tmp_trainer')", "WRITES_FILE"),
    (TRAIN.format("a"), "AutoModel.from_pretrained('a')", "WRITES_FILE"),
    ("lm.save_pretrained('saved')", "AutoModel.from_pretrained('saved')", "WRITES_FILE"),
    ("trainer.train()", "TrainingArguments('b')", "STATE accelerate"),
    ("trainer.hyperparameter_search()", "Accelerator()", "STATE accelerate"),
    ("Trainer(BertModel(bert_config()), exact)", "x + 1", "ALONE"),
    ("get_peft_model(copy.deepcopy(lm), lora(), low_cpu_mem_usage=True)", "x + 1", "ALONE"),
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    pytest.importorskip("sentence_transformers")
    with pytest.MonkeyPatch.context() as monkeypatch:
        tracing = Tracing(monkeypatch, tmp_path_factory.mktemp("notebook"))
        tracing.run(SETUP)
        tracing.run(MORE)
        yield tracing


@pytest.mark.parametrize("cells", OVERLAP, ids=range(len(OVERLAP)))
def test_they_overlap(notebook, cells):
    first, second = cells if isinstance(cells, tuple) else (cells, cells)

    assert notebook.claims(first).undescribed == ""
    assert notebook.conflicts(first, second) == []


@pytest.mark.parametrize(("first", "second", "reason"), ORDERED, ids=range(len(ORDERED)))
def test_they_are_ordered(notebook, first, second, reason):
    assert [each for each in notebook.conflicts(first, second) if each.startswith(reason)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TRAIN.format("a"), TRAIN.format("b")),
        ("trainer.train()", "other.train()"),
        (ACCELERATED, ACCELERATED),
    ],
    ids=range(3),
)
def test_trainers_share_only_what_a_worker_has_to_itself(notebook, first, second):
    assert set(notebook.conflicts(first, second)) == {"STATE accelerate"}


def test_a_class_is_known_though_the_lazy_package_was_never_asked_for_it(notebook):
    notebook.run("from transformers.models.bert.modeling_bert import BertForNextSentencePrediction as Next")

    assert notebook.claims("Next(config)").undescribed == ""
    assert notebook.claims("transformers.BertForPreTraining.from_pretrained('bert')").undescribed == ""
