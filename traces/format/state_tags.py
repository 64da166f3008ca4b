"""The tags in a checkpoint's graph of objects, which `engine/serde/graph.py` describes and writes."""

# Of a value.
KEPT = "kept"
TUPLE = "tuple"
FROZEN_SET = "frozenset"
ENUM = "enum"
INTEGER = "int"
WEAK = "weak"
HASHER = "hasher"
GRAMMAR = "grammar"

# Of a node, besides the names of Python's containers. A value can be FROZEN too.
OBJECT = "object"
FROZEN = "frozen"
NUMPY = "numpy"
