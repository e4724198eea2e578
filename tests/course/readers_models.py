"""Models of the kinds that readers bring. Each function gives (model, batch, loss_fn)."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    """Written out, with a mask that is sliced, as nanoGPT's is where attention is not fused."""

    def __init__(self, width, context):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(1, 1, context, context).tril())

    def forward(self, x):
        rows, length, width = x.size()
        q, k, v = (part.view(rows, length, 2, -1).transpose(1, 2) for part in self.c_attn(x).split(width, 2))
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:, :, :length, :length] == 0, -math.inf)
        return self.c_proj((F.softmax(scores, -1) @ v).transpose(1, 2).contiguous().view(rows, length, width))


class Block(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(width), Attention(width, context), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGPT(nn.Module):
    def __init__(self, blocks, width=16, context=32, vocabulary=50):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(width, context) for _ in range(blocks))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, tokens, targets=None):
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.h:
            x = block(x)
        x = self.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def nanogpt(blocks=3):
    tokens, targets = torch.randint(50, (2, 8, 24))
    return NanoGPT(blocks), ((tokens, targets), None), lambda output, _: output[1]


def hugging_face(family="Llama"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    tokens = torch.randint(50, (8, 24))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    model = transformers.AutoModelForCausalLM.from_config(config).eval()  # as `from_pretrained` leaves it
    return model, (inputs, None), lambda output, _: output.loss


def conv_net():
    def unit(channels):
        return nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    model = nn.Sequential(unit(1), *(unit(8) for _ in range(5)), nn.Flatten(), nn.Linear(8 * 64, 10)).eval()
    return model, (torch.randn(16, 1, 8, 8), torch.randint(10, (16,))), F.cross_entropy
