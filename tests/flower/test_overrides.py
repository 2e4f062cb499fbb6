"""Reading from its source whether a strategy's own method keeps the model."""

import importlib.util
import textwrap

import pytest

from beer_flwr.flower.overrides import Method

SUPER = "super().aggregate_train(server_round, replies)"


@pytest.fixture
def read(tmp_path):
    def read(parameters, body):
        lines = textwrap.indent(body.replace("SUPER", SUPER).replace("; ", "\n"), "    ")
        (path := tmp_path / "strategy.py").write_text(f"def method(self, {parameters}):\n{lines}")
        spec = importlib.util.spec_from_file_location("strategy", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return Method(module.method)

    return read


@pytest.mark.parametrize(
    "body",
    [
        "print(server_round); return SUPER",
        "result = SUPER; save(result[0]); return result",
        "result = SUPER; return result[0], {}",
        "arrays, metrics = SUPER; metrics['n'] = 1; self.last = arrays; return (arrays, metrics)",
        "replies = list(replies); if not replies: return None, None; return SUPER",
        "replies = [r for r in replies if not r.has_error()]; return SUPER",
        "seen = []; for reply in replies: seen.append(reply.content); return SUPER",
        "return super().aggregate_train(server_round=server_round, replies=replies)",
    ],
)
def test_these_keep_the_mean(read, body):
    assert read("server_round, replies", body).passes_on("aggregate_train")


@pytest.mark.parametrize(
    "body",
    [
        "return median(replies), None",
        "arrays, metrics = SUPER; return noisy(arrays), metrics",
        "arrays, metrics = SUPER; arrays = noisy(arrays); return arrays, metrics",
        "arrays, metrics = SUPER; arrays['w'] = 0; return arrays, metrics",
        "arrays, metrics = SUPER; same = arrays; same.update(other); return arrays, metrics",
        "arrays, metrics = SUPER; for a in arrays.values(): a.data = b''; return arrays, metrics",
        "arrays, metrics = SUPER; return arrays if good(metrics) else self.best, metrics",
        "replies = [r for r in replies if honest(r)]; return SUPER",
        "replies = sorted(replies)[:3]; return SUPER",
        "replies = list(replies); replies.pop(); return SUPER",
        "for r in replies: r.content['metrics']['num-examples'] = 1; return SUPER",
        "for r in replies: m = r.content['metrics']; m['num-examples'] = 1; return SUPER",
    ],
)
def test_these_do_not(read, body):
    assert not read("server_round, replies", body).passes_on("aggregate_train")


ROUND = (
    "replies = grid.send_and_receive(self.configure_train(1, arrays, config, grid)); "
    "arrays, _ = self.aggregate_train(1, replies)"
)


@pytest.mark.parametrize(
    ("body", "plain"),
    [
        ("timer.start(); return super().start(grid, arrays, train_config=config)", True),
        ("return super().start(*args, evaluate_fn=self.judge, **kwargs)", True),
        ("return FedAvg.start(self, grid, arrays)", True),
        (f"config = config or ConfigRecord(); {ROUND}", True),
        ("return super().start(grid, load(path))", False),
        ("kwargs['num_rounds'] = 9; return super().start(*args, **kwargs)", False),
        (f"{ROUND}; arrays = noisy(arrays)", False),
        (f"{ROUND}; config['lr'] /= 2", False),
        ("return self.my_loop(grid)", False),
    ],
)
def test_a_start_must_hand_on_what_it_gets(read, body, plain):
    assert read("grid, arrays, config, *args, **kwargs", body).runs_plain_rounds() == plain


def test_a_method_without_source_cannot_be_read():
    with pytest.raises(OSError):
        Method(eval("lambda self: None"))
