"""An abstract interpreter: from a cell's source and the live objects to its claims.

Start at `tracer.trace`. Each expression evaluates to a set of possibilities (`values`), given the notebook
as the cell will find it (`world`). Calls into the user's code are followed, and calls into libraries are
judged by their descriptions.

The tracer is one object, built in layers. Each is a subclass of the one above it here, and uses a later one
only through the abstract methods of `base`.

    base               claims, and limits on the work
    live_objects       an object that exists, as a value
    effects            using and changing a value, as claims
    classes            what the user's classes define
    members            attributes
    items              indexing and iterating
    builtin_calls      `getattr`, `zip`, `list.append` and their like
    results            what a described call returns
    callbacks          what a library may call among its arguments
    undescribed_calls  a call that may do anything
    described_calls    a call that has a description
    library_calls      which of a library's functions a call means
    own_calls          following a function of the user's
    calls              which of the above a call is
    protocols          constructors, operators and `super()`
    own_modules        imports, and the globals of the user's modules
    variables          names, scopes and branches
    expressions
    statements         assignments, imports and control flow
    with_blocks
    definitions        `def`, `class` and decorators

The other modules are helpers, which import no layer. `reuse` keeps long traces for later cells. For that to
be right, a layer reads whatever can change only through an `observed` function, such as those of `reads`,
or else calls `observations.spoil`. It prefers `alike` to `thing` where only the class matters.
"""
