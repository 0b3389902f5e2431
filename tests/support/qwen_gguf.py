"""A tiny Qwen3.5, and its GGUF files as llama.cpp reads them."""

import gguf

from benchmarks.gguf_file import describe_tokenizer
from tests.support import multimodal, tiny


def model():
    settings = multimodal.WRAPPERS["qwen3_5"]["text_config"]
    return tiny.model("qwen3_5_text", vocab_size=259, tie_word_embeddings=False, **settings)


def write(model, tokenizer, path, **splitting):
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen35", **splitting)
    facts = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": config.head_dim,
        "value_length": config.head_dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "full_attention_interval": 2,
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "rope_dimension_count": config.head_dim // 2,
        "rope_dimension_sections": [*config.rope_parameters["mrope_section"], 0],
    }
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
    describe_tokenizer(writer, tokenizer)
    for name, weight in model.state_dict().items():
        writer.add_tensor(_name_of(name), _stored(name, weight).numpy())
    for step in "header", "kv_data", "tensors":
        getattr(writer, f"write_{step}_to_file")()
    writer.close()


def _name_of(name):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.QWEN35, 2)
    return names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))


def _stored(name, weight):
    if name.endswith("A_log"):
        return -weight.exp()
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return weight + 1
    return weight.squeeze()
