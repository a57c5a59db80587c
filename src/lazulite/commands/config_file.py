"""`--config`: a training command's flags, from a YAML, TOML or JSON file."""

import difflib
import importlib
import re
from collections import Counter
from pathlib import Path
from typing import Any

import click

from lazulite.commands.reporting import describe


def read_config(ctx: click.Context, _: click.Parameter, file: str | None) -> None:
    """Make a file's settings the defaults of the flags, which check them as they would any."""
    if file is None:
        return
    parameters = {
        flag[2:].replace("-", "_"): parameter
        for parameter in ctx.command.params
        for flag in parameter.opts
        if flag.startswith("--") and flag != "--config"
    }
    defaults: dict[str, Any] = {}
    ctx.default_map = defaults
    for key, value in _flattened(_parse_config(Path(file).expanduser())):
        name = key.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
        if name not in parameters:
            close = difflib.get_close_matches(name, parameters, n=1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists them."
            raise click.BadParameter(f"{file} sets {key}, which is not a flag. {hint}")
        if value is None:
            continue
        if name == "model_code":
            # Such files come with models and recipes, and nobody expects settings to run code.
            raise click.BadParameter(
                f"{file} sets {key}, but only the command line may name code to run. "
                "Give --model-code there."
            )
        parameter = parameters[name]
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict | tuple) for item in items):
            # YAML's aliases can make the text of a nested value endless.
            raise click.BadParameter(f"{file} sets {key}, but it takes no nested values.")
        texts = [_text(item, parameter) for item in items]
        given = texts if parameter.multiple else ",".join(texts)
        try:
            parameter.type_cast_value(ctx, given)
        except click.BadParameter as error:
            raise click.BadParameter(f"{file} sets {key}, but {error.message}") from None
        if defaults.setdefault(str(parameter.name), given) != given:
            raise click.BadParameter(f"{file} sets {parameter.opts[0]} twice. Keep one.")


def _text(value: object, parameter: click.Parameter) -> str:
    """A value as it would be typed. Programs that write JSON often give a count as 20.0."""
    is_count = isinstance(parameter.type, click.types.IntParamType)
    return re.sub(r"(?<=\d)\.0*$", "", str(value)) if is_count else str(value)


def _flattened(settings: dict[Any, Any]) -> list[tuple[str, Any]]:
    """Also reads `lora_parameters`, the section in which mlx-lm's files keep LoRA's settings."""
    flat = []
    for key, value in settings.items():
        if key == "lora_parameters" and isinstance(value, dict):
            flat += [("lora_targets" if k == "keys" else f"lora_{k}", v) for k, v in value.items()]
        else:
            flat.append((str(key), value))
    return flat


def _parse_yaml(text: str) -> Any:
    """Values stay text, as on the command line. YAML would read `no` as false and `010` as 8."""
    yaml = importlib.import_module("yaml")
    loader = yaml.SafeLoader(text)
    kinds = ("bool", "int", "float", "timestamp")
    loader.yaml_constructors = loader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": yaml.SafeLoader.construct_yaml_str for kind in kinds
    }
    root = loader.get_single_node()
    if isinstance(root, yaml.MappingNode):
        names = Counter(key.value for key, _ in root.value if isinstance(key.value, str))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise yaml.YAMLError(f"it sets {repeated[0]} twice. Keep one.")
    return root and loader.construct_document(root)


def _parse_config(path: Path) -> dict[Any, Any]:
    import tomllib

    from lazulite.files.text import parse_object, read_text

    yaml = importlib.import_module("yaml")
    try:
        text = read_text(path)
        if path.suffix.lower() == ".json":
            return parse_object(text, str(path))
        settings = tomllib.loads(text) if path.suffix.lower() == ".toml" else _parse_yaml(text)
    except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        raise click.BadParameter(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise click.BadParameter(f"{path} is nested too deeply.") from None
    except (OSError, ValueError) as error:
        raise click.BadParameter(describe(error)) from None
    if not isinstance(settings, dict | None):
        raise click.BadParameter(f"{path} must hold names and values, as in `batch_size: 8`.")
    return settings or {}
