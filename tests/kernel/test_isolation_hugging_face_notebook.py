"""A notebook that uses Hugging Face's libraries. Its tasks meet, and give what its functions give in turn."""
# ruff: noqa: E501

import importlib.util

import pytest
from harness.hugging_face import SETUP

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sentence_transformers"), reason="it is not installed"),
]

FUNCTIONS = """
def generate(n, midway):
    torch.manual_seed(n)  # a pipeline's loader draws
    midway()
    lengths = {tok(texts * 50, padding="max_length", truncation=True, max_length=n, return_tensors="pt").input_ids.shape
               for _ in range(30)}
    inputs = tok(["a b", "c"], padding="max_length", max_length=n, return_tensors="pt")
    with torch.no_grad():
        score = lm(**inputs, output_hidden_states=True).hidden_states[-1].sum().item()
    made = tok.batch_decode(lm.generate(**inputs, max_new_tokens=2)), tuned.generate(**inputs, max_new_tokens=2).tolist()
    found = embedder.encode(texts[:n]).tolist(), classify(texts[:n])
    midway()
    return lengths, score, made, found

def load(n, midway):
    torch.manual_seed(n)
    midway()
    dtype = torch.bfloat16 if n == 3 else torch.float32
    heads = [AutoModelForSequenceClassification.from_pretrained("bert", dtype=dtype).classifier for _ in range(3)]
    built = BertModel(config)
    midway()
    return [head.weight.tolist() for head in heads], built.pooler.dense.weight.tolist()

def tune(n, midway):
    torch.manual_seed(n)
    model = get_peft_model(copy.deepcopy(lm), lora())
    optimizer, x = torch.optim.SGD(model.parameters(), n), torch.arange(8)[None]
    model.train()
    for _ in range(2):
        midway()
        loss = model(x, labels=x).loss
        loss.backward(); optimizer.step(); optimizer.zero_grad()
    return loss.item()

def train(folder, accumulate, midway):
    class Midway(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs): midway()
        def on_train_end(self, *args, **kwargs): midway()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained("bert")
    arguments = TrainingArguments(folder, max_steps=2, per_device_train_batch_size=1, disable_tqdm=True,
                                  gradient_accumulation_steps=accumulate, report_to="none")
    trainer = Trainer(model, arguments, collator, encoded, processing_class=tok, callbacks=[Midway()])
    return trainer.train().training_loss

def alone():
    pass
"""
TOGETHER = [
    ["generate(3, {})", "generate(4, {})"],
    ["load(3, {})", "load(4, {})"],
    ["tune(3, {})", "tune(4, {})"],
    ["train('a', 1, {})", "load(3, {})", "train('b', 2, alone)"],
]


def test_tasks_overlap_and_give_the_plain_results(fresh_kernel):
    for name in ("AutoTokenizer", "AutoConfig"):
        fresh_kernel.submit(f"%%gputask\nfrom transformers import {name}")
    fresh_kernel.run("%gpuwait")
    fresh_kernel.run(SETUP)
    fresh_kernel.run(FUNCTIONS)
    for calls in TOGETHER:
        for at, call in enumerate(calls):
            fresh_kernel.submit(f"%%gputask\nresult_{at} = {call.format('meet')}")
        fresh_kernel.run("%gpuwait")
        for at, call in enumerate(calls):
            fresh_kernel.run(f"assert result_{at} == {call.format('alone')}")
