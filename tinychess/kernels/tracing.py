"""Trace a model's own code into a graph of torch primitives, and replace the operations that have kernels.

An operation is recognised by the primitives that it runs, never by its name or class. So a copy of a model matches
wherever it is unchanged, and whatever was edited or inserted stays in the graph and runs in torch.

Tracing runs on a shallow copy of the module tree and patches nothing global, so other threads can use the model.
"""

import inspect
import logging
import operator
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, map_aggregate

_COMMUTATIVE_OPERATORS = (operator.add, operator.mul)
_TRACING_LOCK = threading.RLock()

_Bindings = dict[fx.Node, object]  # from the nodes of a definition to the nodes or literals that they match


class TracingError(Exception):
    """A function does something that a graph cannot record."""


def _apply_in_place(operator_name: str, *operands: object) -> object:
    return getattr(operator, operator_name)(*operands)


def _assign_item(container: Tensor, key: Tensor, value: Tensor) -> None:
    """Like `operator.setitem`, which torch.compile does not support on tensors."""
    container[key] = value


class _Proxy(fx.Proxy):
    """Also records item assignment and augmented assignment, which change a tensor that may have other references."""

    def _record_in_place(self, operator_name: str, *operands: object) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", _apply_in_place, (operator_name, self, *operands), {})

    def __setitem__(self, key: object, value: object) -> None:
        self.tracer.create_proxy("call_function", _assign_item, (self, key, value), {})

    __iadd__ = partialmethod(_record_in_place, "iadd")
    __isub__ = partialmethod(_record_in_place, "isub")
    __imul__ = partialmethod(_record_in_place, "imul")
    __itruediv__ = partialmethod(_record_in_place, "itruediv")


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__(fx.Graph())
        self._device_type = device_type
        self._weight_proxies: dict[Tensor, fx.Proxy] = {}
        self._initial_attributes: dict[nn.Module, dict[str, object]] = {}  # of each module's copy

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type):
            raise TracingError("A graph cannot record no_grad, autocast or an autograd.Function.")
        return _Proxy(node, self)

    def create_arg(self, a: object) -> Argument:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        if a in self._weight_proxies:
            return self._weight_proxies[a].node
        if a.requires_grad:
            raise TracingError("A tensor that requires gradients was computed outside the module tree.")
        return insert_call(self.graph, lambda: a)

    def create_input(self, index: int) -> fx.Proxy:
        return self.proxy(self.graph.placeholder(f"input_{index}"))

    def _get_weight_proxy(self, weight: Tensor | None, path: str) -> fx.Proxy | None:
        if weight is None:
            return None
        if weight not in self._weight_proxies:
            self._weight_proxies[weight] = self.proxy(self.graph.create_node("get_attr", path))
            vars(self._weight_proxies[weight])["device"] = weight.device
        return self._weight_proxies[weight]

    def copy_module(self, module: nn.Module, prefix: str = "") -> nn.Module:
        """Return a shallow copy of the module tree, with proxies for its parameters and buffers."""
        if module._backward_hooks or module._backward_pre_hooks:
            raise TracingError(f"A graph cannot record the backward hook of {type(module).__name__}.")
        module_copy = object.__new__(type(module))
        attributes = vars(module_copy)
        attributes.update(vars(module))
        for kind in ("_parameters", "_buffers"):
            weights = attributes[kind].items()
            attributes[kind] = {name: self._get_weight_proxy(weight, prefix + name) for name, weight in weights}
        attributes["_modules"] = {
            name: None if child is None else self.copy_module(child, f"{prefix}{name}.")
            for name, child in module._modules.items()
        }
        if prefix:
            is_overridden = "forward" in attributes  # then it is bound to the original module
            record_call = self._record_opaque_call if is_overridden else partial(self._trace_forward, module_copy)
            attributes["forward"] = partial(record_call, prefix.removesuffix("."))
        self._initial_attributes[module_copy] = dict(attributes)
        return module_copy

    def require_unchanged_attributes(self, module_copy: nn.Module) -> None:
        for submodule in module_copy.modules():
            initial_attributes = self._initial_attributes[submodule]
            if list(map(id, vars(submodule).values())) != list(map(id, initial_attributes.values())):
                raise TracingError(
                    f"A graph cannot record an assignment to an attribute of {type(submodule).__name__}."
                )

    def _record_opaque_call(self, path: str, /, *args: object, **kwargs: object) -> fx.Proxy:
        """Record one node that runs a submodule in torch. Its forward hooks are traced around that node."""
        submodule = self.graph.create_node("get_attr", path)
        return self.create_proxy("call_method", "forward", (self.proxy(submodule), *args), kwargs)

    def _trace_forward(self, module_copy: nn.Module, path: str, /, *args: object, **kwargs: object) -> object:
        # fx creates the node of an attribute on first use, and the nodes of the arguments must survive a rollback.
        map_aggregate((args, kwargs), lambda value: value.node if isinstance(value, fx.Proxy) else None)  # type: ignore[type-var]
        node_count = len(self.graph.nodes)
        submodules = list(module_copy.modules())
        try:
            output = type(module_copy).forward(module_copy, *args, **kwargs)
            self.require_unchanged_attributes(module_copy)
        except Exception as error:  # code that is given a proxy for a tensor can raise an exception of any type
            logging.getLogger(__name__).debug("The module %s runs in torch: %r", path, error)
            for node in reversed(list(self.graph.nodes)[node_count:]):
                self.graph.erase_node(node)
            for submodule in submodules:
                vars(submodule).clear()
                vars(submodule).update(self._initial_attributes[submodule])
            return self._record_opaque_call(path, *args, **kwargs)
        return output


