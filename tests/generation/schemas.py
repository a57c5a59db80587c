"""Seeded random JSON schemas."""

NAMES = ["a", "b", "type", "minProperties", "x y", "é", 'q"', "a/b", "\n"]
PATTERNS = ["^[a-c]{2,4}$", "ab", r"^\d+$", "^x|y$", r'^["\\]+$']
CONSTANTS = [None, True, 0, -1.5, "", "</s>", "日本", [1, "a"], {"k": None}]


def random_schema(chance, depth=3):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if chance.random() < 0.5}

    def several(most):
        return [random_schema(chance, depth - 1) for _ in range(chance.randint(1, most))]

    low = chance.randint(-20, 20)
    kinds = ["string", "integer", "number", "enum", "const", "types"]
    match chance.choice(kinds + 2 * ["object", "object", "array", "mix"] * (depth > 0)):
        case "string":
            lengths = some(minLength=chance.randint(0, 3), maxLength=chance.randint(3, 8))
            return {"type": "string", **lengths, **some(pattern=chance.choice(PATTERNS))}
        case "integer":
            return {"type": "integer", **some(minimum=low, exclusiveMaximum=low + 9, multipleOf=3)}
        case "number":
            return {"type": "number", **some(exclusiveMinimum=low / 4, maximum=low / 4 + 7.5)}
        case "enum":
            return {"enum": chance.sample(CONSTANTS, 3), **some(maxLength=2)}
        case "const":
            return {"const": chance.choice(CONSTANTS)}
        case "types":
            return {"type": chance.sample(["null", "boolean", "integer", "string"], 2)}
        case "array":
            counts = some(minItems=chance.randint(0, 2), maxItems=chance.randint(2, 4))
            return {
                "type": "array",
                "items": several(1)[0],
                **counts,
                **some(prefixItems=several(2)),
            }
        case "mix":
            return {chance.choice(["anyOf", "anyOf", "allOf", "oneOf"]): several(2)}
    properties = dict(zip(chance.sample(NAMES, 3), several(3), strict=False))
    return {
        "type": "object",
        "properties": properties,
        "additionalProperties": chance.choice([False, False, True, *several(1)]),
        **some(
            required=chance.sample(list(properties), chance.randint(1, len(properties))),
            minProperties=chance.randint(0, 2),
        ),
    }
