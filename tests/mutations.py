"""Seeded damage: to IR text and TTIR by lines and tokens, and to Python by its syntax tree, so that it still parses."""

import ast
import copy
import re

_TOKEN = re.compile(r'"[^"\n]*"|[%^#@]?[\w.]+|\s+|.')
_NUMBERS = "0 -1 1 2 3 7 33 1025 65536 1048576 2147483647 -2147483648 4294967296 999999999 1e999 0x7fc00001 1.5"
_NUMBERS = [*_NUMBERS.split(), "9" * 19, "9" * 5000, "0x" + "f" * 40, "\u0663", "\u00b2"]
_TYPES = "i1 i8 i16 i32 i64 f16 bf16 f32 f64 f8e4m3 f8E5M2 index unknown *f32 **i8 !tt.ptr<f32> i33 N".split()  # noqa: SIM905
_TYPE = re.compile(r"b?[if](?:1|8|16|32|64)\b")
_ODD = ["\0", "\u00e9", "\u202e", "\u2028", "\ufeff", "\U0001f600", "\x1b[2J", "\r", "\x0c", "\\", '"', "\\ud800"]
_OPENERS = ["(", "[", "<", "{", "{\n", "tensor<", "!tt.ptr<", "*", "if true do { ", "loc(", " ", "1x", "1, "]


def _kind(token):
    return token[0] if not token[0].isalnum() else token[0].isdigit()


def _substituted(rng, text, pattern, choices):
    """One match, or all that read the same, so that a changed type or size may still be consistent."""
    if not (found := list(re.finditer(pattern, text))):
        return text
    old, new = rng.choice(found), rng.choice(choices)
    if rng.random() < 0.5:
        return re.sub(pattern, lambda other: new if other[0] == old[0] else other[0], text)
    return text[: old.start()] + new + text[old.end() :]


def _mutated_once(rng, text, other):
    roll = rng.random()
    if roll < 0.15:
        return _substituted(rng, text, r"(?<![%\d.#_a-wyz])\d+", _NUMBERS)
    if roll < 0.3:
        return _substituted(rng, text, _TYPE, _TYPES)
    if roll < 0.32:
        return text[: rng.randrange(len(text) + 1)]
    parts, spares = ((x.splitlines(True) if roll < 0.5 else _TOKEN.findall(x)) or ["\n"] for x in (text, other))
    at, to = rng.randrange(len(parts)), rng.randrange(len(parts))
    match rng.randrange(5 if roll < 0.5 else 11):
        case 0:
            del parts[at : at + rng.choice([1, 1, 2, 5])]
        case 1:
            parts[at], parts[to] = parts[to], parts[at]
        case 2:
            parts[at:at] = parts[at : at + rng.randint(1, 3)]
        case 3:
            parts.insert(at, rng.choice(spares))
        case 4:
            parts[at] = rng.choice(spares)
        case 5:
            parts[at] = parts[at][:1] + rng.choice(_ODD) + parts[at][1:]
        case 6:
            parts.insert(at, rng.choice(_OPENERS) * rng.choice([2, 40, 5000]))
        case _:  # a word for a word, or a value for a value
            at = rng.choice([k for k, part in enumerate(parts) if len(part.strip()) > 1] or [at])
            parts[at] = rng.choice([x for x in rng.choice([parts, spares]) if _kind(x) == _kind(parts[at])] or parts)
    return "".join(parts)


def mutated_text(rng, texts):
    text = rng.choice(texts)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = _mutated_once(rng, text, rng.choice(texts))
    return text


_EXPRESSIONS = """0; -0.0; 1; -1; True; None; ...; 1e999; 2j; 10**400; 1 << 10**12; 9**9**9; 1 / 0; 1 % 0; 1 << -1; b'x'
'\\ud800'; 'a' * 10**12; (); [[]]; {}; f'{@!r:>{@}}'; @[None]; @[:, None]; @[None, :, None]; @[...]; @[::2]; @[-9]; @.T
@.shape[1]; @.dtype; @.to(tl.int1); @.to(@); @.to(); -@; ~@; not @; @ * 0; @ ** @; (@, @); [*@]; (y := @); lambda: @
@ if @ else 0; @ and @; 0 < @ < 3; [y for y in @]; @(); @(**@); tl.where(@, @, 0); tl.where(); tl.sum(@, 99); tl.max(@)
tl.sum(@, axis=-9); tl.arange(0, 1 << 70); tl.arange(@, @); tl.zeros([@] * 3, @); tl.zeros((), tl.float32); tl.trans(@)
tl.full([], @, tl.int8); tl.dot(@, @); tl.load(@, @, @); tl.expand_dims(@, 9); tl.reshape(@, [3, -1]); float('nan')
float('x'); tl.broadcast_to(@, ()); tl.clamp(@, @, @); tl.permute(@, (0, 0)); tl.cumsum(@, True); \u00e9\u4e2d"""
_EXPRESSIONS = [*re.split(r"; |\n", _EXPRESSIONS), "0x" + "f" * 900]
_BLOCKS = ["if y:", "while y:", "for y in range(3):", "for y in tl.static_range(3):", "with y:", "def y():"]


def _places(tree, kind):
    """Each node of this kind in the bodies of the functions, as a list and an index or as a node and a field."""
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for node in (function, *(inner for statement in function.body for inner in ast.walk(statement))):
            for name, field in [("body", node.body)] if node is function else ast.iter_fields(node):
                owner, pairs = (field, enumerate(field)) if isinstance(field, list) else (vars(node), [(name, field)])
                yield from ((owner, key) for key, child in pairs if isinstance(child, kind))


def _mutate_tree(rng, tree):
    kind = rng.choice([ast.expr] * 6 + [ast.stmt] * 3 + [ast.operator])
    places = [x for x in _places(tree, kind) if not isinstance(getattr(x[0][x[1]], "ctx", None), ast.Store)]
    if not places:
        return
    (owner, key), (other, other_key), roll = rng.choice(places), rng.choice(places), rng.random()
    if kind is ast.operator:
        owner[key] = rng.choice(ast.operator.__subclasses__())()
    elif roll < 0.3:
        owner[key] = copy.deepcopy(other[other_key])
    elif kind is ast.expr:
        owner[key] = ast.parse(rng.choice(_EXPRESSIONS).replace("@", f"({ast.unparse(owner[key])})")).body[0].value
    elif roll < 0.5:
        owner[key] = ast.parse(rng.choice(["pass", "return", "break", "del y", "y: int", "y = z = 0"])).body[0]
    elif roll < 0.7:
        owner[key:key] = [owner[key]] * rng.choice([1, 40])
    else:
        for _ in range(rng.choice([1, 2, 25])):
            block = ast.parse(f"{rng.choice(_BLOCKS[: rng.choice([4, 4, 4, 6])])} pass").body[0]
            block.body, owner[key] = [owner[key]], block


def mutated_python(rng, sources):
    while True:
        tree = ast.parse(rng.choice(sources))
        try:
            for _ in range(rng.choice([1, 1, 2, 4])):
                _mutate_tree(rng, tree)
            text = ast.unparse(tree)
            ast.parse(text)
            return text
        except (SyntaxError, ValueError):  # such as a slice outside a subscript
            continue
