"""Fine-tunes a pretrained Hugging Face text classifier, whole or with LoRA, as one node."""

import argparse
import sys
from pathlib import Path

import torch
from labelled_texts import read_examples
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from beer_flwr.errors import BeerError, ConfigError
from beer_flwr.torch import join, node_info

ADAPTER_LR, WHOLE_MODEL_LR = 3e-3, 1e-4


def main(args: argparse.Namespace) -> None:
    node = node_info(args.bundle)
    for key in {"model", "labels"} - node.options.keys():
        raise ConfigError(f"the fleet file has no task.options.{key}. See fleet.toml.")
    labels = node.options["labels"]
    train = read_examples(args.data, labels)
    test = read_examples(args.test, labels) if args.test else None

    torch.manual_seed(node.seed)  # optional: with equal new layers, the start costs no transfer
    tokenizer, model = load_pretrained(node.options["model"], labels)
    whole = "lora" not in node.options
    if not whole:
        model = with_adapter(model, node.options["lora"])
    model.to(args.device).train()

    def encode(examples):
        texts, targets = zip(*examples, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**batch.to(args.device), "labels": torch.tensor(targets, device=args.device)}

    loader = DataLoader(train, args.batch_size, shuffle=True, collate_fn=encode)
    default_lr = WHOLE_MODEL_LR if whole else ADAPTER_LR
    optimizer = torch.optim.AdamW(model.parameters(), default_lr if args.lr is None else args.lr)
    options = {"state": args.state, "out": args.out, "examples": len(train)}
    options["save"] = "all" if whole else "trained"
    with join(args.bundle, model, optimizer, **options) as optimizer:
        for batch in optimizer.batches(loader):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step(loss=loss)
        if test:
            optimizer.metrics["accuracy"] = accuracy(model, DataLoader(test, 64, collate_fn=encode))
    if whole:  # `join` has written the weights, and `from_pretrained` needs these beside them
        model.config.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


def load_pretrained(name: str, labels: list[str]):
    names = {"id2label": dict(enumerate(labels)), "label2id": {k: i for i, k in enumerate(labels)}}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name, **names)
    except OSError as error:
        raise ConfigError(f"cannot load the model {name!r}: {error}") from None
    if tokenizer.pad_token is None:  # as in GPT-2 and most other decoders
        tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer, model


def with_adapter(model, lora: dict):
    from peft import LoraConfig, get_peft_model

    try:
        return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"task.options.lora does not suit the model: {error}") from None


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
    parser.add_argument("--out", type=Path, required=True, help="where the result goes")
    parser.add_argument("--state", type=Path, help="where checkpoints go")
    parser.add_argument(
        "--lr", type=float, help=f"default: {ADAPTER_LR}, or {WHOLE_MODEL_LR} without LoRA"
    )
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    try:
        main(parser.parse_args())
    except BeerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