class _ShapeRecorder(fx.Interpreter):
    def run_node(self, n: fx.Node) -> object:
        value = super().run_node(n)
        if isinstance(value, Tensor):
            n.meta.update(shape=tuple(value.shape), dtype=value.dtype)
        return value


def _fork_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _get_random_state(device: torch.device) -> list[object]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)]


def _record_graph(
    function: Callable[..., object], module: nn.Module, example_inputs: Sequence[object], device: torch.device
) -> fx.Graph:
    tracer = _Tracer(device.type)
    placeholders = [tracer.create_input(index) for index in range(len(example_inputs))]
    inputs = [None if example is None else proxy for example, proxy in zip(example_inputs, placeholders, strict=True)]
    random_state = _get_random_state(device)
    module_copy = tracer.copy_module(module)
    tracer.graph.output(tracer.create_arg(function(module_copy, *inputs)))
    tracer.require_unchanged_attributes(module_copy)
    if _get_random_state(device) != random_state:
        raise TracingError("A random draw that does not depend on an input would become a constant.")
    for node in list(tracer.graph.nodes):
        if node.op == "get_attr" and not node.users:
            tracer.graph.erase_node(node)
    return tracer.graph


@torch.no_grad()
def _record_shapes(graph: fx.Graph, module: nn.Module, example_inputs: Sequence[object]) -> None:
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        _ShapeRecorder(module, graph=graph).run(*example_inputs, enable_io_processing=False)
    finally:
        for buffer, saved_buffer in saved_buffers:
            buffer.copy_(saved_buffer)


def trace_function(function: Callable[..., object], module: nn.Module, example_inputs: Sequence[object]) -> fx.Graph:
    """Return the graph of `function(module, *inputs)`, with each node's shape on `example_inputs`.

    Inputs that are None, config values and `module.training` become constants. A submodule that cannot be traced
    becomes one node. Raise `TracingError` if the code outside all submodules cannot be traced.
    """
    device = next(module.parameters()).device
    try:
        with _fork_random_state(device), torch.autocast(device.type, enabled=False):
            with torch.inference_mode(False), torch.enable_grad():
                graph = _record_graph(function, module, example_inputs, device)
            _record_shapes(graph, module, example_inputs)
    except Exception as error:  # as in `_trace_forward`
        raise TracingError(f"{type(error).__name__}: {error}") from error
    return graph


def get_shape(value: object) -> tuple[int, ...] | None:
    """Return a node's shape on the example inputs, or None if `value` does not stand for a tensor."""
    return value.meta.get("shape") if isinstance(value, fx.Node) else None


def get_dtype(value: object) -> torch.dtype | None:
    return value.meta.get("dtype") if isinstance(value, fx.Node) else None


def insert_call(graph: fx.Graph, function: Callable[..., object], *arguments: Argument) -> fx.Node:
    """Add a call at the graph's insertion point. Unlike fx, it accepts a callable that has no name."""

    def call_function(*values: object) -> object:
        return function(*values)

    return graph.call_function(call_function, arguments)


def may_mutate(node: fx.Node) -> bool:
    """Whether `node` may change a tensor in place, so that no read of a tensor can be moved past it."""
    if node.op not in ("call_function", "call_method"):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_in_place_method = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    has_output_argument = bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None
    return node.target in (_apply_in_place, _assign_item, "forward") or is_in_place_method or has_output_argument


@dataclass(frozen=True)
class Rule:
    """Call `replacement` wherever a graph runs the primitives of `definition`.

    Each parameter of `definition` that has no default matches any node or literal. `accepts` is called with those,
    and `replacement` with their values.
    """

    definition: Callable[..., Tensor]
    replacement: Callable[..., Tensor]
    accepts: Callable[..., bool] = lambda *_: True

    @cached_property
    def pattern(self) -> tuple[list[fx.Node], fx.Node]:
        """The nodes of the definition's arguments, and the node of its result."""
        parameters = inspect.signature(self.definition).parameters.values()
        argument_count = sum(parameter.default is parameter.empty for parameter in parameters)
        tracer = _Tracer()
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            arguments = [tracer.create_input(index) for index in range(argument_count)]
            result = tracer.create_arg(self.definition(*arguments))
        assert isinstance(result, fx.Node)
        return [argument.node for argument in arguments], result


