"""The protocol's messages, fields, enum values and RPCs, from protoc's descriptors."""

import tempfile
from collections import defaultdict

from conftest import run


def facts(folder):
    files = sorted(file.relative_to(folder) for file in folder.glob("kvdepot/**/*.proto"))
    with tempfile.NamedTemporaryFile() as descriptors:
        run("protoc", f"--descriptor_set_out={descriptors.name}", *files, cwd=folder)
        decode = "--decode=google.protobuf.FileDescriptorSet"
        text = run("protoc", decode, "google/protobuf/descriptor.proto", stdin=descriptors)
    for file in parse(iter(text.splitlines()))["file"]:
        yield f"{file['name']} has the package {file['package']}"
        for fact in of_file(file):
            yield fact.replace(f".{file['package']}.", "")


def parse(lines):
    """Reads protobuf's text format, up to the end of a message. Submessages are lists."""
    message = defaultdict(list)
    for line in map(str.strip, lines):
        if line == "}":
            break
        if line.endswith(" {"):
            message[line.removesuffix(" {")].append(parse(lines))
        else:
            name, value = line.split(": ", 1)
            message[name] = value.strip('"')
    return message


def of_file(file):
    for message in file["message_type"]:
        yield f"{message['name']} is in {file['name']}"  # Generated modules follow the files.
        yield from of_message(message, message["name"])
    for enum in file["enum_type"]:
        yield from of_enum(enum, enum["name"])
    for service in file["service"]:
        yield f"{service['name']} is in {file['name']}"
        for rpc in service["method"]:
            given = "stream " * (rpc["client_streaming"] == "true") + rpc["input_type"]
            answer = "stream " * (rpc["server_streaming"] == "true") + rpc["output_type"]
            yield f"{service['name']}.{rpc['name']}({given}) returns ({answer})"


def of_message(message, name):
    for field in message["field"]:
        kind = field["type_name"] or field["type"].removeprefix("TYPE_").lower()
        if field["label"] == "LABEL_REPEATED":
            kind = f"repeated {kind}"
        elif field["proto3_optional"]:
            kind = f"optional {kind}"
        elif field["oneof_index"]:
            kind += f" in oneof {message['oneof_decl'][int(field['oneof_index'])]['name']}"
        yield f"{name}.{field['name']} = {field['number']}: {kind}"
    for nested in message["nested_type"]:
        yield f"{name}.{nested['name']} is a message"
        yield from of_message(nested, f"{name}.{nested['name']}")
    for enum in message["enum_type"]:
        yield from of_enum(enum, f"{name}.{enum['name']}")


def of_enum(enum, name):
    return (f"{name}.{value['name']} = {value['number']}" for value in enum["value"])
