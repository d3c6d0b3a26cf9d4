"""The package's public names and parameters, from its sources, since importing needs torch."""

import ast
import re

INTERNAL = ("kvdepot.connector", "kvdepot.tier_helpers")
# Only the package makes these, so their constructors are not public.
RESULTS = {"Generation", "Hit", "Lookup", "Operation", "Outcome"}
# Users only name these to an engine, and their methods follow its releases.
FOR_ENGINES = {"KvdepotConnector", "KvdepotLinker", "KvdepotScheduler"}
SETTINGS = [
    ("SGLang", "kvdepot.connector.settings"),
    ("vLLM", "kvdepot.connector.settings"),
    ("vLLM", "kvdepot.vllm._settings"),
]


def facts(package):
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if "._" not in module and not module.startswith(INTERNAL):
            for name in ast.literal_eval(find(package, module, "__all__").value):
                yield from of_name(f"{module}.{name}", find(package, module, name))
    for engine, module in SETTINGS:
        for field in fields_of(find(package, module, "Settings")):
            yield f"{engine} setting {field.target.id}: {ast.unparse(field.annotation)}"
    counters = find(package, "kvdepot.connector.statistics", "COUNTERS")
    for counter in ast.literal_eval(counters.value):
        yield f"vLLM counter {counter}"


def flags_of_helpers(package):
    for store in "mooncake", "s3":
        text = "".join(
            (package / f"tier_helpers/{name}.py").read_text() for name in (store, "_command")
        )
        yield from (f"kvdepot-{store} {flag}" for flag in re.findall(r'"(--[a-z-]+)",', text))


def find(package, module, name):
    """The statement that defines a module's name, through any imports."""
    path = package.parent / module.replace(".", "/")
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    for node in ast.parse(file.read_text()).body:
        match node:
            case ast.ImportFrom() if name in (alias.name for alias in node.names):
                return find(package, node.module, name)
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return node
            case ast.Assign(targets=[ast.Name() as target]) if target.id == name:
                return node
    raise LookupError(f"{module} does not define {name}")


def of_name(name, node):
    match node:
        case ast.FunctionDef():
            yield from of_call(name, parameters_of(node))
        case ast.ClassDef() if node.name not in FOR_ENGINES:
            yield f"{name} is a class"
            yield from of_class(name, node)
        case ast.Assign(value=ast.Subscript(value=ast.Name(id="Literal"), slice=choices)):
            yield from (f"{name} allows {choice!r}" for choice in ast.literal_eval(choices))
        case _:
            yield name


def of_class(name, node):
    is_made_by_users = node.name not in RESULTS
    parameters, by_position = [], True
    for field in fields_of(node):
        if field.target.id == "_":  # KW_ONLY
            by_position = False
        else:
            yield f"{name}.{field.target.id}"
            parameters.append((field.target.id, by_position, field.value is None))
    if parameters and is_made_by_users:
        yield from of_call(name, parameters)

    for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
        if method.name == "__init__":
            if is_made_by_users:
                yield from of_call(name, parameters_of(method)[1:])
            yield from (f"{name}.{attribute}" for attribute in attributes_set_by(method))
        elif method.name.startswith("_") and method.name not in ("__enter__", "__exit__"):
            continue
        elif "property" in map(ast.unparse, method.decorator_list):
            yield f"{name}.{method.name}"
        else:
            yield from of_call(f"{name}.{method.name}", parameters_of(method)[1:])


def fields_of(node):
    return [each for each in node.body if isinstance(each, ast.AnnAssign)]


def attributes_set_by(method):
    for node in ast.walk(method):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()) if node.attr[0] != "_":
                yield node.attr


def parameters_of(function):
    """For each: its name, whether it may be given by position, and whether it is required."""
    given = function.args
    required = len(given.args) - len(given.defaults)
    found = [(each.arg, True, place < required) for place, each in enumerate(given.args)]
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found.append((each.arg, False, default is None))
    if given.kwarg:
        found.append(("any keyword", False, False))
    return found


def of_call(name, parameters):
    """The required parameters share a line, since one more of them breaks every caller."""
    required = [each + "=" * (not by_position) for each, by_position, must in parameters if must]
    yield f"{name}({', '.join(required)})"
    for place, (each, by_position, must) in enumerate(parameters, 1):
        if not must:
            yield f"{name} takes {each}" + f", also as argument {place}" * by_position
