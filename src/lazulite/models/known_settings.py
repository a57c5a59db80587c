"""Every setting that a config.json may have. Any other might make it another model."""

from lazulite.formats import Settings, generation_config
from lazulite.formats.settings import names

_READ = names("""
    model_type architectures auto_map vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps tie_word_embeddings
    attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types
    max_position_embeddings max_sequence_length original_max_position_embeddings
    rope_theta rope_scaling rope_parameters rope_traditional rope_interleaved partial_rotary_factor
    quantization quantization_config
""")
_ABOUT_THE_FILE = names("""
    _* *_version version *_name name *name_or_path base_model author* license description notes
    unsloth* mergekit* transformers.js_config is_llama_config tokenizer_* *_token_id *_token_ids
    *_token format metadata tags num_parameters padding_side
    dtype *_dtype bf16 fp16 fp32 use_bfloat16
""")
_ABOUT_TRAINING = names("""
    *dropout *dropout_prob *dropout_rate *_pdrop initializer_* init_std gradient_checkpointing*
    pretraining_tp loss_type tf_legacy_loss neftune_noise_alpha freeze_* fuse_* use_liger*
    finetuning_task problem_type num_labels id2label label2id task_specific_params prefix
""")
_ABOUT_RUNNING = names("""
    *attn_implementation *flash_att* use_flash* use_xformers use_memory_efficient_attention
    output_past output_router_logits return_dict torchscript chunk_size_feed_forward is_decoder
    tie_encoder_decoder keys_to_ignore_at_inference *_plan device_map pipeline_*
""")
# The tensors show these, and are checked.
_RESTATED = names("""
    bias use_bias *qkv_bias attention_out_bias o_proj_bias lm_head_bias kv_channels
    num_key_value_groups num_kv_heads shared_input_output_embedding *_vocab_size
    pad_vocab_size_multiple make_vocab_size_divisible_by multiple_of ffn_dim_multiplier
    num_experts num_local_experts num_nextn_predict_layers
""")
# Left by other programs, and read by neither transformers nor mlx-lm for these families.
_LEFT_OVER = names("""
    model_max_length max_model_len max_seq_len max_seq_length seq_length n_positions n_ctx
    layer_norm_eps layer_norm_epsilon dual_chunk_attention_config
""")
_KNOWN = _READ.union(
    *(_ABOUT_THE_FILE, _ABOUT_TRAINING, _ABOUT_RUNNING, _RESTATED, _LEFT_OVER),
    *(generation_config.INHERITED, generation_config.HARMLESS),
)
_OFF = {
    **dict.fromkeys(["is_causal", "causal", "use_rope"], True),
    **dict.fromkeys(["is_encoder_decoder", "add_cross_attention", "quantize_activations"], False),
    **dict.fromkeys(["alibi", "use_alibi", "use_mrope", "use_qk_norm", "qk_layernorm"], False),
    **dict.fromkeys(["use_bidirectional_attention", "use_logn_attn", "use_dynamic_ntk"], False),
    **dict.fromkeys(["logit_scale", "scale_emb", "rope_ratio", "rotary_pct"], 1),
    "hidden_activation": "silu",
    "position_embedding_type": "rope",
    "rope_type": "default",
}


def refuse_unknown_settings(config: Settings) -> None:
    """Raise for a setting that is neither read nor known to leave the logits as they are."""
    config.refuse_unknown(_KNOWN, _OFF)
    if "AutoModelForCausalLM" in config.section("auto_map"):
        raise config.error(
            "auto_map", "a model's own code is never run. If it is not needed, remove that setting"
        )
