"""The example clients, by the commands in their READMEs, in a copy of their folder."""

import gzip
import hashlib
import re
import runpy
import shlex
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors.torch import load_file

from beer_flwr.errors import ConfigError
from tests.support.manual import Page, follow, follow_readme, use_free_port
from tests.support.processes import ROOT, summary
from tests.torch.scripts import Script, start_forked

CLIENTS = ROOT / "clients"
fashion_mnist = runpy.run_path(CLIENTS / "pytorch_client" / "fashion_mnist.py")
needs_fashion_mnist = pytest.mark.skipif(
    not fashion_mnist["DEBIAN"].is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


@needs_fashion_mnist
def test_the_cnn_learns_under_simulate(deployment):
    run = follow_readme(deployment, "pytorch_client", 0, start=start_forked) / "run"
    assert summary(run)["metrics"]["accuracy"] > 0.55  # a node has half of the classes
    model = runpy.run_path(CLIENTS / "pytorch_client" / "models.py")["cnn"]()
    model.load_state_dict(load_file(run / "model.safetensors"), strict=True)


@needs_fashion_mnist
def test_the_mlp_learns_through_join(deployment):
    folder = follow_readme(deployment, "pytorch_client", 1, start=start_forked)
    for out in ("node-0", "node-1"):
        assert summary(folder / "out" / out)["metrics"]["accuracy"] > 0.65


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


IMAGES, LABELS = np.arange(8, dtype=np.uint8).reshape(2, 2, 2), np.array([3, 9], np.uint8)


def test_idx_files_may_be_packed_or_not_and_damage_is_named(tmp_path):
    read = fashion_mnist["read"].__wrapped__
    with pytest.raises(ConfigError, match="has neither train-images"):
        read(tmp_path, "train")
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    labels = tmp_path / "train-labels-idx1-ubyte"
    labels.write_bytes(idx(LABELS))
    assert [a.tolist() for a in read(tmp_path, "train")] == [IMAGES.tolist(), LABELS.tolist()]
    for content, message in ((idx(LABELS)[:-1], "cut short"), (idx(LABELS[:1]), "but 1 labels")):
        labels.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            read(tmp_path, "train")


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    download, published = fashion_mnist["download"], fashion_mnist["MD5"]
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(ConfigError, match=r"cannot download .* Name a folder"):
            download(source)
        for name in published:
            (tmp_path / name).write_bytes(
                gzip.compress(idx(IMAGES if "images" in name else LABELS))
            )
        with pytest.raises(ConfigError, match="checksum differs"):
            download(source)
        for name in published:
            digest = hashlib.md5((tmp_path / name).read_bytes()).hexdigest()
            monkeypatch.setitem(published, name, digest)
        folder = download(source)
        server.shutdown()
    assert download(source) == folder  # with the server gone
    assert fashion_mnist["read"](folder, "t10k")[1].tolist() == [3, 9]


@pytest.mark.timeout(600)
def test_a_lora_fine_tune_uploads_little_but_its_adapters_deltas(deployment):
    if not find_spec("peft"):
        pytest.skip("needs peft")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError:
        pytest.skip("needs huggingface.co")

    def start(deployment, line, folder):
        counter = shlex.quote(str(ROOT / "tests" / "torch" / "count_deltas.py"))
        return start_forked(deployment, line.replace("python", f"python {counter}", 1), folder)

    folder = follow_readme(deployment, "finetune_client", 0, start=start)
    outs = [folder / "out" / f"node-{index}" for index in range(3)]
    for out, process in zip(outs, deployment.processes[2:], strict=True):
        assert summary(out)["metrics"]["accuracy"] > 0.8  # a node has one label of three
        assert sum(path.stat().st_size for path in out.iterdir()) < 1e6  # the base has 91 MB
        adapter = (out / "adapter_model.safetensors").read_bytes()
        assert adapter == (outs[0] / "adapter_model.safetensors").read_bytes()
        deltas = int(process.log.rpartition("deltas:")[2])
        [node] = summary(out)["nodes"]
        assert node["aggregates"] or deltas < node["bytes_sent"] < 1.1 * deltas
    assert sum(summary(out)["nodes"][0]["aggregates"] for out in outs) == 1
    Page(folder / "README.md").write_files(folder)
    assert "label: login" in Script(deployment, folder, "classify.py").ends()


def save_tiny_gpt2(folder, words):
    """With random weights, and like GPT-2 without a token for padding."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate(["<end>", "<unknown>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=len(vocabulary), **sizes)
    transformers.set_seed(0)
    transformers.GPT2Model(config).save_pretrained(folder)


@pytest.mark.timeout(600)
def test_without_a_lora_table_the_whole_model_trains_and_loads_as_pretrained(deployment):
    transformers = pytest.importorskip("transformers")
    folder = shutil.copytree(CLIENTS / "finetune_client", deployment.folder / "client")
    read_examples = runpy.run_path(folder / "labelled_texts.py")["read_examples"]
    labels = ["billing", "delivery", "login"]
    examples = [
        each for i in range(3) for each in read_examples(folder / f"sample/node-{i}.csv", labels)
    ]
    texts, targets = map(list, zip(*examples, strict=True))
    save_tiny_gpt2(folder / "tiny", sorted(set(" ".join(texts).split())))
    fleet_file = folder / "fleet.toml"
    whole = re.sub(r"(?s)\[task\.options\.lora].*?\n\n", "", fleet_file.read_text())
    fleet_file.write_text(whole.replace("sentence-transformers/all-MiniLM-L6-v2", "tiny"))
    use_free_port(fleet_file)
    commands = (
        Page(folder / "README.md").samples("sh")[0].replace("--out out", "--lr 0.01 --out out")
    )
    follow(deployment, commands, folder, start=start_forked)

    out, classifier = folder / "out" / "node-0", transformers.AutoModelForSequenceClassification
    model, loading = classifier.from_pretrained(out, output_loading_info=True)
    assert not loading["missing_keys"]
    batch = transformers.AutoTokenizer.from_pretrained(out)(
        texts, padding=True, return_tensors="pt"
    )
    assert np.mean(model(**batch).logits.argmax(1).numpy() == targets) > 0.9  # of all three nodes
    assert list(model.config.id2label.values()) == labels
    trained = model.transformer.state_dict()
    for name, start in load_file(folder / "tiny" / "model.safetensors").items():
        assert not start.equal(trained[name]), name
