"""Makes an HLO module that was traced for a CPU look as torch-xla lowers it for Neuron: with f32 in place of f64.

Python's numbers are the only f64 values in the graphs, and Neuron's compiler refuses that type.
"""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_F32, _F64 = 11, 12
_Field = descriptor_pb2.FieldDescriptorProto
# The fields of XLA's hlo.proto and xla_data.proto that lead to a type. Protobuf carries the others along unread.
# Each is a name, a number, a message or a scalar type, and whether it repeats.
_MESSAGES = {
    "Module": [("computations", 3, "Computation", True), ("host_program_shape", 4, "ProgramShape", False)],
    "Computation": [("instructions", 2, "Instruction", True), ("program_shape", 4, "ProgramShape", False)],
    "Instruction": [("shape", 3, "Shape", False), ("literal", 8, "Literal", False)],
    "ProgramShape": [("parameters", 1, "Shape", True), ("result", 2, "Shape", False)],
    "Shape": [("element_type", 2, _Field.TYPE_INT32, False), ("tuple_shapes", 4, "Shape", True)],
    "Literal": [
        ("shape", 1, "Shape", False),
        ("f32s", 8, _Field.TYPE_FLOAT, True),
        ("f64s", 9, _Field.TYPE_DOUBLE, True),
    ],
}


def without_float64(serialized):
    module = _module_class().FromString(serialized)
    _narrow(module)
    return module.SerializeToString()


def _narrow(message):
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if field.label == field.LABEL_REPEATED else [value]:
                _narrow(part)
        elif field.name == "element_type" and value == _F64:
            message.element_type = _F32
        elif field.name == "f64s":
            message.f32s.extend(value)
            message.ClearField("f64s")


def _module_class():
    file = descriptor_pb2.FileDescriptorProto(name="hlo_types.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind, repeats in fields:
            label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
            typed = {"type": _Field.TYPE_MESSAGE, "type_name": f".{kind}"} if kind in _MESSAGES else {"type": kind}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.MessageFactory(pool).GetPrototype(pool.FindMessageTypeByName("Module"))
