"""Writes typed programs, and says what real Python makes of them: snippets.py SEED COUNT

Each snippet is a few random lines that run on one device, with plain tensors. A line of output has
its text, and for each name an observing line and the tensor `out` which that line gives. A snippet
that ends in an exception has no observations, and must be refused.
"""

import json
import random
import re
import sys
import warnings

import torch

HEADER = """import math
import torch
import torch.nn as nn
import torch.nn.functional as F
mesh = init_device_mesh("cpu", (2,))
"""
# A hole is <kind>. T is any tensor, X a floating one, W a leaf that requires grad, N a number,
# S a sequence and Q a random tensor. A capital after a dollar is a name to assign.
# `~` starts an indented line and `^` a plain one. `or_` and `not_` stand for the operators.
TENSORS = """
<T> + <T> | <T> - <N> | <N> - <T> | <N> / <T> | <T> * <N> | <N> * <T> | <T> / <N> | <T> ** 2
2 ** <T> | -<X> | +<X> | abs(<X>) | <T> @ <T> | <T> <cmp> <N> | <N> <cmp> <T> | <T> <cmp> <T>
(<T> > 0) & (<T> < 2) | not_(<T> == 1) | (<T> >= 1) or_ (<T> != 0) | <T> | <W>.grad
<W>.grad.clone()
<T>.detach() | <T>.data | <T>.clone() | <T>.contiguous() | <T>.float() | <T>.long() | <T>.bool()
<T>.bfloat16() | <T>.to(<dtype>) | <T>.to(<T>) | <T>.type_as(<T>) | <T>.to("cpu") | <T>.cpu()
<T>.T | <T>.t() | <T>.mT | <T>.view(-1) | <T>.reshape(-1) | <T>.flatten() | <T>.flatten(<dim>)
<T>.view(<T>.shape) | <T>.view(1, -1) | <T>.unsqueeze(<dim>) | <T>.squeeze()
<T>.expand(2, *<T>.shape) | <T>.transpose(0, <dim>) | <T>.flip(<dim>) | <T>.tril(<int>)
<T>.triu(<int>) | <T>.view_as(<T>) | <T>[<int>] | <T>[<slice>] | <T>[<slice>, <int>]
<T>[..., <slice>] | <T>[None, <slice>] | <T>[...] | <T>[<S>] | <T>[torch.tensor([<int>, 0])]
<T>[(<int>,)] | <T>[True] | <T>.narrow(0, <int>, 1) | <T>.select(<dim>, <int>) | <T>.sum()
<T>.sum(<dim>) | <T>.sum(dim=<S>) | <X>.mean(<dim>, keepdim=True) | <T>.prod() | <T>.max()
<T>.min(<dim>).values | <T>.max(<dim>)[<int>] | <T>.max(dim=<dim>).indices | <T>.argmax()
<T>.argmin(<dim>) | <T>.amax(<dim>) | <T>.cumsum(<dim>) | <T>.any() | <T>.all(<dim>) | <X>.var()
<X>.std(<dim>, unbiased=<flag>) | <X>.norm() | <X>.norm(1) | torch.norm(<X>, 2, <dim>)
torch.linalg.norm(<X>) | torch.linalg.norm(<X>, <ord>) | torch.linalg.norm(<X>, <ord>, <dim>)
sum(<T>) | sum(<S>) | max(<T>) | min(<T>, <T>) | torch.max(<T>, <T>) | torch.sum(<T>)
reversed(<T>) | torch.cat(<S>) | torch.stack(<S>, <dim>) | torch.cat([<T>, <T>], <dim>)
torch.where(<T> > 1, <T>, <N>) | <T>.where(<T> > 0, <T>) | <T>.masked_fill(<T> > 1, <N>)
<T>.clamp(<int>, 2) | <T>.clamp_min(0.5) | <X>.relu() | F.softplus(<X>) | F.softmax(<X>, <dim>)
<X>.square() | <X>.abs().rsqrt() | <T>.reciprocal() | F.mse_loss(<X>, <X>) | F.l1_loss(<X>, <X>)
F.rms_norm(<X>, <X>.shape[-1:]) | nn.ReLU(inplace=<flag>)(<X>) | nn.LayerNorm(2)(<X>)
nn.RMSNorm(2)(<X>) | torch.outer(<T>, <T>) | <X>.mm(<X>) | nn.Parameter(<X>) | torch.zeros_like(<T>)
torch.full_like(<T>, <constant>) | torch.ones_like(<T>, dtype=<dtype>) | torch.tensor(<S>)
torch.tensor(<constant>) | torch.full((2,), <constant>) | torch.ones(2, dtype=<dtype>)
torch.arange(<constant>) | torch.arange(<constant>, <constant>, <constant>)
torch.eye(<int>, <int>) | torch.linspace(<constant>, 2, <int>) | torch.zeros(<S>) | <S>[<int>]
<T> if <condition> else <T> | <X>.requires_grad_() | <X>.detach().requires_grad_() | <N> and <T>
torch.logical_and(<T>, <T>)
"""
NUMBERS = """
<constant> | <constant> | <N> | <N> + <N> | <N> * <N> | <N> - <N> | <N> / <N> | <N> // <N>
<N> % <N> | <N> ** <int> | -<N> | +<N> | not <N> | abs(<N>) | float(<N>) | int(<N>) | bool(<N>)
<N> <cmp> <N> | <T>.sum().item() | float(<T>.sum()) | int(<T>.max()) | bool(<T>.min()) | <T>.item()
len(<T>) | len(<S>) | <T>.numel() | <T>.ndim | <T>.size(<dim>) | <T>.requires_grad | <S> == <S>
<S> != <S> | <S>[<int>] | <T>.shape == <S> | <T>.shape == (2, 2) | <T>.shape == [2]
<T>.dtype == <dtype> | torch.equal(<T>, <T>) | torch.allclose(<X>, <X>) | sum(<S>) | max(<S>)
min(<N>, <N>) | max(<N>, <N>) | math.pow(<N>, 2) | pow(<N>, 2) | math.sqrt(<N>) | math.floor(<N>)
math.prod(<S>) | math.sqrt(<X>.abs().sum()) | <N> or <N> | <N> and <N> | <N> if <condition> else <N>
{1: 2, 1.0: 3, 2: 4}[<N>] | <T> is None | torch.equal(<Q>, <Q>)
"""
SEQUENCES = """
[<N>, <N>] | (<N>, <N>) | [<int>] | (<int>,) | [] | [<T>, <T>] | (<T>, <T>) | <S> | <S> | <S> + <S>
<S> * 2 | <S>[<slice>] | list(<S>) | tuple(<S>) | range(<int>) | range(3, <int>, -1) | <T>.shape
<T>.size()[1:] | <T>.chunk(<int>, <dim>) | <T>.split(<int>) | <T>.split([1, 1]) | <T>.split([<int>])
<T>.unbind(<dim>) | <T>.max(<dim>) | list(<T>) | [k * 2 for k in <S>] | (k for k in <S>)
reversed(<S>) | [*<S>, <N>] | [a + b for a, b in zip(<S>, <S>)] | [k for k, _ in enumerate(<S>)]
list(reversed(<S>))
"""
DRAWS = "torch.randn(3) | torch.randn(3) | torch.rand(3) | torch.randn((3,)) | <Q> | <Q>.clone()"
LINES = """
$T = <tensor> | $T = <tensor> | $T = <tensor> | $T = <tensor> | $T = <tensor> | $T = <tensor>
$T = <tensor> | $T = <tensor> | $N = <number> | $N = <number> | $N = <number> | $S = <sequence>
$S = <sequence> | $T = $T = <tensor> | $T, $T = <T>, <T> | $T, $T = <sequence>
$S = $S = <sequence> | $T, ($T, $N) = <tensor>, (<T>, <N>) | <T> <update> <N> | <T> <update> <T>
<name> <update> <N> | <list> += [<N>] | <list> *= 2 | <T>.<change> | <T>.<change>
<tensor>.<change> | del <name> | (<W> * <X>).sum().backward() | (<W> * <W> * <N>).sum().backward()
<X>.sum().backward() | (<W> ** 2).sum().backward() | <W>.grad = None | <W>.grad.zero_()
<W>.requires_grad = <flag> | <X>.requires_grad_(<flag>) | with torch.no_grad():~<simple>
with torch.no_grad():~<W> -= <W>.grad | with torch.no_grad():~<W>.mul_(2) | if <condition>:~<simple>
if <condition>:~print(<T>.<change>) | for $I in range(<int>):~<simple>
for $I in range(3):~<simple>~<simple> | for $T in <S>:~<simple>
for $I in range(2):~(<W> * <W>).sum().backward()~<simple> | for $T in [<T>, <T>]:~<simple>
def f():~<simple>^f() | <condition> and <T>.<change> | assert <number> | $Q = <draw> | $Q = <draw>
torch.manual_seed(<seed>)^$Q = <draw> | torch.manual_seed(<seed>)^$Q = <draw>^$Q = <draw>
torch.manual_seed(<seed>)^for $I in range(<int>):~$Q = <draw>
for $I in range(2):~torch.manual_seed(<N>)~$Q = <draw>
"""
SIMPLE = """
$T = <tensor> | $T = <tensor> | $N = <number> | $S = <sequence> | <T> <update> <N>
<name> <update> <N> | <T>.<change> | <list> += [<N>] | $T, $T = <T>, <T> | <W>.grad = None
$T = <W>.grad | $Q = <draw>
"""
CHANGES = """
add_(1) | mul_(<N>) | sub_(<T>) | div_(2) | zero_() | fill_(<N>) | neg_() | clamp_(max=1)
copy_(<T>) | relu_() | pow_(2) | tril_() | masked_fill_(<T> > 1, 0) | detach_() | t_()
unsqueeze_(0) | square_()
"""
GRAMMAR = {
    "tensor": TENSORS,
    "number": NUMBERS,
    "sequence": SEQUENCES,
    "draw": DRAWS,
    "line": LINES,
    "simple": SIMPLE,
    "change": CHANGES,
    "constant": "0 | 1 | 2 | 3 | -1 | -2 | 0.5 | 2.0 | -1.5 | 1.0 | True | False",
    "int": "0 | 1 | 1 | 2 | 2 | 3 | -1 | -2",
    "dim": "0 | 0 | 1 | -1",
    "seed": "0 | 0 | 1",
    "flag": "True | False",
    "ord": '1 | 2 | float("inf")',
    "slice": ": | 1: | :1 | ::2 | -1: | 1:9 | 2:1 | :-1 | ::-1",
    "cmp": "< | <= | > | >= | == | !=",
    "update": "+= | += | -= | *= | /= | **= | @=",
    "dtype": "torch.float32 | torch.int64 | torch.bool | torch.bfloat16 | float | bool",
    "condition": "<N> | <S> | <N> <cmp> <N> | <T>.shape == <S> | <T>.ndim > 1 | <T>.sum() > 0",
}
CHOICES = {kind: re.split(r" \| |\n", text.strip()) for kind, text in GRAMMAR.items()}
NAMES = {"T": "xyzw", "N": "nm", "S": "su", "Q": "pq", "I": "in"}
SHAPES = [(), (2,), (2,), (2, 2), (2, 2), (2, 2), (3, 2), (1, 2), (2, 1, 2)]
# Python raises these where the language is more lenient on purpose, such as `x.gelu()`.
LENIENT = (NameError, AttributeError)
# A loop that extends the list that it runs over, or a tower of powers.
NEVER_ENDS = r"in [su]:\s+[su] [+*]=|:\s[\s\S]*([nmi]) \*\*= [nmi]"


