"""Every setting that an adapter_config.json may have. Any other might change what it computes."""

from dataclasses import replace

from lazulite.formats.settings import Settings, names

# The tensors show which layers are adapted, and their ranks. The `_config` of an initialization
# does nothing unless `init_lora_weights` names it. `fan_in_fan_out` describes the base model's
# matrices, and not the two factors.
_PEFT = names("""
    peft_type lora_alpha alpha_pattern lora_dropout use_rslora init_lora_weights
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern bias
    ensure_weight_tying loftq_config eva_config corda_config astra_config lora_ga_config
    _* *_version task_type auto_mapping base_model_name_or_path revision inference_mode
    runtime_config qalora_group_size megatron_core merge_weights fan_in_fan_out
""")
# These start the two factors, and leave the base model as it is.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

# Beside the adapter's own settings, mlx-lm keeps all the options of the run that trained it.
_MLX = names("""
    fine_tune_type lora_parameters num_layers lora_layers rope_traditional _* *_version
    model *_path *_file config data *dataset* train* test* val_* seed iters epochs batch_size
    optimizer* learning_rate lr_* warmup* weight_decay steps_per_* save_every max_seq_length
    grad* mask_prompt clear_cache_threshold report_to project_name wandb* trust_remote_code
""")
_MLX_PARAMETERS = names("rank scale dropout keys alpha")


def check_peft_settings(config: Settings) -> None:
    """Raise unless peft's settings describe plain low-rank updates of an unchanged model."""
    if config.text("peft_type").upper() != "LORA":
        raise config.error("peft_type", "only LORA is supported")
    if str(config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        raise config.error(
            "init_lora_weights",
            "an initialization that changes the base model is not supported. Merge it with peft",
        )
    _turned_on(config).refuse_unknown(_PEFT, {}, "only plain LoRA is supported. Merge it with peft")


def check_mlx_settings(config: Settings) -> None:
    """Raise unless mlx-lm's settings describe plain low-rank updates."""
    if config.text("fine_tune_type", "lora") != "lora":
        raise config.error("fine_tune_type", "only lora is supported")
    _turned_on(config).refuse_unknown(_MLX, {})
    _turned_on(config.section("lora_parameters")).refuse_unknown(_MLX_PARAMETERS, {})


def _turned_on(config: Settings) -> Settings:
    # Both programs write out every variant that they know, most of them as false or null.
    return replace(config, values={name: value for name, value in config.values.items() if value})
