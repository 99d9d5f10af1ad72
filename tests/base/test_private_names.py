"""The private names of torch, `transformers` and `peft` that the source uses still exist.

It finds them in the source and imports nothing of Shardwise itself, so one run names all that a release has taken away.
"""

import ast
import collections
import contextlib
import functools
import pkgutil
import re
from pathlib import Path

import peft
import torch
import transformers as tf

from shardwise.base import torch_compat

SOURCE = Path(__file__).parents[2] / "src" / "shardwise"
LIBRARIES = ("torch", "transformers")
_BY_NAME = ("getattr", "hasattr", "setattr", "attrgetter", "object")  # the last is `mock.patch.object`


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def dotted(node, roots):
    """The full name of an expression such as `aten._softmax.default`, if it starts at something imported."""
    if isinstance(node, ast.Name):
        return roots.get(node.id)
    owner = isinstance(node, ast.Attribute) and dotted(node.value, roots)
    return f"{owner}.{node.attr}" if owner else None


def imported(tree):
    """What each imported name stands for."""
    roots = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if isinstance(node, ast.ImportFrom):
                roots[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                roots[alias.asname or top] = alias.name if alias.asname else top
    return roots


def own_names(tree):
    """The functions, classes and attributes that the source itself defines."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield from (
                item.name for item in node.body if isinstance(item, ast.FunctionDef | ast.AsyncFunctionDef)
            )
        if isinstance(node, ast.ClassDef):
            yield from (item.target.id for item in node.body if isinstance(item, ast.AnnAssign))
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


def uses(tree, roots):
    """Each name with its line. It is in full if its owner is imported, and else it is only the attribute."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node.lineno) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, node.lineno) for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield dotted(node, roots) or node.attr, node.lineno
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+", str(node.value)):
            yield node.value, node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _BY_NAME:
            owner = node.args and dotted(node.args[0], roots)
            for text in (argument.value for argument in node.args[:2] if isinstance(argument, ast.Constant)):
                yield f"{owner}.{text}" if owner else str(text), node.lineno
        elif isinstance(node, ast.Tuple) and all(isinstance(item, ast.Constant) for item in node.elts):
            texts = [str(item.value) for item in node.elts]
            if all(texts):  # a table of attributes, and not one of suffixes
                yield from ((text, node.lineno) for text in texts)


def private_names(folder):
    """Where each private name that is not the source's own, or Python's, is first used."""
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(folder.rglob("*.py"))}
    known = {
        *dir(collections.namedtuple("Any", ())),
        *(name for tree in trees.values() for name in own_names(tree)),
    }
    # Such as `aten = torch.ops.aten`, which other files import.
    aliases = {
        node.targets[0].id: name
        for tree in trees.values()
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        if (name := dotted(node.value, imported(tree)))
    }
    found = {}
    for path, tree in trees.items():
        roots = aliases | imported(tree)
        roots |= {name: aliases[name] for name in aliases if roots[name].startswith(f"{folder.name}.")}
        for name, line in uses(tree, roots):
            first, *rest = name.split(".")
            if any(map(is_private, rest)) if first in LIBRARIES else is_private(name) and name not in known:
                found.setdefault(name, f"{path.relative_to(folder)}:{line}")
    return found


@functools.cache
def attributes_of_objects():
    """Those of one object of each kind that the source looks into. Add one here if the source meets a new kind."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, vocab_size=8))
    optimizer = torch.optim.SGD(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()

    @torch.library.custom_op("private_names::copy", mutates_args=())
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    tensor, library = torch.zeros(1), torch.library.Library("private_names", "FRAGMENT")
    adapted = peft.get_peft_model(tf.LlamaForCausalLM(model.config), peft.LoraConfig())
    objects = (
        model,
        adapted,
        adapted.get_base_model().model.layers[0].self_attn.q_proj,
        model.config,
        model.generation_config,
        tf.TrainingArguments(use_cpu=True),
        optimizer,
        copy,
        library,
        tensor,
        tensor.untyped_storage(),
        torch_compat.new_symbol(torch_compat.new_shape_env(), 2).node,
        model.lm_head.weight.sum().grad_fn,
        torch.nn.modules._functions.BackwardHookFunction._backward_cls,
        torch.ops.aten.add.Tensor,
        pkgutil.resolve_name("torch._inductor.codegen.triton.TritonKernel"),
        pkgutil.resolve_name("torch._inductor.utils.IndentedBuffer")(),
    )
    return {name for instance in objects for name in dir(instance)}


def exists(name):
    if "." not in name:
        return name in attributes_of_objects()
    with contextlib.suppress(ImportError, AttributeError):
        pkgutil.resolve_name(name)
        return True
    # A build without CUDA lacks its functions, but has the type stubs of all builds.
    owner, _, function = name.rpartition(".")
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    return (
        owner == "torch._C" and not torch.version.cuda and f"def {function}(".encode() in stubs.read_bytes()
    )


def gone(folder):
    return {name: place for name, place in private_names(folder).items() if not exists(name)}


def test_no_private_name_has_gone():
    assert private_names(SOURCE)
    missing = [f"{name} ({place})" for name, place in gone(SOURCE).items()]
    assert not missing, "\n".join(
        [
            f"torch {torch.__version__}, transformers {tf.__version__} or peft {peft.__version__} lacks:",
            *missing,
        ]
    )


def test_each_way_of_using_a_name_is_found(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "ops.py").write_text("import torch\naten = torch.ops.aten")
    (package / "user.py").write_text("""
import os
import torch._lost_module
from torch import nn
from torch.utils._pytree import lost_function, tree_leaves
from transformers import cache_utils as caches
from package.ops import aten

class Own:
    def _method(self, module):
        self._field = module._buffers, module._lost_attribute, getattr(module, "_lost_by_name", None)
        os._exit(self._method, self._field, aten._softmax.default, aten._softmax.lost_overload, aten._lost_op)
        mock.patch.object(nn.Module, "_lost_method", caches._Lost, torch._C._lost_binding)
""")
    assert set(gone(package)) == {
        "torch._lost_module",
        "torch.utils._pytree.lost_function",
        "_lost_attribute",
        "_lost_by_name",
        "torch.ops.aten._softmax.lost_overload",
        "torch.ops.aten._lost_op",
        "torch.nn.Module._lost_method",
        "transformers.cache_utils._Lost",
        "torch._C._lost_binding",
    }


def test_the_private_names_of_torch_lie_in_one_module():
    """Apart from ATen's ops."""
    for path in sorted(set(SOURCE.rglob("*.py")) - {SOURCE / "base/torch_compat.py"}):
        tree = ast.parse(path.read_bytes())
        names = (
            name.split(".")
            for name, _ in uses(tree, imported(tree))
            if not name.startswith("torch.ops.aten.")
        )
        assert not [name for name in names if name[0] == "torch" and any(map(is_private, name))], path