def is_number(value):
    return isinstance(value, (int, float))


def is_leaf(tensor):
    # Asking one of several views raises once their base has changed.
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


KINDS = {
    "T": torch.is_tensor,
    "X": lambda value: torch.is_tensor(value) and value.is_floating_point(),
    "W": lambda value: torch.is_tensor(value) and value.requires_grad and is_leaf(value),
    "N": is_number,
    "S": lambda value: hasattr(value, "__iter__") and not torch.is_tensor(value),
    "list": lambda value: isinstance(value, list),
    "name": lambda value: True,
}


def run(text):
    scope = {"init_device_mesh": lambda *_: None, "print": lambda *_: None}
    torch.manual_seed(12345)
    exec(text, scope)
    return scope


def variables(scope):
    return {name: value for name, value in scope.items() if len(name) == 1 and name not in "fF"}


def fill(kind, scope, draw):
    if kind == "Q":
        return draw.choice([name for name in NAMES["Q"] if name in scope] or ["torch.randn(3)"])
    if kind in KINDS:
        own = variables(scope).items()
        names = [name for name, value in own if name not in NAMES["Q"] and KINDS[kind](value)]
        if kind == "N" and (not names or draw.random() < 0.4):
            return f"({fill('constant', scope, draw)})"
        return draw.choice(names or (["[1, 2]"] if kind == "S" else ["undefined"]))
    text = draw.choice(CHOICES[kind])
    text = re.sub(r"\$(\w)", lambda hole: draw.choice(NAMES[hole[1]]), text)
    text = re.sub(r"<(\w+)>", lambda hole: fill(hole[1], scope, draw), text)
    if kind == "line":
        text = text.replace("~", "\n    ").replace("^", "\n")
        text = text.replace(" or_ ", " | ").replace("not_(", "~(")
    return f"({text})" if kind == "tensor" else text


