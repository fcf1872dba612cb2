"""A layer of the tracer: the calls that Python makes by itself, to build an object or apply an operator."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gpucells.analysis.interpreter import reads
from gpucells.analysis.interpreter.calls import Calls
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, ANY_SORT, NOTHING, UNKNOWN, Arguments, Atom, Fresh, Live, Part, Value, is_scalar, join, one,
)  # fmt: skip

METACLASS = "<metaclass>"  # among the fields of a class that has yet to be made
_OF_OBJECT = ("__setattr__", "__delattr__", "__init_subclass__", "__post_init__")
_OPERATORS = {
    ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv", ast.BitOr: "or", ast.BitAnd: "and",
    ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos",
}  # fmt: skip


def operator_name(operator: ast.AST) -> str:
    return _OPERATORS.get(type(operator), type(operator).__name__.lower())


class Protocols(Calls):
    # Operators

    def operate(self, name: str, receiver: Value, *operands: Value) -> Value:
        """What a special method of the user's, or of an undescribed package, gives. Else nothing."""
        if all(map(is_scalar, receiver)):
            return NOTHING
        result, changeable = NOTHING, self.mutable(join(operands))
        for atom in receiver:
            if method := self.own_method(atom, f"__{name}__"):
                result |= self.call(method, Arguments(operands))
            for sort in self._undescribed_sorts(atom) if changeable else ():
                given = Arguments((changeable,))
                result |= self.call_undescribed(
                    f"{sort}.__{name}__", names.package_of(sort), one(atom), given
                )
        return result

    def _undescribed_sorts(self, atom: Atom) -> list[str]:
        whole = atom.whole if isinstance(atom, Part) and not atom.sort else atom
        if isinstance(whole, Fresh):
            return [sort for sort in whole.sorts - {ANY_SORT} if not catalog.is_described(sort)]
        if isinstance(whole, Live) and not self.is_immutable(whole) and not self.is_plain_holder(whole.thing):
            package = names.package_of(str(type(whole.thing).__module__))
            return list(filter(None, [self.survey(whole).undescribed.get(package)]))
        return []

    # Making objects

    def instantiate(self, cls: Atom, arguments: Arguments) -> Value:
        made = self._construct(cls, arguments)
        if hook := self._unbound(self._metaclasses(cls), "__call__"):
            made |= self.call(hook, Arguments((one(cls),)).then(arguments))
        return made

    def announce(self, cls: Fresh, options: Arguments) -> None:
        """Tell the bases and the metaclass of a new class, which often enter it in a registry."""
        metaclasses = self._metaclasses(cls)
        self.call(self._unbound(cls.classes, "__init_subclass__"), Arguments((one(cls),)).then(options))
        self.call(self._unbound(metaclasses, "__new__"), Arguments((metaclasses,), spread=UNKNOWN))
        self.call(self._unbound(metaclasses, "__init__"), Arguments((one(cls),), spread=UNKNOWN))

    def _metaclasses(self, cls: Atom) -> Value:
        return join(
            each.fields.get(METACLASS, NOTHING)
            if isinstance(each, Fresh)
            else self.classes_of(Live(type(each.thing), each.variable))
            for each in self.ancestry(one(cls))
        )

    def _unbound(self, classes: Value, name: str) -> Value:
        """Every definition of a method, but for those that are being followed already."""
        found = self.functions_in(join(value for value, _ in self.definitions(classes, name)))
        return frozenset(each for each in found if not self.is_running(each))

    def _blank(self, cls: Atom) -> Fresh:
        instance = self.fresh()
        instance.classes = one(cls)
        self.own_classes.add(cls)
        return instance

    def _construct(self, cls: Atom, arguments: Arguments) -> Value:
        instance = self._blank(cls)
        made = one(instance)
        if hook := self._unbound(one(cls), "__new__"):  # it may hand out an object that exists
            made |= self.mutable(self.call(hook, Arguments((one(cls),)).then(arguments)))
        if initialiser := join(self.own_member(each, "__init__") for each in made):
            with self.setting_up(instance):
                self.call(initialiser, arguments)
        elif fields := self._field_names(cls):
            self.forget_uses()  # `__new__` may have seen it empty
            instance.fields.update([*zip(fields, arguments.positional, strict=False), *arguments.keywords])
            for name, factory in self._default_factories(cls):
                if name not in instance.fields:
                    instance.fields[name] = self.call(factory, Arguments())
            instance.settings = {str(name): value for name, value in instance.fields.items()}
            self.keep_in(instance, ANY_KEY, arguments.spread)
            self.call(self.own_member(instance, "__post_init__"), Arguments())
        else:
            self._initialise_bases(instance, arguments)
        return made

    def _default_factories(self, cls: Atom) -> Iterator[tuple[str, Value]]:
        for base in self.ancestry(one(cls)):
            if isinstance(base, Live):
                factories = (pair for pair in reads.fields(base.alike).items() if pair[1] is not None)
                yield from ((name, self.wrap(factory, base.variable)) for name, factory in factories)

    def _field_names(self, cls: Atom) -> list[str]:
        """Of a data class or named tuple, in the order of its constructor's parameters."""
        names: list[str] = []
        for base in reversed(list(self.ancestry(one(cls)))):
            if isinstance(base, Fresh):
                names += base.field_names
            else:
                names += reads.fields(base.alike)
        return list(dict.fromkeys(names))

    def _initialise_bases(self, instance: Atom, arguments: Arguments) -> None:
        self.use(arguments.all())
        self.keep_in(instance, ANY_KEY, arguments.all())
        if not isinstance(instance, Fresh):
            return
        for base in self.receivers.sorts(instance):
            callee = catalog.function(base)
            # A base that is only ever subclassed needs no entry, unless it is given something.
            if callee.calls or arguments.all() or not catalog.is_described(base):
                self.inherit(instance, self.apply(callee, NOTHING, arguments))

    # super()

    def inherited_attribute(self, receiver: Value, name: str) -> Value:
        found = NOTHING
        for atom in receiver:
            definitions = list(self.definitions(self.classes_of(atom), name))
            others = [each for each in definitions if not any(map(self.is_running, each[0]))]
            found |= join(self.bind_member(atom, *each) for each in others)
            if not others and isinstance(atom, Live | Fresh):
                self.use(one(atom))
                found |= one(Part(atom, name))
        return found

    def call_inherited(self, receiver: Value, name: str, arguments: Arguments) -> Value:
        result = NOTHING
        for atom in receiver:
            classes = self.classes_of(atom)
            if name == "__call__" and classes == one(atom):  # in a metaclass
                result |= self._construct(atom, arguments)
            elif functions := self._unbound(classes, name):
                result |= self.call(
                    functions, arguments if name == "__new__" else Arguments((one(atom),)).then(arguments)
                )
            elif name == "__call__" and (forward := self.own_method(atom, "forward")):
                result |= self.call(forward, arguments)
            elif name == "__new__":
                result |= one(made := self._blank(atom))
                self.keep_in(made, ANY_KEY, join(arguments.positional[1:]))
            elif name == "__init__":
                self._initialise_bases(atom, arguments)
            elif name in _OF_OBJECT and not self.receivers.methods(atom, name):
                self.change_outside(one(atom), ANY_KEY, arguments.all())
            else:
                found = self.call_library_method(atom, name, arguments)
                result |= found or self.call_by_name(atom, name, arguments)
        return result or UNKNOWN
