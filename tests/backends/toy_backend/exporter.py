import zlib

from repmaf.backends.constraints import require_single_sample

from .artifact import write_manifest

resolve_batch_sizes = require_single_sample


def require_tools():
    """Do nothing, since this format needs no converter."""


def export_graph(graph, manifest, path, destination):
    path.write_bytes(zlib.compress(graph.SerializeToString()))
    write_manifest(path, manifest)
