"""A published language model, which is downloaded on first use."""

import copy
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.apps import PACKAGES, source_of
from benchmarks.zoo.networks import accuracy
from benchmarks.zoo.problem import TEST_SITE, Problem, fixed

MODEL, TOKENS, TEXTS, TESTS = "sentence-transformers/all-MiniLM-L6-v2", 16, 4000, 1500


@cache
def _last_layer_and_its_inputs():
    """The layers below it are frozen, so their outputs are computed once."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    last, model.encoder.layer = model.encoder.layer[-1], model.encoder.layer[:-1]
    rows, each = [], TEXTS // len(PACKAGES)
    for package in PACKAGES:
        tokens = tokenizer(source_of(package)[:60_000].decode(errors="ignore"), verbose=False)
        rows.append(torch.tensor(tokens.input_ids[1 : 1 + each * TOKENS]).view(each, TOKENS))
    order = fixed(30, TEXTS).argsort()
    with torch.no_grad():
        states = [model(batch)[0] for batch in torch.cat(rows)[order].split(250)]
    return last, torch.cat(states), order // each


class MiniLm(Problem):
    """Its last layer of 1.8 million values learns which package a line of Python is from."""

    rounds, steps, batch = 12, 6, 16

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            self.layer = copy.deepcopy(_last_layer_and_its_inputs()[0])
        self.head = nn.Linear(384, len(PACKAGES))

    def draw(self, site, size):
        _, states, labels = _last_layer_and_its_inputs()
        if site == TEST_SITE:
            return states[:TESTS], labels[:TESTS]
        chances = fixed(700 + site, len(PACKAGES)).exp()[labels[TESTS:]]
        chosen = TESTS + torch.multinomial(chances, size)
        return states[chosen], labels[chosen]

    def logits(self, states):
        outputs = self.layer(states)
        return self.head((outputs[0] if isinstance(outputs, tuple) else outputs).mean(1))

    def loss(self, states, labels):
        return cross_entropy(self.logits(states), labels)

    def score(self, states, labels):
        return accuracy(self.logits(states), labels)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


PROBLEMS = [MiniLm]
