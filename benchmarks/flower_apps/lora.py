"""PEFT's LoRA adapts a network that has learned transposed pictures. Only the adapter travels."""

import copy
from functools import cache

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from benchmarks.flower_apps.common import own_data, public_data, reply, seed_of, serving
from benchmarks.flower_apps.with_torch import accuracy, epoch, mlp

client = ClientApp()


@cache
def pretrained():
    torch.manual_seed(0)
    base, (images, labels) = mlp(), public_data()
    transposed = images.reshape(-1, 14, 14).swapaxes(1, 2).reshape(images.shape)
    epoch(base, torch.optim.Adam(base.parameters(), 0.003), (transposed, labels), 0)
    return base


def adapted(arrays=None):
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["0", "2"])
    model = get_peft_model(copy.deepcopy(pretrained()), config)
    if arrays:
        set_peft_model_state_dict(model, arrays.to_torch_state_dict())
    return model


def initial(seed):
    pretrained()
    torch.manual_seed(seed)
    return ArrayRecord(get_peft_model_state_dict(adapted()))


@client.train()
def train(message, context):
    model, data = adapted(message.content["arrays"]), own_data(context)
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    loss = epoch(model, optimizer, data, seed_of(message, context))
    adapter = ArrayRecord(get_peft_model_state_dict(model))
    return reply(message, len(data[1]), adapter, train_loss=loss)


server = serving(
    lambda: FedAvg(fraction_evaluate=0), initial, lambda arrays: accuracy(adapted(arrays))
)
