"""A tiny GPT of plain modules. The jobs that divide a model by hand replace parts of it."""

import torch
import torch.nn.functional as F
from common import HEADS, HIDDEN, LAYERS, LENGTH, VOCABULARY
from torch import nn

HEAD_SIZE = HIDDEN // HEADS


class Embedding(nn.Embedding):
    def __init__(self, rows):
        super().__init__(rows, HIDDEN)
        nn.init.normal_(self.weight, std=0.2)


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Attention(nn.Module):
    def __init__(self, column=nn.Linear, row=nn.Linear, attend=causal_attention):
        super().__init__()
        self.qkv, self.out, self.attend = column(HIDDEN, 3 * HIDDEN), row(HIDDEN, HIDDEN), attend

    def forward(self, x):
        # A head's query, key and value lie together, so a slice of the columns has whole heads.
        heads = self.qkv(x).unflatten(-1, (-1, 3 * HEAD_SIZE)).transpose(1, 2)
        return self.out(self.attend(*heads.chunk(3, dim=-1)).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, column=nn.Linear, row=nn.Linear):
        super().__init__()
        self.up, self.down = column(HIDDEN, 2 * HIDDEN), row(2 * HIDDEN, HIDDEN)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, attention=Attention, mlp=Mlp):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(HIDDEN), attention()
        self.mlp_norm, self.mlp = nn.LayerNorm(HIDDEN), mlp()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    """Its output layer uses the weight of its embedding."""

    def __init__(self, attention=Attention, mlp=Mlp):
        super().__init__()
        self.words, self.positions = Embedding(VOCABULARY), Embedding(LENGTH)
        self.blocks = nn.Sequential(*(Block(attention, mlp) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(HIDDEN)

    def forward(self, tokens, first_position=0):
        x = self.words(tokens) + self.positions(first_position + torch.arange(tokens.shape[1]))
        return F.linear(self.norm(self.blocks(x)), self.words.weight)
