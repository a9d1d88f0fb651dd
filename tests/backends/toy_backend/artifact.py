from repmaf.backends import sidecar
from repmaf.utils.files import hash_file

read_manifest = sidecar.read_manifest


def write_manifest(path, manifest):
    sidecar.write_manifest(path, manifest.copy_with(**compute_hashes(path)))


def compute_hashes(path):
    return {"weights_sha256": hash_file(path)}
