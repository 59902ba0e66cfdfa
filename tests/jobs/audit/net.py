"""The small transformer that most jobs train. Its sizes leave FSDP's shards uneven."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEAD, HIDDEN = 50, 24, 6, 38


class Attention(nn.Module):
    def __init__(self, normalizes_heads):
        super().__init__()
        self.heads = WIDTH // HEAD
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.q_norm = nn.RMSNorm(HEAD) if normalizes_heads else nn.Identity()

    def forward(self, x):
        q, k, v = (it(x).unflatten(-1, (self.heads, HEAD)) for it in (self.q, self.k, self.v))
        q, k, v = (it.transpose(1, 2) for it in (self.q_norm(q), k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.down(self.dropout(F.gelu(self.up(x))))


class GatedMlp(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    def __init__(self, mlp, dropout, normalizes_heads):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(normalizes_heads)
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), mlp(dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Net(nn.Module):
    def __init__(self, mlp=Mlp, dropout=0.0, normalizes_heads=False, is_tied=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(mlp, dropout, normalizes_heads) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if is_tied:
            self.head.weight = self.embed.weight

    def run_block(self, block, x):
        return block(x)

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.run_block(block, x)
        logits = self.head(self.norm(x))
        if labels is None:
            return logits
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def initialize(model):
    """For a model that was built on the meta device."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name and "weight" in name else 0.0, 0.1)
