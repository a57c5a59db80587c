"""The tokens that llama.cpp knows by their text, whatever type a GGUF file gives them."""

from collections.abc import Container, Mapping

from lazulite.formats.pieces import Kind

EOS_KEY = "tokenizer.ggml.eos_token_id"
# The token of each of these keys ends generation. Without the key, the first of its names does.
END_KEYS: dict[str, tuple[str, ...]] = {
    EOS_KEY: (),
    "tokenizer.ggml.eot_token_id": (),
    "tokenizer.ggml.eom_token_id": (),
    "tokenizer.ggml.fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "tokenizer.ggml.fim_rep_token_id": (
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ),
    "tokenizer.ggml.fim_sep_token_id": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# llama.cpp fails to load a model that is named as Phi-3 and lacks one of these.
PHI_3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")
_ENDS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>"),
    *("<turn|>", "<end_of_utterance>", "<|ifm|im_end|>", "[e~[", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend▁of▁sentence\uff5c>"),
}
_INFILL = {
    *(
        form.format(part)
        for part in ("prefix", "suffix", "middle")
        for form in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")
    ),
    *(form.format(part) for part in ("PRE", "SUF", "MID") for form in ("<{}>", "▁<{}>")),
    *(f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")),
}
_SHOWN = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}


def ends_by_name(names: Container[str]) -> set[str]:
    """Those of a vocabulary's `names` that end generation with no key to say so."""
    ends = {name for name in _ENDS if name in names}
    # Where other tokens end the reply, these only end a part of it.
    if {"<|return|>", "<|flush|>"} & ends and {"<|call|>", "<|calls|>"} & ends:
        ends.discard("<|end|>")
    if "<|tool_response>" in ends:
        ends.discard("</s>")
    return ends


def end_tokens(ids: Mapping[str, int], keyed: Mapping[str, int]) -> set[int]:
    """The tokens at which llama.cpp stops, given those that the file gives for `END_KEYS`."""
    ends = {ids[name] for name in ends_by_name(ids)} | set(keyed.values())
    for key, names in END_KEYS.items():
        if key not in keyed:
            ends.update([ids[name] for name in names if name in ids][:1])
    return ends


def corrected_kinds(ids: Mapping[str, int], keyed: Mapping[str, int]) -> dict[int, Kind]:
    """The tokens that llama.cpp matches whole even if they are typed NORMAL, and their kinds."""
    control = end_tokens(ids, keyed) - set(keyed.values())
    control |= {ids[name] for name in _INFILL | ends_by_name(ids) if name in ids}
    shown = {ids[name] for name in (*_SHOWN, "<|end|>") if name in ids} - control
    return dict.fromkeys(control, Kind.CONTROL) | dict.fromkeys(shown, Kind.USER_DEFINED)


def strips_spaces_after(model_name: str, token: str) -> bool:
    """GGUF has no key for this, so llama.cpp does it for Phi-3, which it knows by its name."""
    is_phi_3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    return is_phi_3 and (token == "</s>" or token not in PHI_3_TOKENS)
