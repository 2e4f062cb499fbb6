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
def labelled_lines():
    """Runs of tokens from Python's library, shuffled, and the package that each is from."""
    from transformers import AutoTokenizer

    tokenizer, rows, each = AutoTokenizer.from_pretrained(MODEL), [], TEXTS // len(PACKAGES)
    for package in PACKAGES:
        tokens = tokenizer(source_of(package)[:60_000].decode(errors="ignore"), verbose=False)
        rows.append(torch.tensor(tokens.input_ids[1 : 1 + each * TOKENS]).view(each, TOKENS))
    order = fixed(30, TEXTS).argsort()
    return torch.cat(rows)[order], order // each


def skewed_draw(inputs, labels, site, size):
    """The test's examples, or some of the rest, with the labels that this site favours."""
    if site == TEST_SITE:
        return inputs[:TESTS], labels[:TESTS]
    chances = fixed(700 + site, len(PACKAGES)).exp()[labels[TESTS:]]
    chosen = TESTS + torch.multinomial(chances, size)
    return inputs[chosen], labels[chosen]


@cache
def _last_layer_and_its_inputs():
    """The layers below it are frozen, so their outputs are computed once."""
    from transformers import AutoModel

    model, (tokens, labels) = AutoModel.from_pretrained(MODEL), labelled_lines()
    last, model.encoder.layer = model.encoder.layer[-1], model.encoder.layer[:-1]
    with torch.no_grad():
        return last, torch.cat([model(batch)[0] for batch in tokens.split(250)]), labels


class MiniLm(Problem):
    """Its last layer of 1.8 million values learns which package a line of Python is from."""

    rounds, steps, batch = 12, 6, 16

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            self.layer = copy.deepcopy(_last_layer_and_its_inputs()[0])
        self.head = nn.Linear(384, len(PACKAGES))

    def draw(self, site, size):
        return skewed_draw(*_last_layer_and_its_inputs()[1:], site, size)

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