def _match_node(pattern: fx.Node, value: object, bindings: _Bindings) -> Iterator[_Bindings]:
    if pattern in bindings:
        if bindings[pattern] == value:
            yield bindings
        return
    bindings = bindings | {pattern: value}
    if pattern.op == "placeholder":
        yield bindings
        return
    if not isinstance(value, fx.Node) or (value.op, value.target) != (pattern.op, pattern.target):
        return
    if value.kwargs.keys() != pattern.kwargs.keys():
        return
    keyword_values = [value.kwargs[name] for name in pattern.kwargs]
    for args in (value.args, value.args[::-1]) if value.target in _COMMUTATIVE_OPERATORS else (value.args,):
        yield from _match_value([*pattern.args, *pattern.kwargs.values()], [*args, *keyword_values], bindings)


def _match_value(pattern: object, value: object, bindings: _Bindings) -> Iterator[_Bindings]:
    """Yield each extension of `bindings` under which `pattern` equals `value`."""
    if isinstance(pattern, fx.Node):
        yield from _match_node(pattern, value, bindings)
    elif isinstance(pattern, slice) and isinstance(value, slice):
        bounds = [[each.start, each.stop, each.step] for each in (pattern, value)]
        yield from _match_value(bounds[0], bounds[1], bindings)
    elif isinstance(pattern, tuple | list) and pattern:
        if type(value) is type(pattern) and isinstance(value, tuple | list) and len(value) == len(pattern):
            for head_bindings in _match_value(pattern[0], value[0], bindings):
                yield from _match_value(list(pattern[1:]), list(value[1:]), head_bindings)
    elif type(value) is type(pattern) and value == pattern:
        yield bindings


def _apply_rule(node: fx.Node, rule: Rule) -> set[fx.Node]:
    """Replace the match of `rule` whose result is `node`. Return the nodes that were erased: none without a match."""
    argument_patterns, result_pattern = rule.pattern
    for bindings in _match_node(result_pattern, node, {}):
        arguments: list[Any] = [bindings[pattern] for pattern in argument_patterns]
        matched_nodes = {
            value for pattern, value in bindings.items() if pattern.op != "placeholder" and isinstance(value, fx.Node)
        }
        has_outside_user = any(each.users.keys() - matched_nodes for each in matched_nodes - {node})
        has_matched_argument = any(isinstance(each, fx.Node) and each in matched_nodes for each in arguments)
        if has_outside_user or has_matched_argument or not rule.accepts(*arguments):
            continue
        with node.graph.inserting_before(node):
            replacement = insert_call(node.graph, rule.replacement, *arguments)
        replacement.meta = node.meta | {"rule": rule}
        node.replace_all_uses_with(replacement)
        for matched_node in sorted(matched_nodes, reverse=True):
            node.graph.erase_node(matched_node)
        return matched_nodes
    return set()


def apply_rules(graph: fx.Graph, rules: Sequence[Rule]) -> None:
    """Replace every match with one node. Of the rules that end at a node the first wins, so list larger ones first."""
    erased_nodes: set[fx.Node] = set()
    for node in list(reversed(graph.nodes)):
        for rule in rules:
            if node not in erased_nodes:
                erased_nodes |= _apply_rule(node, rule)


def get_rule(node: object) -> Rule | None:
    """Return the rule that created `node`, if any."""
    return node.meta.get("rule") if isinstance(node, fx.Node) else None


def _generate_function(graph: fx.Graph) -> Callable[..., object]:
    """Return the graph as a function of the module and the inputs. A `GraphModule` would hold one module's weights."""
    code = graph.python_code(root_module="self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<traced graph>", "exec"), namespace)
    return namespace["forward"]


class TracedFunction:
    """`function(module, *inputs)`, traced and optimized once for each value of `module.training`.

    It reads the weights of the module that it is called with. If tracing fails, it calls `function` itself.
    """

    def __init__(
        self,
        function: Callable[..., object],
        example_inputs: Sequence[object],
        optimize: Callable[[fx.Graph], None],
    ) -> None:
        self._function = function
        self._example_inputs = example_inputs
        self._optimize = optimize
        self._graphs: dict[bool, fx.Graph] = {}
        self._generated_functions: dict[bool, Callable[..., object]] = {}

    def __deepcopy__(self, memo: object) -> "TracedFunction":
        return self

    def _build_function(self, module: nn.Module) -> Callable[..., object]:
        try:
            graph = trace_function(self._function, module, self._example_inputs)
        except TracingError as error:
            logging.getLogger(__name__).info("The model runs in plain torch, because tracing failed: %s", error)
            return self._function
        self._optimize(graph)
        self._graphs[module.training] = graph
        return _generate_function(graph)

    def prepare(self, module: nn.Module) -> fx.Graph | None:
        """Trace now, as `torch.compile` requires. Return the optimized graph, or None if tracing failed."""
        with _TRACING_LOCK:
            if module.training not in self._generated_functions:
                self._generated_functions[module.training] = self._build_function(module)
        return self._graphs.get(module.training)

    def __call__(self, module: nn.Module, *inputs: object) -> Any:
        if module.training not in self._generated_functions:
            self.prepare(module)
        return self._generated_functions[module.training](module, *inputs)
