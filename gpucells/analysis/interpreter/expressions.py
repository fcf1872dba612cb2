"""A layer of the tracer: evaluate expressions to values."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Hashable, Iterator

from gpucells.analysis import magics, observations, scopes
from gpucells.analysis.interpreter import outside, reads, texts
from gpucells.analysis.interpreter.protocols import operator_name
from gpucells.analysis.interpreter.variables import Variables
from gpucells.analysis.libraries import names
from gpucells.model.paths import WILDCARD

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, NUMBER, UNKNOWN, Arguments, Atom, Fresh, Function, Library, Live, Parameter, Part,
    Scope, Value, constant, join, one, only_constant, part_of, unread, whole_of,
)  # fmt: skip

_NOT_LITERAL = (ast.Call, ast.Attribute, ast.Subscript)
_QUERY_VARIABLE = re.compile(r"@([A-Za-z_]\w*)")


@functools.cache
def method_for(prefix: str, node: str) -> str:
    """Interned, or Python's own cache of methods would miss."""
    return sys.intern(prefix + node)


class Expressions(Variables):
    has_hinted_reads = False  # --reads names a variable

    def evaluate(self, node: ast.expr | None) -> Value:
        if node is None:
            return UNKNOWN
        self.tick()
        result: Value = getattr(self, method_for("_evaluate_", type(node).__name__), self._operate)(node)
        if isinstance(node, _NOT_LITERAL) and (known := only_constant(result)):
            return one(known.through("a value"))  # None, or what unseen code has put there, is possible too
        return result or UNKNOWN

    def _operate(self, node: ast.expr) -> Value:
        operands = join(self.evaluate(c) for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr))
        self.use(operands)
        return UNKNOWN

    def test(self, node: ast.expr) -> Value:
        value = self.evaluate(node)
        self.use(value)
        return value

    def outcome(self, test: ast.expr) -> bool | None:
        """Of a test on a parameter that was given a literal, as `if save:`. None if it may go either way."""
        match test:
            case ast.Name(id=name) if len(value := self.scope.constants.get(name, NOTHING)) == 1:
                return None if (known := constant(value)) is ANY_KEY else bool(known)
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return None if (inverse := self.outcome(inner)) is None else not inverse
            case ast.Compare(ast.Name(id=name), [operator], [ast.Constant(value=other)]):
                known = constant(self.scope.constants.get(name, UNKNOWN))
                if known is not ANY_KEY and isinstance(operator, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
                    by_value = isinstance(operator, ast.Eq | ast.NotEq)
                    same = known == other and (by_value or type(known) is type(other))
                    return same == isinstance(operator, ast.Eq | ast.Is)
        return None

    def _evaluate_Constant(self, node: ast.Constant) -> Value:
        symbol = self.symbols.get(node)
        return one(Parameter(symbol) if symbol else Live(node.value))

    def _evaluate_Name(self, node: ast.Name) -> Value:
        return self.load(node.id)

    def _evaluate_Attribute(self, node: ast.Attribute) -> Value:
        match node.value:
            case ast.Call(func=ast.Name(id="super")) if self.scope.receiver:
                return self.inherited_attribute(self.scope.receiver, node.attr)
        return self.attribute(self.evaluate(node.value), node.attr)

    def _evaluate_Subscript(self, node: ast.Subscript) -> Value:
        value, key = self.evaluate(node.value), self.test(node.slice)
        if value == one(Library("sys.modules")):
            return self.import_by_name("importlib", constant(key))
        if not isinstance(node.slice, ast.Slice):
            by_object = self.operate("getitem", value, key) if self.mutable(key) else NOTHING
            return self.items_under(value, key) | by_object
        return join(
            self.collection(self.items(one(atom))) if self.is_collection(atom) else self.items(one(atom))
            for atom in value
        )

    def _evaluate_Await(self, node: ast.Await) -> Value:
        self.scoped = isinstance(node.value, ast.Call)
        value = self.test(node.value)
        return value | frozenset(
            Part(atom) for atom in value if isinstance(atom, Fresh) and not atom.role and atom.fields
        )

    def _evaluate_Starred(self, node: ast.Starred) -> Value:
        return self.elements(self.evaluate(node.value))

    def _evaluate_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        self.bind(node.target.id, value)
        return value

    def _evaluate_Yield(self, node: ast.Yield) -> Value:
        self.scope.yields |= self.evaluate(node.value)
        return UNKNOWN

    def _evaluate_YieldFrom(self, node: ast.YieldFrom) -> Value:
        self.scope.yields |= self.elements(self.evaluate(node.value))
        return UNKNOWN

    def _evaluate_IfExp(self, node: ast.IfExp) -> Value:
        self.test(node.test)
        if (outcome := self.outcome(node.test)) is not None:
            return self.evaluate(node.body if outcome else node.orelse)
        found: list[Value] = []
        self.either(
            lambda: found.append(self.evaluate(node.body)), lambda: found.append(self.evaluate(node.orelse))
        )
        return join(found)

    def _evaluate_BoolOp(self, node: ast.BoolOp) -> Value:
        found = [self.test(node.values[0])]
        self.maybe(lambda: found.extend(map(self.test, node.values[1:])))
        return join(found)

    def _evaluate_Compare(self, node: ast.Compare) -> Value:
        operands = join(map(self.evaluate, (node.left, *node.comparators)))
        if not all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            self.use(operands)
        return self._computed(operands) or NUMBER

    def _computed(self, operands: Value) -> Value:
        """What an operator makes belongs to the libraries of its operands. Nothing if they are Python's."""
        packages = set()
        for atom in operands:
            whole = whole_of(atom)
            if isinstance(atom, Part) and atom.sort:
                packages.add(atom.sort)
            elif isinstance(whole, Fresh):
                packages |= whole.sorts
            elif isinstance(whole, Live) and not self.inspector.is_own(type(whole.alike)):
                packages.add(str(type(whole.alike).__module__))
        sorts = set(map(names.described_in, packages)) - {names.PYTHON}
        return self.fresh_of(*sorts) if sorts else NOTHING

    def _evaluate_UnaryOp(self, node: ast.UnaryOp) -> Value:
        operand = self.test(node.operand)
        if isinstance(node.op, ast.USub) and isinstance(number := constant(operand), int):
            return one(Live(-number))
        usual = part_of(operand) if isinstance(node.op, ast.UAdd) else self._computed(operand) or NUMBER
        return usual | self.operate(operator_name(node.op), operand)

    def _evaluate_BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def combine(self, operator: ast.operator, left: Value, right: Value) -> Value:
        self.use(left | right)
        name = operator_name(operator)
        special = self.operate(name, left, right) | self.operate(f"r{name}", right, left)
        return special | self._combine_as_usual(operator, left, right)

    def _combine_as_usual(self, operator: ast.operator, left: Value, right: Value) -> Value:
        if texts.has_text(left | right):
            if isinstance(operator, ast.Add):
                return texts.combine(texts.concatenate, left, right)
            if isinstance(operator, ast.Div):
                return texts.combine(texts.join_path, left, right)
            if isinstance(operator, ast.Mod):
                return texts.combine(texts.fill_placeholders, left)
        if collections := frozenset(filter(self.is_collection, left | right)):
            return self.collection(self.items(collections) | UNKNOWN)
        has_number = _is_number(left) or _is_number(right)
        may_be_text = isinstance(operator, ast.Add | ast.Div | ast.Mod) and not has_number
        return self._computed(left | right) or (UNKNOWN if may_be_text else NUMBER)

    def _evaluate_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return texts.combine(texts.concatenate, *map(self.evaluate, node.values))

    def _evaluate_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.test(node.value)
        self.evaluate(node.format_spec)
        return value if node.format_spec is None and node.conversion == -1 else UNKNOWN

    def _evaluate_TemplateStr(self, node: ast.JoinedStr) -> Value:
        """A t-string keeps the objects themselves."""
        return one(self.fresh({ANY_KEY: join(map(self.evaluate, node.values))}))

    def _evaluate_Interpolation(self, node: ast.FormattedValue) -> Value:
        self.evaluate(node.format_spec)
        return self.evaluate(node.value)

    def _evaluate_Tuple(self, node: ast.Tuple) -> Value:
        values = [self.evaluate(element) for element in node.elts]
        if any(isinstance(element, ast.Starred) for element in node.elts):
            return self.collection(join(values))
        return self.row(values)

    def _evaluate_List(self, node: ast.List | ast.Set) -> Value:
        return self.collection(join(map(self.evaluate, node.elts)))

    _evaluate_Set = _evaluate_List

    def _evaluate_Dict(self, node: ast.Dict) -> Value:
        result = self.new_dict()
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                self.merge_into(result, self.evaluate(value))
                continue
            self.keep_keys(result, keys := self.test(key))
            if (at := constant(keys)) is not ANY_KEY:
                result.fields[at] = NOTHING  # it replaces what `**` gave
            self.keep_in(result, at, self.evaluate(value))
        return one(result)

    def _evaluate_Lambda(self, node: ast.Lambda) -> Value:
        return one(self.define(node))

    def define(self, node: scopes.FunctionNode) -> Function:
        spec = node.args
        positional = [*spec.posonlyargs, *spec.args]
        pairs = [
            *zip(reversed(positional), reversed(spec.defaults), strict=False),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default) for parameter, default in pairs if default}
        return Function(node, self._enclosing(), defaults)

    def _enclosing(self) -> Scope | None:
        scope = self.scope.parent if self.scope.is_class else self.scope
        return None if scope is self.top else scope  # another cell may call it, with its own top level

    def _evaluate_ListComp(self, node: scopes.Comprehension) -> Value:
        source = self.evaluate(node.generators[0].iter)
        with self.inside(Scope(scopes.names_of(node)[0], self.scope, inline=True)):
            result = self.fresh({ANY_KEY: self.comprehend(node, source)}, "container")
            if isinstance(node, ast.DictComp):
                result.fields[""] = NOTHING
                self.keep_keys(result, self.test(node.key))
        if isinstance(node, ast.GeneratorExp):
            function = Function(node, self._enclosing())
            result.made_from = source | one(function)  # for another cell that advances it
            self.first_time("called", function)
            self.may_run_later(one(function), Arguments((source,)))
        return one(result)

    _evaluate_SetComp = _evaluate_DictComp = _evaluate_GeneratorExp = _evaluate_ListComp

    def comprehend(self, node: scopes.Comprehension, source: Value) -> Value:
        for position, generator in enumerate(node.generators):
            iterable = self.evaluate(generator.iter) if position else source
            self.assign(generator.target, self.elements(iterable))
            for condition in generator.ifs:
                self.test(condition)
        return self.evaluate(node.value if isinstance(node, ast.DictComp) else node.elt)

    def _evaluate_Call(self, node: ast.Call) -> Value:
        if magic := magics.recognise(node, self.world.notebook.to_python):
            return self._run_magic(magic)
        scoped, self.scoped = self.scoped, False
        match node.func:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name) if self.scope.receiver:
                return self.call_inherited(self.scope.receiver, name, self._arguments(node))
            case ast.Attribute(value=owner, attr=name):
                receiver, arguments = self.evaluate(owner), self._arguments(node)
                if name in ("query", "eval") and (query := arguments.get(0, "expr")):
                    self._read_query_variables(receiver, name, query)
                self.claims.backward |= name == "backward"
                self.scoped = scoped
                result = self.call_method(receiver, name, arguments)
            case _:
                callee, arguments = self.evaluate(node.func), self._arguments(node)
                self.scoped = scoped
                result = self.call(callee, arguments)
        self.scoped = False
        return result

    def _read_query_variables(self, receiver: Value, method: str, query: Value) -> None:
        """pandas looks up `@name`. A gap in a query's text may be filled by any of the notebook's strings."""
        patterns = texts.patterns(query)
        # An item of a long list is UNKNOWN, and is among those strings.
        is_hidden = any(set(each) == {WILDCARD} for each in texts.patterns(query - UNKNOWN))
        if is_hidden and not self.has_hinted_reads and any(self._is_of_pandas(at, method) for at in receiver):
            self.looks_up_any_name("it runs an unknown pandas query, and has no --reads for its variables")
        if any(WILDCARD in each for each in patterns):
            patterns.update(reads.strings_with(self.world, "@"))
        self.use(join(map(self.load_global, sorted(set(_QUERY_VARIABLE.findall(" ".join(patterns)))))))

    def _is_of_pandas(self, atom: Atom, method: str) -> bool:
        callees = (each.name for each in self.receivers.methods(atom, method))
        return "pandas" in map(names.package_of, [atom.dotted] if isinstance(atom, Library) else callees)

    def _changing_keywords(self, mappings: Value) -> Iterator[tuple[str, Value]]:
        """Those that make a library call work in place, if one of these `**` arguments may have them."""
        for name in ("inplace", "out"):
            found = NOTHING
            for atom in mappings:
                if isinstance(atom, Part) and isinstance(atom.whole, Live):
                    found |= one(atom) if reads.has_switch(self.survey(atom.whole), name) else NOTHING
                else:
                    found |= (_known_fields(one(atom), str) or self.live_entries(one(atom)) or {}).get(
                        name, NOTHING
                    )
            if found:
                yield name, found

    def _arguments(self, node: ast.Call) -> Arguments:
        positional: list[Value] = []
        keywords: list[tuple[str, Value]] = []
        spread = NOTHING
        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                if spread:
                    spread |= self.evaluate(argument)
                else:
                    positional.append(self.evaluate(argument))
            elif (fields := _known_fields(value := self.evaluate(argument.value), int)) is None or spread:
                spread |= self.elements(value)
            else:
                positional += fields.values()
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg is not None:
                keywords.append((keyword.arg, value))
                continue
            fields = _known_fields(value, str)
            if fields is None and (fields := self.live_entries(value)) is None:
                spread |= self.items(value)
                keywords += self._changing_keywords(value)
            else:
                keywords += [(str(key), held) for key, held in fields.items() if held]
        return Arguments(tuple(positional), tuple(keywords), spread)

    def _run_magic(self, magic: magics.Magic) -> Value:
        observations.spoil()
        shown = "a shell command" if magic.name in ("!", "!!") else f"`%{magic.name}`"
        scope, in_function = self._owner(magics.EXIT_CODE)
        if magic.needs_foreground(in_function and scope is self.top):
            self.claims.foreground = f"it runs {shown}"
        if magic.sets_exit_code and scope is self.top:
            self.bind(magics.EXIT_CODE, NUMBER)
        if magic.any_name:
            self.looks_up_any_name(f"it runs {shown}, which can reach any variable")
        elif magic.alone:
            self.run_alone(f"it runs {shown}, which affects the whole process")
        if magic.command is not None:
            outside.claim_for_command(self.claims, magic.command)
        with self.without_doubt():
            self.maybe(lambda: self.run(magic.code))
        return self.collection(UNKNOWN) if magic.gives_text else UNKNOWN

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                self.bind(name, value)
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                exact = not any(isinstance(element, ast.Starred) for element in elements)
                for position, element in enumerate(elements):
                    self.assign(element, self._unpacked(value, position if exact else ANY_KEY))
            case ast.Starred(value=inner):
                self.assign(inner, self.collection(value))
            case ast.Attribute(value=owner, attr=name):
                self.set_attribute(self.evaluate(owner), name, value)
            case ast.Subscript(value=owner, slice=key):
                self.set_item(self.evaluate(owner), self.test(key), value)

    def _unpacked(self, value: Value, position: Hashable) -> Value:
        sequences = frozenset(filter(_is_sequence, value))
        by_position = self.items(sequences, position) if sequences else NOTHING
        return by_position | self.elements(value - sequences) if value - sequences else by_position

    def set_item(self, holder: Value, key: Value, value: Value | None) -> None:
        """With None, delete it."""
        for atom in holder:
            if atom == Library("os.environ") and self.set_in_library("os.environ", constant(key), value):
                continue
            if method := self.own_member(atom, "__setitem__" if value else "__delitem__"):
                self.call(method, Arguments((key, value or UNKNOWN)))
                continue
            self.keep_keys(atom, key)
            if value and not self.is_collection(atom):
                self.use(value)  # an array copies it in
            known = only_constant(key)  # a key of a live object matters only once that is read
            self.change_outside(
                one(atom), unread(known) if known and isinstance(atom, Live) else constant(key), value
            )
            if not value:
                self.remove_from(one(atom))


def _is_number(value: Value) -> bool:
    return all(isinstance(atom, Live) and type(atom.alike) in (int, float) for atom in value - NUMBER)


def _is_sequence(atom: Atom) -> bool:
    if isinstance(atom, Fresh):
        return atom.role == "container" and "" not in atom.fields
    return isinstance(atom, Live) and isinstance(atom.alike, list | tuple)


def _known_fields(value: Value, keys: type) -> dict[Hashable, Value] | None:
    """The items of `*args` or `**kwargs` that a wrapper passes on, if each has a known place."""
    (atom, *others) = value
    if others or not isinstance(atom, Fresh) or atom.role != "container":
        return None
    return atom.fields if all(type(key) is keys for key in atom.fields) else None
