"""Reads from a chained kernel's PTX what it can do before it has waited for the kernels before."""

import re
from collections import defaultdict

WAIT = "griddepcontrol.wait"
_WRITES = re.compile(r"(st|atom|red)\.(?!shared|local|param)|cp\.(async|reduce)\.bulk")
_READS = re.compile(r"ld\.(?!shared|local|param)|cp\.async\.c[ag]")


def statements(ptx):
    """Labels, and instructions as (predicate, opcode, operands)."""
    body = re.sub(r"//[^\n]*|^\s*\.loc[^\n]*", "", ptx[ptx.index(".entry") :], flags=re.M)
    body = body[body.index("{") : re.search(r"^\}\s*(\.|\Z)", body, flags=re.M).start()]
    for text in re.findall(r"\$\w+:|[^;$\s{}][^;]*;", body):
        if text.endswith(":"):
            yield text[:-1]
        elif not text.startswith("."):
            yield re.fullmatch(r"(@\S+)?\s*([\w.:]+)\s*(.*);", text, flags=re.S).groups()


def before_the_wait(code):
    """The instructions on any path from the entry that has not yet met the wait."""
    labels = {line: place for place, line in enumerate(code) if isinstance(line, str)}
    reached, pending = set(), [0]
    while pending:
        if (place := pending.pop()) in reached:
            continue
        reached.add(place)
        predicate, opcode, operands = (None, "", "") if place in labels.values() else code[place]
        if opcode.startswith("bra"):
            pending.append(labels[operands])
        if predicate or not opcode.startswith((WAIT, "bra", "ret", "exit")):
            pending.append(place + 1)
    return [code[place] for place in sorted(reached) if not isinstance(code[place], str)]


def _flattened(kinds):
    """Each member of a tuple is a parameter of its own."""
    return [x for kind in kinds for x in _flattened(kind)] if isinstance(kinds, tuple) else [kinds]


def main_loop(kernel):
    """The opcodes of the longest loop."""
    code = list(statements(kernel.asm["ptx"]))
    labels = {line: place for place, line in enumerate(code) if isinstance(line, str)}
    loops = [
        code[labels[line[2]] : place]
        for place, line in enumerate(code)
        if not isinstance(line, str) and line[1].startswith("bra")
    ]
    return [line[1] for line in max(loops, key=len) if not isinstance(line, str)]


def early_effects(kernel):
    """The arguments that it loads from before its wait, and what it does that is forbidden."""
    pointers = [
        {name} if kind.startswith("*") else set()
        for name, kinds in kernel.src.signature.items()
        for kind in _flattened(kinds)
        if kind != "constexpr"
    ]
    early = before_the_wait(list(statements(kernel.asm["ptx"])))
    origins = defaultdict(set)  # For each register, the pointers that it was computed from.
    for _ in range(3):  # A loop carries values backwards.
        for _, opcode, operands in early:
            target, *sources = re.findall(r"%\w+", operands) or [None]
            if parameter := opcode.startswith("ld.param") and re.search(r"param_(\d+)", operands):
                origins[target] |= pointers[int(parameter[1])]
            elif not opcode.startswith(("ld.", "st.", "prefetch")):
                origins[target].update(*(origins[source] for source in sources))
    loaded, forbidden = set(), []
    for _, opcode, operands in early:
        if _WRITES.match(opcode) or opcode in ("ret", "exit"):
            forbidden.append(opcode)
        elif _READS.match(opcode) or opcode.startswith("prefetch"):
            loaded |= origins[re.findall(r"\[\s*(%\w+)", operands)[-1]] or {"an unknown address"}
    return loaded, forbidden
