"""The declarations in the public C++ headers, with their default values."""

import re

HEADERS = ("*/include/kvdepot/*.h", "*/cpp/include/kvdepot/*.h")
SCOPE = re.compile(r"(?:template <.*> )?(namespace|struct|class|enum class) ([\w:]+)")


def facts(root):
    for file in (file for pattern in HEADERS for file in root.glob(pattern)):
        text = re.sub(r"//.*|^#.*", "", file.read_text(), flags=re.MULTILINE)
        pieces = re.split(r"([{};]|public:|private:)", " ".join(text.split()))
        yield from (f"{file.name}: {fact}" for fact in of_scope(iter(pieces), "namespace", ""))


def of_scope(pieces, kind, name):
    """Reads up to the brace that ends the scope."""
    is_public, statement, fields = kind != "class", "", 0
    for piece in map(str.strip, pieces):
        if piece == "}":
            break
        if piece in ("public:", "private:"):
            is_public = piece == "public:"
        elif piece == "{" and (scope := SCOPE.match(statement)):
            inner = list(of_scope(pieces, scope[1], f"{name}{scope[2]}::"))
            yield from inner * is_public
            statement = ""
        elif piece == "{" and not re.search(r"\)( const)?$", statement):
            statement += "{" + within_braces(pieces) + "}"
        elif piece in ("{", ";"):
            if piece == "{":
                within_braces(pieces)
            if is_public and statement and not SCOPE.fullmatch(statement):
                if re.match(r"[^={]*\(|.*operator", statement):
                    yield from of_function(name, statement)
                else:
                    # A struct may be initialised by position.
                    fields += 1
                    yield f"{name} {statement}" + f", field {fields}" * (kind == "struct")
            statement = ""
        else:
            statement += piece
    if kind == "enum class":
        for place, value in enumerate(filter(None, map(str.strip, statement.split(",")))):
            yield f"{name} {value if '=' in value else f'{value} = {place}'}"


def within_braces(pieces):
    text = ""
    while (piece := next(pieces)) != "}":
        text += piece + (within_braces(pieces) + "}" if piece == "{" else "")
    return text


def of_function(scope, statement):
    """A line for each number of arguments that it takes, so that a new default breaks nothing."""
    yield f"{scope} {statement}"
    if shorter := re.fullmatch(r"(.*?)(?:, |(?<=\())[^,(]+ = ?[^,]+(\)(?: const)?)", statement):
        yield from of_function(scope, shorter[1] + shorter[2])
