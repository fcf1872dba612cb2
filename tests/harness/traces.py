"""What a trace says, as data that can be compared with another's."""

import dataclasses
import math

from gpucells.analysis.interpreter import tracer
from gpucells.analysis.interpreter.values import Library, Live, Text, reachable
from gpucells.analysis.observations import is_scalar

_trace = tracer.trace


def afresh(statements, world, *options):
    """With no record, old or new."""
    notebook, long = dataclasses.replace(world.notebook, traces=()), tracer.LONG
    tracer.LONG = math.inf
    try:
        return _trace(statements, dataclasses.replace(world, notebook=notebook), *options)
    finally:
        tracer.LONG = long


def findings(trace):
    found = {"doubtful": trace.doubtful, "deleted": trace.deleted, "unimported": trace.unimported}
    for number, claims in enumerate(trace.steps):
        said = {field.name: getattr(claims, field.name) for field in dataclasses.fields(claims)}
        for name in ("uses", "changes"):
            regions = [touch.region for touch in said[name]]
            said[name] = {key for region in regions for key in (*region.objects, *region.unwalked)}
        said["settings"] = {
            (each.name, None if type(each.value) is object else each.value) for each in claims.settings
        }
        found |= {(number, name): value for name, value in said.items()}
    found["outputs"] = {name: _contents(value) for name, value in trace.outputs.items()}
    found["stores"] = {
        (at, key): _contents(value) for at, table in trace.stores.items() for key, value in table.items()
    }
    return found


def _contents(value):
    found = set()
    for atom in reachable(value, through_sources=True):
        if isinstance(atom, Live):
            found.add(repr(atom.thing) if is_scalar(atom.thing) else id(atom.thing))
        elif isinstance(atom, Text | Library):
            found.add(atom.pattern if isinstance(atom, Text) else atom.dotted)
        else:
            found |= getattr(atom, "sorts", set())
    return found


def differences(one, other):
    ours, theirs = findings(one), findings(other)
    return {key: (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}
