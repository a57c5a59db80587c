"""The settings that any config.json may have, though no model asks for them."""

from collections.abc import Collection, Mapping

from lazulite.formats import Settings, generation_config
from lazulite.formats.settings import names

# With these, other programs run code from a model's folder.
CODE_SETTINGS = ("auto_map", "model_file")

_READ_BY_LOADING = names("""
    model_type architectures auto_map tie_word_embeddings quantization quantization_config
""")
_ABOUT_THE_FILE = names("""
    _* *_version version *_name name *name_or_path base_model author* license description notes
    unsloth* mergekit* transformers.js_config tokenizer_* *_token_id *_token_ids
    *_token format metadata tags num_parameters padding_side
    dtype *_dtype bf16 fp16 fp32 use_bfloat16
""")
_ABOUT_TRAINING = names("""
    *dropout *dropout_prob *dropout_rate *_pdrop initializer_* init_std gradient_checkpointing*
    pretraining_tp loss_type tf_legacy_loss neftune_noise_alpha freeze_* fuse_* use_liger*
    finetuning_task problem_type num_labels id2label label2id task_specific_params prefix
    router_aux_loss_coef router_jitter_noise
""")
_ABOUT_RUNNING = names("""
    *attn_implementation *flash_att* use_flash* use_xformers use_memory_efficient_attention
    output_past output_router_logits return_dict torchscript chunk_size_feed_forward is_decoder
    tie_encoder_decoder keys_to_ignore_at_inference *_plan device_map pipeline_*
""")
_HARMLESS = _READ_BY_LOADING.union(
    *(_ABOUT_THE_FILE, _ABOUT_TRAINING, _ABOUT_RUNNING),
    *(generation_config.INHERITED, generation_config.HARMLESS),
)
_NEUTRAL = {
    **dict.fromkeys(["is_causal", "causal"], True),
    **dict.fromkeys(["is_encoder_decoder", "add_cross_attention", "quantize_activations"], False),
    **dict.fromkeys(["use_bidirectional_attention", "rope_traditional"], False),
}


def refuse_unknown_settings(
    settings: Settings, known: Collection[str], neutral: Mapping[str, object]
) -> None:
    """Raise for a setting that is not `known`, harmless to any model, or at its `neutral` value."""
    settings.refuse_unknown(_HARMLESS.union(known), {**_NEUTRAL, **neutral})


def refuse_for_training(settings: Settings) -> None:
    """Raise for a setting with which transformers would train a mixture of experts otherwise.

    It adds the loss that balances the experts only if it is asked for the routers' scores.
    """
    if settings.get("output_router_logits") and settings.get("router_aux_loss_coef") != 0:
        raise settings.error(
            "output_router_logits",
            "training has no loss that balances the experts. Set it to false, as transformers "
            "does by default, or set router_aux_loss_coef to 0",
        )
    if settings.get("router_jitter_noise"):
        raise settings.error("router_jitter_noise", "training adds no such noise. Set it to 0")


def refuse_other_models(settings: Settings, published_code: tuple[str, ...] = ()) -> None:
    """Raise if the settings ask for another class than the causal language model of their type.

    `published_code` has the classes in a model's folder that are known to be that model.
    """
    classes = settings.get("architectures")
    if classes and not any(ending in str(classes) for ending in ("ForCausalLM", "LMHeadModel")):
        raise settings.error("architectures", "only causal language models generate text")
    code = settings.section("auto_map").get("AutoModelForCausalLM")
    # The name of the repository that holds the code may come first.
    if code is not None and str(code).rpartition("--")[2] not in published_code:
        raise settings.error(
            "auto_map",
            "a model's own code is never run. If it is not needed, remove that setting. "
            "If it is, name a file that defines the model with --model-code",
        )
