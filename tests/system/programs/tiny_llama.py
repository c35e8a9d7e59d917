"""Writes a model and a dataset for TRL's script into the working folder."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

words = Tokenizer(models.WordLevel({str(number): number for number in range(100)}, unk_token="0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2").save_pretrained("model")
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)).save_pretrained("model")
texts = ({"text": " ".join(str(3 + (start + n) % 90) for n in range(16))} for start in range(500))
Path("texts").mkdir()
Path("texts/train.jsonl").write_text("\n".join(map(json.dumps, texts)))
