"""Fine-tunes a pretrained Hugging Face text classifier with LoRA, as one node of a fleet."""

import argparse
import sys
from pathlib import Path

import torch
from labelled_texts import read_examples
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from beer_flwr.errors import BeerError, ConfigError
from beer_flwr.torch import join, node_info


def main(args: argparse.Namespace) -> None:
    node = node_info(args.bundle)
    for key in {"model", "labels"} - node.options.keys():
        raise ConfigError(f"the fleet file has no task.options.{key}. See fleet.toml.")
    labels = node.options["labels"]
    train = read_examples(args.data, labels)
    test = read_examples(args.test, labels) if args.test else None

    torch.manual_seed(node.seed)  # optional: with equal adapters, the start costs no transfer
    tokenizer, model = load_pretrained(node.options["model"], labels, node.options.get("lora", {}))
    model.to(args.device).train()

    def encode(examples):
        texts, targets = zip(*examples, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**batch.to(args.device), "labels": torch.tensor(targets, device=args.device)}

    loader = DataLoader(train, args.batch_size, shuffle=True, collate_fn=encode)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    options = {"state": args.state, "out": args.out, "examples": len(train), "save": "trained"}
    with join(args.bundle, model, optimizer, **options) as optimizer:
        for batch in optimizer.batches(loader):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step(loss=loss)
        if test:
            optimizer.metrics["accuracy"] = accuracy(model, DataLoader(test, 64, collate_fn=encode))


def load_pretrained(name: str, labels: list[str], lora: dict):
    names = {"id2label": dict(enumerate(labels)), "label2id": {k: i for i, k in enumerate(labels)}}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name, **names)
    except OSError as error:
        raise ConfigError(f"cannot load the model {name!r}: {error}") from None
    try:
        return tokenizer, get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"task.options.lora does not suit {name!r}: {error}") from None


@torch.no_grad()
def accuracy(model, loader) -> float:
    model.eval()
    hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in loader]
    return torch.cat(hits).double().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="this node's folder, from `beer init`")
    parser.add_argument("--data", type=Path, required=True, help="a CSV file: text,label")
    parser.add_argument("--test", type=Path, help="another, to measure accuracy on at the end")
    parser.add_argument("--out", type=Path, required=True, help="where the adapter goes")
    parser.add_argument("--state", type=Path, help="where checkpoints go")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    try:
        main(parser.parse_args())
    except BeerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
