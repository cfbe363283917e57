"""Small random models from Hugging Face and torch.nn, each with a function that makes its keywords at any size."""

import torch
import transformers as hf
from torch import nn

VOCABULARY = 23
TEXT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}


def tokens(rows, length):
    return torch.randint(2, VOCABULARY, (rows, length))


def padding(rows, length):
    """The first row is full, and each next is one shorter."""
    return (torch.arange(length) < (length - torch.arange(rows) % length)[:, None]).long()


def text(rows, length):
    return {"input_ids": tokens(rows, length), "attention_mask": padding(rows, length)}


def gpt2(**options):
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes, **options))
    return model, lambda rows, length: {"input_ids": tokens(rows, length)}


def llama():
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=1, **TEXT)
    return hf.LlamaForCausalLM(config), text


def bert():
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=VOCABULARY, num_labels=3, **TEXT))
    return model, lambda rows, length: text(rows, length) | {"labels": torch.randint(3, (rows,))}


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCABULARY, **sizes))
    return model, lambda rows, length: text(rows, length) | {"decoder_input_ids": tokens(rows, length + 2)}


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **TEXT))
    return model, lambda rows, _: {"pixel_values": torch.randn(rows, 3, 8, 8)}


def resnet():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1]))
    return model, lambda rows, length: {"pixel_values": torch.randn(rows, 3, 16 + length, 18)}


def transformer():
    def keywords(rows, length):
        mask = nn.Transformer.generate_square_subsequent_mask(length + 2, dtype=torch.get_default_dtype())
        return {"src": torch.randn(length, rows, 8), "tgt": torch.randn(length + 2, rows, 8), "tgt_mask": mask}

    return nn.Transformer(8, 2, 2, 2, 12), keywords


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(VOCABULARY, 8), nn.LSTM(8, 8, 2, batch_first=True)
        self.drop, self.decode = nn.Dropout(0.3), nn.Linear(8, VOCABULARY)
        self.decode.weight = self.embed.weight

    def forward(self, words):
        state = torch.zeros(2, words.size(0), 8, device=words.device, dtype=self.embed.weight.dtype)
        self.lstm.flatten_parameters()
        hidden, state = self.lstm(self.drop(self.embed(words)), (state, state))
        return {"scores": self.decode(self.drop(hidden)), "state": state}


def lstm():
    return LanguageModel(), lambda rows, length: {"words": tokens(rows, length)}


MODELS = {each.__name__: each for each in (gpt2, llama, bert, t5, vit, resnet, transformer, lstm)}
