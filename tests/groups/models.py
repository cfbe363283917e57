"""Small models with every form of block that groups divide."""

import torch
from torch import nn
from torch.nn import functional

WORDS = 37


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, width=12, heads=4, layers=2, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(WORDS, width), nn.Embedding(512, width)
        self.blocks = nn.Sequential(*[Block(width, heads, dropout) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def token_loss(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def tokens(rows=1, length=10):
    return torch.randint(WORDS, (rows, length))


_COMMON = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = _COMMON | {"hidden_size": 24, "intermediate_size": 22, "num_hidden_layers": 1, "num_attention_heads": 6}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_T5 = {"dropout_rate": 0, "decoder_start_token_id": 0}
HUGGING_FACE = {
    "llama": ("Llama", _LLAMA | {"num_key_value_heads": 2}),
    "llama, three key heads": ("Llama", _LLAMA | {"num_key_value_heads": 3, "attn_implementation": "eager"}),
    "llama, one key head": ("Llama", _LLAMA | {"num_key_value_heads": 1}),
    "phi3": ("Phi3", _LLAMA | {"num_key_value_heads": 2}),
    "t5": ("T5", _COMMON | {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4} | _T5),
    "gpt2": ("GPT2", _COMMON | _NO_DROPOUT | {"n_embd": 12, "n_head": 3, "n_layer": 1}),
}


def hugging_face(name):
    import transformers  # Most ranks have no need of it.

    kind, settings = HUGGING_FACE[name]
    config = getattr(transformers, f"{kind}Config")(**settings)
    maker = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return maker.from_config(config)
