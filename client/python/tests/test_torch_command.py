"""`halfpipe-convert`, on small models that are saved in folders."""

import json
import shlex

import halfpipe
import numpy as np
import pytest
from harness import BIN
from torch_harness import torch

transformers = pytest.importorskip("transformers")

from halfpipe.torch import cli  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

SERVER = BIN / "halfpipe-server"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def command(tmp_path, capsys):
    def run(folder, *flags):
        capsys.readouterr()
        status = cli.main([str(folder), f"--out={tmp_path / 'out'}", f"--server={SERVER}", *flags])
        return status, "".join(capsys.readouterr())

    return run


def saved(folder, kind, **options):
    torch.manual_seed(0)
    model = kind(kind.config_class(**SMALL, **options)).eval()
    model.save_pretrained(folder)
    return model


def call_as_printed(printed, name, inputs):
    (line,) = (line for line in printed.splitlines() if line.startswith("  halfpipe-server"))
    with (
        halfpipe.LocalServer(*shlex.split(line)[1:], command=SERVER) as server,
        halfpipe.Client(server.address) as client,
    ):
        return client.run(halfpipe.Named(name), inputs)


def test_a_sentence_transformer(tmp_path, command):
    folder = tmp_path / "My-Model v2"
    model = saved(folder, transformers.BertModel, vocab_size=50)
    kinds = {
        "": "Transformer",
        "1_Pooling": "Pooling",
        "2_Dense": "Dense",
        "3_Normalize": "Normalize",
    }
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "cls_token", "lasttoken")}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(48, 5)}).requires_grad_(False)
    sizes = {"in_features": 48, "out_features": 5, "bias": True}
    (folder / "2_Dense").mkdir()
    config = sizes | {"activation_function": "torch.nn.modules.activation.Tanh"}
    (folder / "2_Dense/config.json").write_text(json.dumps(config))
    save_file(dense.state_dict(), folder / "2_Dense/model.safetensors")
    status, printed = command(folder)
    assert status == 0, printed

    ids = torch.tensor([[5, 9, 7, 0]])
    inputs = {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": ids * 0}
    (tokens,) = model(ids[:, :3]).last_hidden_state.detach()
    want = dense.linear(torch.cat([tokens[0], tokens.mean(0), tokens[2]])).tanh()
    (got,) = call_as_printed(printed, "my_model_v2", inputs)["embedding"]
    np.testing.assert_allclose(got, want / want.norm(), atol=2e-3)


def test_an_image_classifier(tmp_path, command):
    model = saved(tmp_path, transformers.ViTForImageClassification, image_size=16, patch_size=8)
    status, printed = command(tmp_path, "--name=vit", "--dtype=f32")
    assert status == 0, printed
    pixels = torch.randn(6, 3, 16, 16)
    got = call_as_printed(printed, "vit", {"pixel_values": pixels})["logits"]
    np.testing.assert_allclose(got, model(pixels).logits.detach(), atol=1e-5)


def test_a_failed_check_saves_nothing(tmp_path, command):
    model = saved(tmp_path, transformers.BertForSequenceClassification, vocab_size=50)
    # The weights fit f16, and the logits do not.
    model.classifier.weight.data.fill_(6e4)
    model.bert.pooler.dense.bias.data.fill_(9)
    model.save_pretrained(tmp_path)
    status, printed = command(tmp_path)
    assert status == 1 and "differ from PyTorch's" in printed and "--dtype=f32" in printed
    assert not (tmp_path / "out").exists()


def test_errors_name_their_cause(tmp_path, command):
    saved(tmp_path / "decoder", transformers.GPT2LMHeadModel, vocab_size=50)
    headless = saved(tmp_path / "headless", transformers.ViTModel, image_size=16, patch_size=8)
    headless.config.architectures = ["ViTForImageClassification"]
    headless.config.save_pretrained(tmp_path / "headless")
    for arguments, words in [
        ([tmp_path / "headless"], "lack weights that it needs, such as 'classifier.bias'"),
        ([tmp_path / "decoder"], "it is a GPT2LMHeadModel"),
        ([tmp_path], "no config.json"),
        ([tmp_path / "absent"], "no such folder"),
        ([tmp_path, f"--server={tmp_path / 'absent'}"], "HALFPIPE_SERVER"),
    ]:
        status, printed = command(*arguments)
        assert status == 1 and words in printed, printed
