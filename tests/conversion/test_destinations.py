"""A conversion changes no file but those of the model that it replaces."""

import os

import pytest

import lazulite
from lazulite.convert import convert, save_model
from lazulite.files import staging
from lazulite.formats import read_checkpoint


@pytest.mark.parametrize("name", ["out", "out.gguf", "out.npz"])
@pytest.mark.parametrize("force", [False, True])
def test_of_two_conversions_to_one_place_the_second_is_refused(name, force, folder, tmp_path):
    dest, refusals = tmp_path / name, []

    def meanwhile(done, total):
        with pytest.raises(FileExistsError, match="Another process is writing") as refusal:
            convert(folder, dest, dtype="float32", force=force)
        refusals.append(refusal)

    assert convert(folder, dest, dtype="float16", progress=meanwhile).bits_per_weight < 17
    assert refusals and sorted(os.listdir(tmp_path)) == ["model", name]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.model", "chat_template.jinja"])
def test_a_folder_without_a_model_has_nothing_to_replace(name, folder, tmp_path):
    dest = tmp_path / "project"
    dest.mkdir()
    (dest / name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"its {name} would be lost"):
        convert(folder, dest, force=True)
    with pytest.raises(FileExistsError, match=f"its {name} would be lost"):
        save_model(dest, lazulite.load(folder)[0], read_checkpoint(folder))
    assert os.listdir(dest) == [name] and (dest / name).read_text() == "mine"


@pytest.mark.parametrize("swaps", [False, True])
def test_force_takes_the_former_templates_and_leaves_params(swaps, folder, tmp_path, monkeypatch):
    dest = convert(folder, tmp_path / "out").path
    (dest / "params.json").write_text("mine")
    (dest / "additional_chat_templates").mkdir()
    (dest / "additional_chat_templates/tool_use.jinja").write_text("stale")
    if not swaps:
        monkeypatch.setattr(staging, "_swapped", lambda *_: False)
    convert(folder, dest, force=True)
    assert (dest / "params.json").read_text() == "mine"
    assert not (dest / "additional_chat_templates").exists()
