"""Reading a node's examples."""

import csv
from pathlib import Path

from beer_flwr.errors import ConfigError, suggestion


def read_examples(path: Path, labels: list[str]) -> list[tuple[str, int]]:
    """From a CSV file with the columns `text` and `label`."""
    numbers = {label.lower(): number for number, label in enumerate(labels)}
    examples = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file, restval="")
            rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or []]
            if not {"text", "label"} <= set(rows.fieldnames):
                raise ConfigError(f"{path} must begin with the line 'text,label'.")
            for row in rows:
                label = row["label"].strip().lower()
                if label not in numbers:
                    fault = f"{label!r} is not in task.options.labels. {suggestion(label, labels)}"
                    raise ConfigError(f"{path}, line {rows.line_num}: {fault}")
                examples.append((row["text"], numbers[label]))
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise ConfigError(f"cannot read {path} as CSV in UTF-8: {error}") from None
    if not examples:
        raise ConfigError(f"{path} has no examples.")
    return examples
