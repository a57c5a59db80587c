"""Reads Metal source, refuses what Metal's compiler would, and writes it as C++ for a target."""

import re
from dataclasses import dataclass

SLOTS = 31

KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\((.*?\]\])?\s*\)\s*\{", re.DOTALL)
TEMPLATE = re.compile(r"\btemplate\s*<[^;{}]*>\s*$")
PARAMETER = re.compile(r"\s*,?\s*(.*?)\s*\b\w+\s*(?:\[\[(\w+)(?:\((\d+)\))?\]\])", re.DOTALL)
INSTANCE = re.compile(r'template \[\[host_name\("(\w+)"\)\]\] kernel decltype\((.*)\) \2;')
ATTRIBUTE = re.compile(r"\[\[\w+(\(\d+\))?\]\]")
SHARED = re.compile(r"(?<=[;{}])(\s*)threadgroup\s+([\w:<>, ]+?)\s+(\w+)((?:\[[^\];]*\])*)\s*;")
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)

# What C++ and OpenCL accept, and Metal Shading Language 3.1 does not.
FORBIDDEN = {
    r"\b(?:double|long\s+long)\b": "Metal has no double or long long",
    r"\b(?:goto|new|delete|virtual|throw|try|typeid|asm)\b": "Metal lacks this part of C++",
    r"\bif\s+constexpr\b": "Metal is C++14",
    r"[=(,]\s*\[[&=\w, ]*\]\s*[({]": "Metal 3.1 has no lambdas",
    r"\b(?:struct|class)\s+\w+\s*:[^:]": "Metal has no derived classes",
    r"\b__(?!VA_ARGS__)\w+": "the host's built-in names are not Metal's",
    r"#\s*include\s*(?!\s|<metal_stdlib>)": "only <metal_stdlib> can be included",
    r"\bstatic\s+(?![^;(=]*\bconstant\b)[^;(={\\]*[;=]": "a static variable must be constant",
}
FORBIDDEN_OUTSIDE_BRACES = {
    r"\n(?:const|constexpr|float|int|uint)\b(?![^;(=]*\bconstant\b)[^;(=]*[;=]": (
        "a variable at program scope must be in the constant address space"
    ),
}
# Stricter than Metal, for the library's own kernels.
DISCOURAGED = {
    r"(?<![\w.])\d+\.\d*(?:e[-+]?\d+)?(?![\w.])": "a float literal needs its f",
    r"threadgroup_barrier\((?![^)]*mem_threadgroup)": "a barrier must order threadgroup memory",
}


class SourceError(Exception):
    pass


@dataclass
class Kernel:
    name: str
    is_template: bool
    # The macros of the target's header that give each parameter its value.
    arguments: list
    body: range


def check_rules(text, rules):
    for pattern, reason in rules.items():
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.end()) + 1
            raise SourceError(f"line {line}: error: {reason}: {found[0].strip()}")


def _outside_braces(text):
    """With the same line numbers."""
    depth, kept = 0, []
    for piece in re.split(r"([{}])", text):
        depth += (piece == "{") - (piece == "}")
        kept.append("\n" * piece.count("\n") if depth else piece)
    return "".join(kept)


def _argument(kind, attribute, slot):
    if attribute != "buffer":
        if kind not in ("uint", "uint3"):
            raise SourceError(f"error: [[{attribute}]] cannot have the type {kind}")
        return f"{'VECTOR' if kind == 'uint3' else 'SCALAR'}({attribute})"
    if int(slot) >= SLOTS:
        raise SourceError(f"error: buffer({slot}) is past the last slot")
    if kind[-1] not in "*&" or not re.search(r"\b(device|constant)\b", kind):
        raise SourceError(f"error: a buffer must point to device or constant memory: {kind}")
    return f"{'POINTER' if kind[-1] == '*' else 'REFERENCE'}({slot})"


def _block_end(text, start):
    depth = 1
    for brace in re.finditer(r"[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return start + brace.end()
    raise SourceError("error: a kernel has no end")


def kernels_in(text):
    for found in KERNEL.finditer(text):
        parameters = PARAMETER.findall(found[2] or "")
        slots = [slot for _, attribute, slot in parameters if attribute == "buffer"]
        if len(set(slots)) < len(slots):
            raise SourceError(f"error: {found[1]} uses a buffer slot twice")
        if any("," in re.sub(r"<.*>", "", kind) for kind, _, _ in parameters):
            raise SourceError(f"error: a parameter of {found[1]} has no attribute")
        yield Kernel(
            found[1],
            TEMPLATE.search(text, max(found.start() - 500, 0), found.start()) is not None,
            [_argument(*parameter) for parameter in parameters],
            range(found.end(), _block_end(text, found.end())),
        )


def _share(text, kernels):
    def declare(found):
        if not any(found.start() in kernel.body for kernel in kernels):
            raise SourceError(
                f"error: only a kernel can declare the threadgroup variable {found[3]}"
            )
        return f"{found[1]}THREADGROUP_VARIABLE({found[3]}, {found[4]}, {found[2]});"

    return SHARED.sub(declare, text)


def _in_spaces(text, target):
    if target == "opencl":
        spaces = {"device": "__global", "threadgroup": "__local", "thread": "__private"}
    else:
        text = re.sub(r"\bconst\s+constant\b|\bconstant\s+const\b", "constant", text)
        spaces = {"device": "", "threadgroup": "", "thread": "", "constant": "const"}
    words = rf"\b({'|'.join(spaces)})\b"
    return re.sub(words, lambda found: spaces[found[0]], text)


def _definitions_of_limits(text):
    """Here a half is a class, and C++14 cannot read a static member of one that is not defined."""
    members = sorted(set(re.findall(r"\bLimits<[^;{]*?>::(\w+)", text)))
    return [f"constexpr {T} Limits<{T}>::{name};" for T in ("half", "bfloat") for name in members]


def translate(source, target, strict=False):
    """C++ for "emulated", "cuda" or "opencl", with the same line numbers."""
    text = COMMENT.sub(lambda found: "\n" * found[0].count("\n"), source)
    check_rules(text, FORBIDDEN | (DISCOURAGED if strict else {}))
    check_rules(_outside_braces(text), FORBIDDEN_OUTSIDE_BRACES)
    kernels = list(kernels_in(text))
    arguments = {kernel.name: ", ".join(kernel.arguments) for kernel in kernels}

    def entry(name, function):
        call = f"{function}({arguments[function.partition('<')[0]]});"
        return "" if target == "opencl" else f"ENTRY({name}) {{ {call} }}"

    def instantiate(found):
        return entry(found[1], found[2]) or f"template decltype({found[2]}) {found[2]};"

    text = INSTANCE.sub(instantiate, _share(text, kernels))
    text = re.sub(r"\bkernel\s+void\b", "void", ATTRIBUTE.sub("", text))
    entries = [entry(kernel.name, kernel.name) for kernel in kernels if not kernel.is_template]
    return "\n".join([_in_spaces(text, target), *entries, *_definitions_of_limits(text), ""])
