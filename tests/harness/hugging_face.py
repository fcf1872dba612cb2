"""Tiny models and a tokenizer, made without the hub."""
# ruff: noqa: E501

SETUP = """
import copy, os, torch, transformers
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import SentenceTransformer, util
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BertConfig,
    BertForSequenceClassification, BertModel, DataCollatorForLanguageModeling, DataCollatorWithPadding, GPT2Config,
    GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments, get_scheduler, pipeline,
)
transformers.logging.disable_progress_bar(); transformers.logging.set_verbosity_error(); disable_progress_bars()
def words():
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["[PAD]", "[UNK]", *"abcdef"])}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return backend
def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=words(), pad_token="[PAD]", unk_token="[UNK]", mask_token="f")
def bert_config():
    return BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
torch.manual_seed(0)
tok, config, texts = tokenizer(), bert_config(), ["a b c", "d", "e a", "b b b c"]
lm = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=16, n_embd=8, n_layer=2, n_head=2)).eval()
lm.save_pretrained("lm"); tok.save_pretrained("lm")
BertModel(bert_config()).save_pretrained("bert"); tok.save_pretrained("bert")
ds = Dataset.from_dict({"text": texts, "label": [0, 1, 0, 1]})
def tokenize(batch):
    return tok(batch["text"], truncation=True, max_length=8)
encoded, collator = ds.map(tokenize, batched=True), DataCollatorWithPadding(tok)
def lora():
    return LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM", fan_in_fan_out=True)
tuned = get_peft_model(copy.deepcopy(lm), lora()).eval()
embedder = SentenceTransformer("bert")
classify = pipeline("text-classification", "bert")
"""
