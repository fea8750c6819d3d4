"""Public architectures, small and with random weights, at other sizes than the example's."""

# ruff: noqa: C408

import pytest
from torch_harness import check, torch

transformers = pytest.importorskip("transformers")

SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = dict(SIZES, vocab_size=100, pad_token_id=1, bos_token_id=2, eos_token_id=3)
# For models that are slow to export. The others have two layers, to become loops.
SHALLOW = dict(TEXT, num_hidden_layers=1)
DECODER = dict(TEXT, num_key_value_heads=2, head_dim=8)
VIT = dict(SIZES, image_size=32, patch_size=8)
SEQ2SEQ = dict(
    vocab_size=100,
    pad_token_id=1,
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
)


def tokens(rows, length):
    return torch.randint(5, 90, (rows, length))


def text(rows, length):
    mask = torch.arange(length) < length - torch.arange(rows)[:, None]
    return {"input_ids": tokens(rows, length), "attention_mask": mask.long()}


def translation(rows, length):
    return text(rows, length) | {"decoder_input_ids": tokens(rows, length // 2 + 1)}


def image(rows, _):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def any_image(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 64 + 8 * length, 96)}


def captioned(rows, length):
    return text(rows, length) | image(rows, length)


def spectrogram(rows, length):
    return {"input_features": torch.randn(rows, 8, 40), "decoder_input_ids": tokens(rows, length)}


def waveform(rows, length):
    return {"input_values": torch.randn(rows, 100 + 30 * length)}


AXES = {"pixel_values": [0], "input_features": [0]}
MODELS = {
    "BertModel": (text, TEXT),
    "RobertaForSequenceClassification": (text, TEXT),
    "DistilBertModel": (text, dict(vocab_size=100, dim=32, hidden_dim=48, n_layers=2, n_heads=4)),
    "MPNetModel": (text, SHALLOW),
    "DebertaV2Model": (
        text,
        dict(SHALLOW, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    ),
    "ModernBertModel": (text, dict(TEXT, local_attention=8, cls_token_id=2, sep_token_id=3)),
    "GPT2LMHeadModel": (text, TEXT),
    "LlamaForCausalLM": (text, dict(DECODER, tie_word_embeddings=True)),
    "Qwen3ForCausalLM": (text, DECODER | SHALLOW),
    "Gemma2ForCausalLM": (text, dict(DECODER, sliding_window=8)),
    "T5ForConditionalGeneration": (
        translation,
        dict(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1),
    ),
    "BartModel": (translation, SEQ2SEQ),
    "ViTForImageClassification": (image, VIT),
    "Dinov2Model": (any_image, VIT),
    "CLIPModel": (captioned, dict(text_config=SHALLOW, vision_config=VIT, projection_dim=8)),
    "SwinModel": (
        image,
        dict(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    ),
    "ConvNextModel": (any_image, dict(num_stages=2, hidden_sizes=[8, 16], depths=[2, 1])),
    "ResNetModel": (any_image, dict(embedding_size=8, hidden_sizes=[16, 32], depths=[3, 1])),
    "MobileNetV2Model": (image, dict(image_size=32, depth_multiplier=0.25)),
    "WhisperModel": (spectrogram, dict(SEQ2SEQ, num_mel_bins=8, max_source_positions=20)),
    "Wav2Vec2ForCTC": (
        waveform,
        dict(SHALLOW, conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3]),
    ),
}


def build(name, options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options)).eval()
    # Fresh biases are 0 and fresh norms 1, which would hide a weight that is read wrongly.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            scale = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1
            noise = torch.randn_like(tensor) * scale
            tensor.copy_(noise if tensor.ndim > 1 else tensor + noise)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_architecture(client, name):
    make, options = MODELS[name]
    model, example = build(name, options), make(2, 9)
    axes = {key: [0, 2] if make is any_image else AXES.get(key, [0, 1]) for key in example}
    check(client, model, example, [make(1, 5), make(3, 21)], axes, "f16", tolerance=0.03)
