"""The model that `task.options.initial` names, in place of the ServerApp's own."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from safetensors import SafetensorError
from safetensors.numpy import load_file

from beer_flwr.errors import ConfigError
from beer_flwr.flower.arrays import Arrays, by_position, from_record
from beer_flwr.flower.project import Project


def named_model(project: Project) -> Arrays:
    """The arrays of the file, model or function that the option names, or none without it."""
    source = project.options.get("initial")
    if source is None:
        return {}
    if Path(source).suffix.lower() in (".npz", ".safetensors"):
        return _read(project.folder / Path(source).expanduser())
    module, _, name = source.rpartition(":")
    if not module or not name:
        raise ConfigError(
            "task.options.initial: must be 'module:function', or a .npz or .safetensors file, "
            f"not {source!r}."
        )
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    model = project.import_name("task.options.initial", f"{module}:{name}")
    if callable(model) and (isinstance(model, type) or not hasattr(model, "state_dict")):
        wants_context = "context" in inspect.signature(model).parameters
        model = model(context=project.server_context()) if wants_context else model()
    return _arrays_of(model)


def in_order(project: Project, initial: Arrays, servers: Arrays, *, is_legacy: bool) -> Arrays:
    """The `initial` arrays in the order of `servers`, the ServerApp's model, if they fit."""
    if initial.keys() == servers.keys():
        return {name: initial[name] for name in servers}
    unordered = project.options["initial"].lower().endswith(".safetensors")
    takes_a_list = is_legacy or (servers and all(map(str.isdigit, servers)))
    if unordered and takes_a_list and not all(map(str.isdigit, initial)):
        raise ConfigError(
            "task.options.initial: the app takes its arrays by position, and a .safetensors "
            "file keeps their names but not their order. Save them with np.savez(path, "
            "*arrays), or name a function that loads them into the model."
        )
    return initial


def _read(path: Path) -> Arrays:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as file:
                return {name.removeprefix("arr_"): file[name] for name in file}
        arrays = load_file(path)
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise ConfigError(f"task.options.initial: cannot read {path}: {error}.") from None
    # This format keeps no order, and a plain list was saved under its positions.
    return dict(sorted(arrays.items(), key=lambda item: (len(item[0]), item[0])))


def _arrays_of(model: Any) -> Arrays:
    if hasattr(model, "state_dict"):
        model = model.state_dict()
    elif hasattr(model, "get_weights"):
        model = model.get_weights()
    if isinstance(model, ArrayRecord):
        return from_record(model)
    if isinstance(model, list | tuple):
        model = by_position(model)
    if not isinstance(model, Mapping) or not model:
        raise ConfigError(
            "task.options.initial: must give a model, an ArrayRecord, or a list or dict of "
            f"arrays, not {model!r:.60}."
        )
    return {
        name: np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
        for name, array in model.items()
    }
