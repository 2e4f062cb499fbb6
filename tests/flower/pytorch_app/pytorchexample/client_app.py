from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from pytorchexample import task

app = ClientApp()


@app.train()
def train(msg: Message, context: Context):
    model = task.Net()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loader = task.load_data(context.node_config["partition-id"])
    epochs = context.run_config["local-epochs"]
    loss = task.train(model, loader, epochs, msg.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content=content, reply_to=msg)


@app.evaluate()
def evaluate(msg: Message, context: Context):
    model = task.Net()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loader = task.load_data(context.node_config["partition-id"])
    loss, accuracy = task.test(model, loader)
    metrics = {"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(loader.dataset)}
    return Message(content=RecordDict({"metrics": MetricRecord(metrics)}), reply_to=msg)
