"""The bridge reads XLA's call frame by position. Check the positions against jaxlib's header."""

import ctypes
import re
from functools import cache
from pathlib import Path

import jaxlib.version
import pytest

from jaxboost.runtime import call_frame, ffi

HEADER = Path(jaxlib.version.__file__).parent / "include/xla/ffi/api/c_api.h"
SOURCE = re.sub(r"//.*", "", HEADER.read_text()).replace("XLA_FFI_", "")
SCALARS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}
SCALARS["Handler_Traits"] = ctypes.c_uint32


@cache
def layout(name):
    """The C type of that name. A struct stops at its first macro, after all that is read."""
    if name in SCALARS:
        return SCALARS[name]
    if re.search(rf"typedef enum[^;]*\}} {name};", SOURCE):
        return ctypes.c_int
    fields = []
    for declaration in re.search(rf"struct {name} \{{([^}}(]*);", SOURCE)[1].split(";"):
        *_, kind, field = declaration.split()
        fields.append((field, ctypes.c_void_p if "*" in declaration else layout(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def offset(path):
    name, *fields = path.split(".")
    kind, total = layout(name), 0
    for field in fields:
        kind, total = dict(kind._fields_)[field], total + getattr(kind, field).offset
    return total


@pytest.mark.parametrize(
    ("path", "word"),
    {
        "CallFrame.extension_start": ffi._EXTENSION,
        "CallFrame.api": call_frame.offset("Frame.api"),
        "CallFrame.args.args": ffi._OPERANDS,
        "CallFrame.rets.rets": ffi._RESULTS,
        "Buffer.data": ffi._DATA,
        "Buffer.dims": ffi._SHAPE,
        "Metadata_Extension.extension_base.type": call_frame.offset("MetadataRequest.kind"),
        "Metadata_Extension.metadata": ffi._REQUEST,
        "Api.api_version.major_version": call_frame.offset("Api.version.major"),
        "Metadata.api_version.struct_size": ffi._VERSION_SIZE,
        "Metadata.api_version.major_version": ffi._VERSION,
        "Metadata.traits": ffi._TRAITS,
    }.items(),
)
def test_a_field_is_where_the_bridge_reads_it(path, word):
    assert offset(path) == 8 * word


def test_the_handshake_fits_the_header():
    assert f"Extension_Metadata = {call_frame.METADATA_REQUEST}," in SOURCE
    assert ctypes.sizeof(layout("Api_Version")) == ffi._VERSION_BYTES == 24
    assert offset("Api_Version.minor_version") == offset("Api_Version.major_version") + 4
    # The traits are cleared as a whole word, so padding must follow them.
    assert offset("Metadata.state_type_id") == offset("Metadata.traits") + 8
