"""Exact rewrites of ONNX operators into simpler ones, shared by the formats that need them.

A backend passes the rules that it needs to `rewriting.decompose_model`. Each module has one family
of rules, and the nodes that a rule adds are decomposed in turn. A rule leaves a node unchanged if
it needs a size or a constant that the graph doesn't state.
"""
