"""llama.cpp in this process, through its C API, with the same f16 weights as Halfpipe."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from bench.llama import Llama, check_token, scratch
from bench.measure import THREADS, cpu_info, require

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)


def check_instruction_sets() -> None:
    """A build for another CPU, such as a cached or packaged one, can be several times slower."""
    built_for, flags = llama_cpp.llama_print_system_info().decode(), cpu_info("flags").split()
    for flag, feature in {"avx2": "AVX2", "avx512f": "AVX512"}.items():
        if flag in flags and f"{feature} = 1" not in built_for:
            raise SystemExit(
                f"llama.cpp was built without {feature}. To compile it for this CPU, run: pip "
                "install --force-reinstall --no-cache-dir --no-deps --no-binary=llama-cpp-python "
                "llama-cpp-python"
            )


@functools.cache
def as_gguf(llama: Llama) -> Path:
    path, config = Path(scratch().name) / "model.gguf", llama.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(llama.head_features)
    writer.add_value_length(llama.head_features)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(llama.rope_base)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in llama.weights():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its RoPE rotates neighbouring features together, and not the two halves of a head.
            halves = weight.reshape(-1, 2, llama.head_features // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = weight if weight.ndim == 2 else weight.astype(np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Context:
    """The KV caches of some conversations, which are numbered from 0."""

    def __init__(self, context: Any, batch: Any, conversations: int, vocabulary: int) -> None:
        self._context, self._batch, self._vocabulary = context, batch, vocabulary
        self._lengths = [0] * conversations

    def feed(self, ids: dict[int, Sequence[int]], answers: dict[int, int]) -> float:
        """Times one batch with each conversation's `ids`, and checks Halfpipe's `answers`."""
        batch, count, last = self._batch, 0, {}
        for conversation, tokens in ids.items():
            for token in tokens:
                batch.token[count], batch.pos[count] = token, self._lengths[conversation]
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, conversation
                batch.logits[count] = False
                self._lengths[conversation] += 1
                count += 1
            batch.logits[count - 1], last[conversation] = True, count - 1
        batch.n_tokens = count
        start = time.perf_counter()
        status = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_synchronize(self._context)
        seconds = time.perf_counter() - start
        require(status == 0, f"llama_decode returned {status}")
        for conversation, answer in answers.items():
            logits = llama_cpp.llama_get_logits_ith(self._context, last[conversation])
            check_token(answer, np.ctypeslib.as_array(logits, (self._vocabulary,)))
        return seconds

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        self._lengths = [0] * len(self._lengths)


@contextlib.contextmanager
def open_context(llama: Llama, conversations: int, length: int, flash: bool) -> Iterator[Context]:
    """With room for `length` tokens in each conversation, and with the weights paged in."""
    check_instruction_sets()
    with contextlib.ExitStack() as stack:
        path, defaults = bytes(as_gguf(llama)), llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(path, defaults)
        require(bool(model), f"llama.cpp cannot load {llama.folder}")
        stack.callback(llama_cpp.llama_model_free, model)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = conversations * length, conversations
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash)
        handle = llama_cpp.llama_init_from_model(model, options)
        require(bool(handle), f"llama.cpp cannot hold {conversations} conversations")
        stack.callback(llama_cpp.llama_free, handle)
        batch = llama_cpp.llama_batch_init(max(length, conversations), 0, 1)
        stack.callback(llama_cpp.llama_batch_free, batch)
        context = Context(handle, batch, conversations, llama.config["vocab_size"])
        context.feed({0: [0]}, {})
        context.clear()
        yield context
