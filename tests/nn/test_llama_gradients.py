import numpy as np
import pytest

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import read_checkpoint
from lazulite.models import build_model
from lazulite.utils import tree_flatten


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_match_transformers(reference, tmp_path, tied):
    torch, transformers = reference("torch"), reference("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=48,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        attention_bias=tied,
    )
    theirs = transformers.LlamaForCausalLM(config)
    for name, parameter in theirs.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    theirs.save_pretrained(tmp_path)
    tokens = torch.randint(50, (3, 20))
    expected = theirs(tokens, labels=tokens).loss
    expected.backward()

    model = build_model(read_checkpoint(tmp_path))

    def loss(tokens):
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    plain = nn.value_and_grad(model, loss)
    checkpointed = nn.value_and_grad(model, nn.utils.checkpoint(model, loss))
    for function in (plain, mx.compile(plain, inputs=model.state), checkpointed):
        value, gradients = function(mx.array(tokens.tolist()))
        assert value.item() == pytest.approx(expected.item(), rel=1e-5)
        gradients = dict(tree_flatten(gradients))
        for name, parameter in theirs.named_parameters():
            wanted = parameter.grad.numpy()
            error = np.abs(np.array(gradients.pop(name)) - wanted).max()
            assert error < 1e-4 * min(1, np.abs(wanted).max()), name
        assert not gradients
