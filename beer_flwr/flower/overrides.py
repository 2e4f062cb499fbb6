"""Reading what a strategy's own methods do to the model, without running them.

Running one would repeat its side effects, such as saving a checkpoint. The reading is cautious:
whatever it cannot follow counts as a change.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator

_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_STATUS = {"has_error", "has_content"}
_NOT_THE_MODELS = {"grid", "timeout", "evaluate_fn"}
_CHANGED = ast.Pass()  # bound to a name whose value is changed in place

Leaf = Callable[[ast.AST], bool]


class Method:
    """Raises OSError if it has no source."""

    def __init__(self, function: Callable[..., object]) -> None:
        try:
            [self._tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (TypeError, ValueError, SyntaxError) as error:
            raise OSError(error) from None
        self._nodes = list(ast.walk(self._tree))
        self._values: defaultdict[str, list[ast.AST]] = defaultdict(list)  # of each local name
        for node in self._nodes:
            self._note_bindings(node)
        for changed in self._changed():
            for name in self._sources(changed, set()):
                self._values[name].append(_CHANGED)

    def passes_on(self, name: str) -> bool:
        """Whether it hands the replies to `super().name`, and returns that model as it is."""
        calls = [call for call in self._calls(name) if _is_on_super(call)]

        def is_result(node: ast.AST) -> bool:
            return node in calls

        def is_model(node: ast.AST) -> bool:
            whole = _first_of(node)
            return self._only(whole, is_result) if whole else _is_none(node)

        def is_returnable(node: ast.AST) -> bool:
            if isinstance(node, ast.Tuple) and node.elts:
                return self._only(node.elts[0], is_model)
            return is_result(node)

        given = (argument for call in calls for argument in _arguments(call))
        return (
            bool(calls)
            and all(self._only(argument, _is_parameter) for argument in given)
            and all(self._only(value, is_returnable) for value in _returned(self._tree))
        )

    def runs_plain_rounds(self) -> bool:
        """Of a `start`: whether models and configs go from one stage to the next untouched."""
        stages = self._calls("configure_train", "configure_evaluate")
        aggregates, starts = self._calls("aggregate_train"), self._calls("start")
        starts = [call for call in starts if _arguments(call)]  # not a timer's
        replies = self._calls("send_and_receive")

        def is_untouched(node: ast.AST) -> bool:
            if whole := _first_of(node):
                return self._only(whole, aggregates.__contains__)
            is_empty = isinstance(node, ast.Call) and not _arguments(node)
            return _is_parameter(node) or node in replies or is_empty

        given = [each for call in starts for each in _arguments(call)]
        given += [each for call in stages + aggregates for each in _arguments(call)[1:]]
        complete = starts or (stages and aggregates)
        return bool(complete) and all(self._only(each, is_untouched) for each in given)

    def attributes_read(self) -> set[str]:
        return {name for node in self._nodes if (name := _own_attribute(node))}

    def attributes_changed(self) -> set[str]:
        parts = (part for changed in self._changed() for part in _chain(changed))
        return {name for part in parts if (name := _own_attribute(part))}

    def _calls(self, *names: str) -> list[ast.Call]:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        return [call for call in calls if getattr(call.func, "attr", None) in names]

    def _only(self, node: ast.AST, leaf: Leaf, seen: frozenset[str] = frozenset()) -> bool:
        """Whether every value that `node` can have is a `leaf`."""
        if isinstance(node, ast.Name):
            values = [] if node.id in seen else self._values.get(node.id, [_CHANGED])
            return all(self._only(value, leaf, seen | {node.id}) for value in values)
        if choices := _choices(node):
            return all(self._only(choice, leaf, seen) for choice in choices)
        return leaf(node)

    def _note_bindings(self, node: ast.AST) -> None:
        match node:
            case ast.arg(arg=name):
                self._values[name].append(node)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._bind(target, value)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
            ):
                self._bind(target, value)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                self._bind(target, ast.Attribute(items, "item"))

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id].append(value)
        elif isinstance(target, ast.Tuple | ast.List):
            written = value.elts if isinstance(value, ast.Tuple) else []
            for index, part in enumerate(target.elts):
                taken = ast.Subscript(value, ast.Constant(index))
                self._bind(part, written[index] if len(written) == len(target.elts) else taken)

    def _changed(self) -> Iterator[ast.expr]:
        """Whatever is assigned into, deleted from, or changed by a method of its own."""
        for node in self._nodes:
            match node:
                case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store()):
                    yield node
                case ast.AugAssign(target=target):
                    yield target
                case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _MUTATORS:
                    yield owner

    def _sources(self, node: ast.AST, seen: set[str]) -> set[str]:
        """The local names whose values `node` is, or is a part of."""
        root = _chain(node)[-1]
        if isinstance(root, ast.Name) and root.id not in seen | {"self"}:
            seen.add(root.id)
            for value in self._values.get(root.id, []):
                # The metrics beside a model are no part of it.
                if not (isinstance(value, ast.Subscript) and _index(value) == 1):
                    self._sources(value, seen)
        return seen


def _chain(node: ast.AST) -> list[ast.AST]:
    """`a.b[0].items()` and each thing that it is taken from, down to `a`."""
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner):
            return [node, *_chain(inner)]
        case ast.Call(func=ast.Attribute(value=inner, attr="items" | "values" | "get")):
            return [node, *_chain(inner)]
        case ast.Call(func=ast.Name(id="list" | "enumerate"), args=[inner]):
            return [node, *_chain(inner)]
    return [node]


def _choices(node: ast.AST) -> list[ast.expr]:
    """What an expression merely selects from or copies."""
    match node:
        case ast.IfExp(body=first, orelse=second):
            return [first, second]
        case ast.BoolOp(values=values):
            return values
        case ast.Starred(value=inner) | ast.Call(func=ast.Name(id="list"), args=[inner]):
            return [inner]
        case ast.ListComp(elt=ast.Name(), generators=[ast.comprehension(iter=items, ifs=tests)]):
            if all(map(_tests_status, tests)):
                return [items]
    return []


def _tests_status(test: ast.expr) -> bool:
    call = test.operand if isinstance(test, ast.UnaryOp) else test
    return isinstance(call, ast.Call) and getattr(call.func, "attr", None) in _STATUS


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, ast.FunctionDef):
            yield from _returned(child)


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords if each.arg not in _NOT_THE_MODELS)]


def _index(node: ast.Subscript) -> object:
    return node.slice.value if isinstance(node.slice, ast.Constant) else None


def _first_of(node: ast.AST) -> ast.expr | None:
    return node.value if isinstance(node, ast.Subscript) and _index(node) == 0 else None


def _is_on_super(call: ast.Call) -> bool:
    match call.func:
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
            return True
    return False


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_parameter(node: ast.AST) -> bool:
    return isinstance(node, ast.arg)


def _own_attribute(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None