def first_lines(draw):
    def values(shape, pool):
        return [values(shape[1:], pool) for _ in range(shape[0])] if shape else draw.choice(pool)

    shape, floats = draw.choice(SHAPES), [1.0, 2.0, -1.0, 0.5, 3.0, -2.5, 4.0]
    other = draw.choice([floats, floats, [1, 2, 3, -1, 0], [True, False]])
    return (
        f"w = torch.tensor({values(shape, floats)}, requires_grad=True)\n"
        f"x = torch.tensor({values(draw.choice([shape, shape[-1:]]), floats)})\n"
        f"y = torch.tensor({values(shape, other)})\n"
        + draw.choice(["", "(w * w).sum().backward()\n"])
    )


def observers(path, value):
    """Expressions whose tensors together show the value, its dtype and its gradient."""
    if torch.is_tensor(value):
        yield f"{path}.detach().clone()"
        yield f"torch.tensor({path}.requires_grad)"
        yield f"{path}.grad.clone()"
    elif is_number(value):
        yield f"torch.tensor(True) * {path}"
    elif isinstance(value, (list, tuple, range)):
        yield f"torch.tensor(len({path}))"
        for at in {0, len(value) - 1} if value else ():
            yield from observers(f"{path}[{at}]", value[at])


def observations(scope):
    own = variables(scope)
    found = [e for name in own if name not in NAMES["Q"] for e in observers(name, own[name])]
    if all(name in own for name in NAMES["Q"]):
        found.append("torch.tensor(True) * torch.equal(p, q)")
    for expression in found:
        try:
            out = eval(expression, scope)
        except (RuntimeError, OverflowError, AttributeError):
            continue
        dtype = str(out.dtype).removeprefix("torch.")
        values = [repr(float(each)) for each in out.flatten().tolist()]
        yield {"line": f"out = {expression}", "shape": out.shape, "dtype": dtype, "values": values}


def snippet(draw):
    text = HEADER + first_lines(draw)
    scope, wanted = run(text), draw.randint(1, 5)
    while wanted:
        line = fill("line", scope, draw)
        if re.search(NEVER_ENDS, line):
            continue
        longer = f"{text}{line}\n"
        try:
            scope = run(longer)
        except LENIENT:
            continue
        except Exception as error:
            if draw.random() < 0.03:
                return {"text": longer, "raises": f"{type(error).__name__}: {error}"[:200]}
            continue
        text, wanted = longer, wanted - 1
    return {"text": text, "observations": list(observations(scope))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seed, count = map(int, sys.argv[1:])
    for case in range(count):
        print(json.dumps(snippet(random.Random(f"{seed} {case}"))))
